// Deals a tensor out in tiles, so that even one group fills the GPU.
//
// A tile is a run of pixels, of one channel or of several. Its size follows from the shape of a
// sample alone, so no result depends on the batch or on the GPU.
#pragma once

#include "common/engine/launch.cuh"
#include "groupnorm/formula.cuh"
#include "groupnorm/sums.cuh"

namespace normkern {

constexpr int kTileThreads = 256;

struct TileGrid {
  dim3 threads;
  int64_t blocks, tile_pixels;
  unsigned tiles;   // Along a channel.
  unsigned across;  // The tiles that a sample's channels make.
  Divisor by_tiles, by_across, by_group_channels;
  bool has_vectors;

  // A tile has at least `fewest_pixels`, and a multiple of them if that keeps to `most_tiles`.
  TileGrid(const GroupNormArgs& args, dim3 threads, int tiles_per_block, int across,
           int fewest_pixels, int most_tiles, bool has_vectors)
      : threads(threads),
        tile_pixels(round_up(ceil_div(args.shape.pixels, most_tiles), fewest_pixels)),
        tiles((args.shape.pixels + tile_pixels - 1) / tile_pixels),
        across(across),
        by_tiles(tiles),
        by_across(across),
        by_group_channels(args.group_channels()),
        has_vectors(has_vectors) {
    const int64_t all_tiles = args.shape.outer[0] * across * tiles;
    if (all_tiles > INT_MAX - kTileThreads) throw std::invalid_argument("input is too large");
    blocks = ceil_div(all_tiles, tiles_per_block);
  }

  // Partial sums lie by sample, channel and tile.
  int64_t partials(const PlaneShape& shape) const {
    return shape.outer[0] * shape.channels * tiles;
  }
};

// A thread's place in its tile.
struct Place {
  int sample, channel, tile;
  int64_t pixel;
  int step;  // In pixels, from one of its chunks to the next.
  bool exists;
};

// Up to a warp shares a tile of one channel.
struct ChannelsFirst {
  static constexpr int kChannels = 1;

  static TileGrid grid(const GroupNormArgs& args, bool sums, bool has_vectors) {
    constexpr int kMostPartials = 4096;      // Of one group.
    constexpr int kLanePixels = 4 * kChunk;  // A lane computes these even if they are empty.
    const int lanes =
        next_power_of_two(std::min<int64_t>(ceil_div(args.shape.pixels, kLanePixels), kWarp));
    // Short tiles get small blocks, so that a few of them still spread over the multiprocessors.
    const int tiles_per_block = std::max(kTileThreads / kWarp, 2 * kWarp / lanes);
    const int most_tiles =
        ceil_div(sums ? kMostPartials : 4 * kMostPartials, args.group_channels());
    return {args,
            dim3(lanes, tiles_per_block),
            tiles_per_block,
            args.shape.channels,
            lanes * kLanePixels,
            most_tiles,
            has_vectors};
  }

  static NORMKERN_DEVICE Place place(const TileGrid& grid, const PlaneShape& shape,
                                     unsigned block) {
    const unsigned index = block * blockDim.y + threadIdx.y, row = grid.by_tiles.divide(index);
    const int sample = grid.by_across.divide(row), tile = index - row * grid.tiles;
    return {sample,
            static_cast<int>(row - sample * grid.across),
            tile,
            tile * grid.tile_pixels + threadIdx.x * kChunk,
            static_cast<int>(blockDim.x) * kChunk,
            sample < shape.outer[0]};
  }

  // Of a chunk, given how many pixels and channels there are from its first on.
  static NORMKERN_DEVICE int count(int pixels, int) { return pixels; }

  static NORMKERN_DEVICE Floats<1> by_channel(const Values& values) { return {sum(values)}; }

  // `first` is that of the thread's first channel, and `stride` leads to the next channel's.
  static NORMKERN_DEVICE void save(const Sums (&own)[1], Sums* first, int64_t, int channels) {
    const Sums total = over_lanes(own[0], blockDim.x);
    if (threadIdx.x == 0 && channels > 0) *first = total;
  }
};

// A block shares a tile. threadIdx.x runs along its channels, and threadIdx.y along its pixels.
struct ChannelsLast {
  static constexpr int kChannels = kChunk;

