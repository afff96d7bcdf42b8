// Runs a norm on rows that lie across memory, as the channels of a channels-first tensor do.
//
// A thread loads eight neighbouring pixels of eight channels, and so holds one chunk of each of
// eight rows. Their sums follow the tree of reduce.cuh, so the results have the row kernels' bits.
#pragma once

#include "common/engine/launch.cuh"
#include "common/engine/pieces.cuh"
#include "common/norm/args.h"

namespace normkern {

// The threads of a block that share a pixel, with what a norm asks of a `Row`.
class Column {
 public:
  NORMKERN_DEVICE Column(int width, float inverse_width)
      : width_(width), inverse_width_(inverse_width) {}

  NORMKERN_DEVICE int width() const { return width_; }
  NORMKERN_DEVICE float inverse_width() const { return inverse_width_; }
  NORMKERN_DEVICE Slot slot() const { return {0, static_cast<int>(threadIdx.y) * kChunk, 0}; }
  NORMKERN_DEVICE bool for_any_neighbor(bool is_so) const { return __syncthreads_or(is_so); }

  NORMKERN_DEVICE Values trim(const Values& values, Slot slot) const {
    return first_of(values, width_ - slot.column);
  }

  // A warp's lanes hold a few chunks of each pixel. Each then takes the sums of two warps.
  template <class Source>
  NORMKERN_DEVICE auto sum(Source terms) {
    using Sums = decltype(terms(slot()));
    __shared__ Sums of_warps[2][2 * kWarp];
    auto& shared = of_warps[turn_ ^= 1];  // A slow warp may still be reading the other.
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % kWarp;
    const Sums own = within_warp(terms(slot()));
    if (lane < blockDim.x) shared[thread / kWarp * blockDim.x + lane] = own;
    __syncthreads();
    const unsigned first = 2 * (lane >> (__ffs(blockDim.x) - 1));
    const auto of_warp = [&](unsigned warp) {
      const bool exists = warp * kWarp < blockDim.x * blockDim.y;
      return exists ? shared[warp * blockDim.x + threadIdx.x] : Sums{};
    };
    const Sums totals = within_warp(map(Add{}, of_warp(first), of_warp(first + 1)));
    return map([](float total) { return __fadd_rn(total, 0.0f); }, totals);
  }

 private:
  template <class Sums>
  static NORMKERN_DEVICE Sums within_warp(Sums sums) {
    for (unsigned distance = blockDim.x; distance < kWarp; distance *= 2) {
      sums = map([&](float sum) { return Add{}(sum, __shfl_xor_sync(~0u, sum, distance)); }, sums);
    }
    return sums;
  }

  int width_;
  float inverse_width_;
  int turn_ = 0;
};

// Element `to` of `chunk` becomes element `from` of `source`.
template <class T>
NORMKERN_DEVICE void insert(Chunk<T>& chunk, int to, const Chunk<T>& source, int from) {
  if constexpr (kIs16Bit<T>) {
    const unsigned bytes = from % 2 ? 0x76 : 0x54;
    chunk.words[to / 2] = __byte_perm(chunk.words[to / 2], source.words[from / 2],
                                      to % 2 ? bytes << 8 | 0x10 : 0x3200 | bytes);
  } else {
    chunk.words[to] = source.words[from];
  }
}

// Every element is element `i` of `source`.
template <class T>
NORMKERN_DEVICE Chunk<T> filled_with(const Chunk<T>& source, int i) {
  const uint32_t word =
      kIs16Bit<T> ? __byte_perm(source.words[i / 2], 0, i % 2 ? 0x3232 : 0x1010) : source.words[i];
  Chunk<T> chunk;
#pragma unroll
  for (uint32_t& each : chunk.words) each = word;
  return chunk;
}

// Keeps the compiler from holding a chunk's values in fp32 since their last use, in twice the
// registers.
template <class T>
NORMKERN_DEVICE Chunk<T> kept_packed(Chunk<T> chunk) {
#pragma unroll
  for (uint32_t& word : chunk.words) asm volatile("" : "+r"(word));
  return chunk;
}

struct ColumnGrid {
  Planes input, out;
  PlaneShape shape;
  Divisor by_tiles, by_inner;
  unsigned tiles;
  float inverse_width;
  bool loads_vectors, stores_vectors;
};

// A thread's eight pixels of eight channels, and where their results go.
template <class T>
struct ColumnTile {
  const ColumnGrid& grid;
  Chunks<T, kChunk> channels;
  T* to;
  int first_channel, live_channels, live_pixels;

  // A parameter's element for each channel. They are zeros if it is absent.
  NORMKERN_DEVICE Values of_channels(const Operand& parameter) const {
    if (!parameter) return {};
    return gather<kChunk>(parameter, 0.0f, [&](int i) { return first_channel + i; });
  }