  static TileGrid grid(const GroupNormArgs& args, bool sums, bool has_vectors) {
    constexpr int kMostPartials = 1024;  // Of one channel.
    const int chunks = ceil_div(args.shape.channels, kChunk), across = ceil_div(chunks, kWarp);
    const int lanes = ceil_div(chunks, across), rows = kTileThreads / lanes;
    return {args,       dim3(lanes, rows), 1,
            across,     8 * rows,          sums ? kMostPartials : 4 * kMostPartials,
            has_vectors};
  }

  static NORMKERN_DEVICE Place place(const TileGrid& grid, const PlaneShape& shape,
                                     unsigned block) {
    const unsigned index = grid.by_across.divide(block), part = block - index * grid.across;
    const int sample = grid.by_tiles.divide(index), tile = index - sample * grid.tiles;
    const int channel = (part * blockDim.x + threadIdx.x) * kChunk;
    return {sample,
            channel,
            tile,
            tile * grid.tile_pixels + threadIdx.y,
            static_cast<int>(blockDim.y),
            channel < shape.channels};
  }

  static NORMKERN_DEVICE int count(int pixels, int channels) { return pixels > 0 ? channels : 0; }

  static NORMKERN_DEVICE Values by_channel(const Values& values) { return values; }

  static NORMKERN_DEVICE void save(const Sums (&own)[kChunk], Sums* first, int64_t stride,
                                   int channels) {
    __shared__ Sums of_threads[kChunk][kTileThreads];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) of_threads[i][threadIdx.y * blockDim.x + threadIdx.x] = own[i];
    __syncthreads();
    // A block has at least eight rows of threads, and each takes one channel of every chunk.
    if (static_cast<int>(threadIdx.y) >= min(channels, kChunk)) return;
    Sums total{};
    for (unsigned row = 0; row < blockDim.y; ++row) {
      total += of_threads[threadIdx.y][row * blockDim.x + threadIdx.x];
    }
    first[threadIdx.y * stride] = total;
  }
};

// A thread's share of a tile, as a program sees it.
template <class Element, class Order>
class Share {
 public:
  using T = Element;
  static constexpr int kChannels = Order::kChannels;
  static constexpr int kBatch = kFullSlots<T>;  // Chunks that it loads at once.
  using PerChannel = Floats<kChannels>;

  NORMKERN_DEVICE Share(const TileGrid& grid, const GroupNormArgs& args, unsigned block)
      : grid_(grid),
        args_(args),
        place_(Order::place(grid, args.shape, block)),
        channels_(place_.exists ? args.shape.channels - place_.channel : 0),
        end_(place_.exists ? min((place_.tile + 1) * grid.tile_pixels, args.shape.pixels) : 0) {}

  // Calls `function` for each batch, to which the methods below then apply.
  template <class Function>
  NORMKERN_DEVICE void each_batch(Function function) {
#pragma unroll 1
    for (; place_.pixel < end_; place_.pixel += kBatch * place_.step) function();
  }

  NORMKERN_DEVICE int count(int chunk) const {
    const int pixels = min(end_ - place_.pixel, int64_t{kBatch * kTileThreads});
    return min(Order::count(pixels - chunk * place_.step, channels_), kChunk);
  }

  NORMKERN_DEVICE Chunks<T, kBatch> load(const Planes& planes) const {
    return load_pieces<T, kBatch>(grid_.has_vectors, [&](int i) { return piece(planes, i); });
  }

  // A chunk of each element's addend. An absent one gives -0, which changes no bit of a sum.
  NORMKERN_DEVICE Chunk<T> addend(Operand by_sample) const {
    if (place_.exists) by_sample.data += place_.sample * by_sample.stride;
    const auto channel = [&](int i) { return place_.channel + i; };
    return pack<T>(spread(gather<kChannels>(by_sample, -0.0f, channel)));
  }

  // Gives a function that loads a batch of the input, with its bias and its shift.
  template <bool kIsBiased>
  NORMKERN_DEVICE auto input() const {
    if constexpr (kIsBiased) {
      return [this, bias = addend(args_.input_bias), shift = addend(args_.shift)] {
        auto chunks = load(args_.input);
#pragma unroll
        for (Chunk<T>& chunk : chunks.at) chunk = chunk + bias + shift;
        return chunks;
      };
    } else {
      return [this] { return load(args_.input); };
    }
  }