  NORMKERN_DEVICE Values pixel(int p) const {
    Values x;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) x.at[i] = unpack(channels.at[i]).at[p];
    return x;
  }

  // For a result with dense pixels, once it has replaced `channels`.
  NORMKERN_DEVICE void store_channels() const {
    const auto store = [&](bool has_vectors) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const Piece<T> piece{to + i * grid.out.channel_stride, i < live_channels ? live_pixels : 0};
        store_piece(has_vectors, piece, channels.at[i]);
      }
    };
    grid.stores_vectors ? store(true) : store(false);
  }

  // For one with dense channels.
  NORMKERN_DEVICE void store_pixel(int p, const Chunk<T>& result) const {
    const Piece<T> piece{to + p * grid.out.pixel_stride, p < live_pixels ? live_channels : 0};
    store_piece(grid.stores_vectors, piece, result);
  }
};

// Gives a tile's pixels to a `Norm`, one after the other.
template <class T, class Norm>
struct EachPixel : Norm {
  static constexpr int kRegisters = kIs16Bit<T> ? 96 : 128;

  NORMKERN_DEVICE void run(Column& column, ColumnTile<T>& tile) const {
    const Values weight = tile.of_channels(this->args.weight);
    const Values bias = tile.of_channels(this->args.bias);
    const bool transposes = tile.grid.out.pixel_stride != 1;
#pragma unroll
    for (int p = 0; p < kChunk; ++p) {
      const auto rows = [&](Slot) { return pack<float>(tile.pixel(p)); };
      Chunk<T> result;
      this->normalize(
          column, rows, /*gate=*/rows, [&](Slot) { return as_any(weight); },
          [&](Slot) { return as_any(bias); },
          [&](auto normed) { result = pack<T>(normed(column.slot())); });
      if (transposes) tile.store_pixel(p, result);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) insert(tile.channels.at[i], p, result, i);
    }
    if (!transposes) tile.store_channels();
  }
};

template <class T, class Op>
__global__ void __maxnreg__(kIsSm12x ? 128 : Op::kRegisters)
    column_kernel(const __grid_constant__ ColumnGrid grid, const __grid_constant__ Op op) {
  const unsigned plane = grid.by_tiles.divide(blockIdx.x), outer = grid.by_inner.divide(plane);
  const int64_t inner = plane - outer * grid.shape.outer[0];
  const int64_t pixel =
      (int64_t{blockIdx.x - plane * grid.tiles} * blockDim.x + threadIdx.x) * kChunk;
  Column column(grid.shape.channels, grid.inverse_width);
  const int channel = column.slot().column, channels = grid.shape.channels - channel;
  const int pixels = min(grid.shape.pixels - pixel, int64_t{kChunk});
  T* const from = grid.input.at<T>(inner, outer, channel, pixel);
  wait_for_previous_kernel();
  let_next_kernel_start();

  const auto piece = [&](int i) {
    return Piece<T>{from + i * grid.input.channel_stride, i < channels ? pixels : 0};
  };
  ColumnTile<T> tile{grid,
                     load_pieces<T, kChunk>(grid.loads_vectors, piece),
                     grid.out.at<T>(inner, outer, channel, pixel),
                     channel,
                     channels,
                     pixels};
  op.run(column, tile);
}

// `T` is the input's type, and `Op` is something like `EachPixel`.
template <class T, class Op>
void run_on_columns(const Columns& call, Stream stream, const Op& op) {
  const PlaneShape& shape = call.shape;
  const int chunks = ceil_div(shape.channels, kChunk);
  // As many pixels side by side as leave a lane for every two warps, in blocks that are small
  // enough to share a multiprocessor.
  constexpr int kMostWarps = 8;
  int octets = kWarp;
  const auto warps = [&] { return ceil_div(chunks * octets, kWarp); };
  while (octets > 1 && warps() > std::min(2 * kWarp / octets, kMostWarps)) octets /= 2;

  const int64_t tiles = ceil_div(shape.pixels, octets * kChunk);
  const int64_t blocks = tiles * shape.outer[0] * shape.outer[1];
  if (blocks > INT_MAX) throw std::invalid_argument("input has too many rows for one launch");
  const ColumnGrid grid{call.input,
                        call.out,
                        shape,
                        Divisor(tiles),
                        Divisor(shape.outer[0]),
                        static_cast<unsigned>(tiles),
                        1.0f / shape.channels,
                        call.input.has_vectors(/*of_pixels=*/true, shape),
                        call.out.has_vectors(call.out.has_dense_pixels(), shape)};
  const dim3 threads(octets, warps() * kWarp / octets);
  Launcher::on(stream).kernel(column_kernel<T, Op>, dim3(blocks), threads, 1, 0, grid, op);
}

}  // namespace normkern