  NORMKERN_DEVICE void prefetch(const Planes& planes) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (count(i) > 0) prefetch_to_l2(piece(planes, i).data);
    }
  }

  NORMKERN_DEVICE void store(const Planes& planes, int chunk, const Chunk<T>& values) const {
    store_piece(grid_.has_vectors, piece(planes, chunk), values);
  }

  // `totals` plus those of a chunk's `terms`.
  NORMKERN_DEVICE PerChannel add(const PerChannel& totals, const Values& terms, int chunk) const {
    return map(Add{}, totals, Order::by_channel(first_of(terms, count(chunk))));
  }

  // The index of the group of its channel `i`, among those of all samples.
  NORMKERN_DEVICE int64_t group(int i) const {
    if (i >= channels_) return 0;
    return int64_t{place_.sample} * args_.groups +
           grid_.by_group_channels.divide(place_.channel + i);
  }

  NORMKERN_DEVICE Affine<T, kChannels> affine() const {
    return {args_, [&](int i) { return place_.channel + i; },
            [&](int i) { return args_.moments[group(i)]; }};
  }

  // Adds `sums(i)` of each channel over the tile. Every thread of the block must call this.
  template <class SumsOf>
  NORMKERN_DEVICE void save(Sums* partials, SumsOf sums) const {
    Sums own[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) own[i] = sums(i);
    const int64_t row = int64_t{place_.sample} * args_.shape.channels + place_.channel;
    Order::save(own, partials + row * grid_.tiles + place_.tile, grid_.tiles, channels_);
  }

 private:
  NORMKERN_DEVICE Piece<T> piece(const Planes& planes, int chunk) const {
    T* const first = planes.at<T>(place_.sample, 0, place_.channel, place_.pixel);
    return {first + chunk * (place_.step * planes.pixel_stride), count(chunk)};
  }

  const TileGrid& grid_;
  const GroupNormArgs& args_;
  Place place_;
  const int channels_;  // From its first on.
  const int64_t end_;
};

template <class T, class Order, class Program>
__global__ void __launch_bounds__(kTileThreads, Program::kResidentBlocks)
    tile_kernel(const __grid_constant__ TileGrid grid, const __grid_constant__ GroupNormArgs args,
                const __grid_constant__ Program program) {
  // A second pass goes backwards, and so starts with what the first has left in L2.
  Share<T, Order> share(grid, args, Program::kSums ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  share.prefetch(args.input);  // Its first loads come only after those of the parameters.
  wait_for_previous_kernel();
  let_next_kernel_start();
  program.run(share, args);
}

// One pass of a `Program` over a call's tensors.
template <class Program>
class Pass {
 public:
  // `others` are the tensors that it reads or writes besides the input.
  Pass(const GroupNormArgs& args, std::initializer_list<Planes> others)
      : args_(args), grid_(grid_for(args, others)) {}

  const TileGrid& grid() const { return grid_; }

  void run(const Program& program, Stream stream) const {
    with_type(args_.input.dtype, [&](auto type) {
      using T = decltype(type);
      const auto kernel = args_.channels_last ? tile_kernel<T, ChannelsLast, Program>
                                              : tile_kernel<T, ChannelsFirst, Program>;
      Launcher::on(stream).kernel(kernel, dim3(grid_.blocks), grid_.threads, 1, 0, grid_, args_,
                                  program);
    });
  }

 private:
  static TileGrid grid_for(const GroupNormArgs& args, std::initializer_list<Planes> others) {
    const auto fits = [&](const Planes& p) {
      return p.has_vectors(!args.channels_last, args.shape);
    };
    const bool has_vectors = fits(args.input) && std::all_of(others.begin(), others.end(), fits);
    const auto grid = args.channels_last ? ChannelsLast::grid : ChannelsFirst::grid;
    return grid(args, Program::kSums, has_vectors);
  }

  const GroupNormArgs& args_;
  TileGrid grid_;
};

}  // namespace normkern
