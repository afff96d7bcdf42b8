// The product for many slots. A block has a tile of one expert's slots, and a group of its rows.
//
// It gathers its tokens as it stages them, and applies the bias and the gate before it stores.
#pragma once

#include "experts/layouts.h"
#include "experts/rows.cuh"
#include "linear/tiles.cuh"

namespace normkern {

static_assert(kTileSlots == kTileTokens);

struct PlainRows : StagedInRows<256> {
  RowCopier<kRows> copier;
  int width;

  NORMKERN_DEVICE PlainRows(const Weight& weight, const BlockRows<kRows>& rows)
      : copier([&](int own) { return weight.data + rows.row(own) * weight.stride; }),
        width(weight.width) {}

  NORMKERN_DEVICE void start(char* stage, int column) const { copier.start(stage, column, width); }
};

// A transposed weight stays so in its stage, where each line is a column.
struct PlainTransposed : StagedInRows<256> {
  static constexpr int kColumnVectors = kRows / kChunk, kColumnBytes = 2 * kRows;
  const char* data;
  int64_t column_stride;
  int width;

  NORMKERN_DEVICE PlainTransposed(const Weight& weight, const BlockRows<kRows>& rows)
      : data(weight.data + 2 * rows.row(threadIdx.x % kColumnVectors * kChunk, kChunk)),
        column_stride(rows.projection.stack.column_stride),
        width(weight.width) {}

  NORMKERN_DEVICE void start(char* stage, int first_column) const {
#pragma unroll
    for (int first = 0; first < kStageColumns; first += kTileThreads / kColumnVectors) {
      const int line = first + threadIdx.x / kColumnVectors, column = first_column + line;
      start_copy(stage + staged_at(line, threadIdx.x % kColumnVectors, kColumnBytes),
                 data + (column < width ? column : 0) * column_stride, column < width);
    }
  }

  static NORMKERN_DEVICE unsigned place_of(unsigned lane, unsigned first_row) {
    return staged_at(lane % 16, first_row / kChunk + lane / 16, kColumnBytes);
  }

  static NORMKERN_DEVICE uint4 load(const char* stage, unsigned place, int row, int part) {
    return load_matrices<true>(stage + (place ^ 2 * row) + 16 * part * kColumnBytes);
  }
};

template <class Source>
struct TileMemory {
  union {
    Stage<Source> stages[2];
    // With the padding, the lanes write to different banks.
    uint16_t products[kTileSlots][Source::kRows + kChunk];
  };
  float scales[Source::kRows], biases[Source::kRows];
  int slots[kTileSlots];
};

template <class Source>
NORMKERN_DEVICE Source source_of(const Weight& weight, const BlockRows<Source::kRows>& rows) {
  if constexpr (std::is_same_v<Source, PlainRows> || std::is_same_v<Source, PlainTransposed>) {
    return {weight, rows};
  } else {
    const auto row_of = [&](int own) { return rows.row(own); };
    return {weight, rows.projection.stack.first, row_of, 0, weight.width};
  }
}

template <class Source, class T>
NORMKERN_DEVICE void post_products(const WarpTile<Source, T>& warp, TileMemory<Source>& memory) {
  constexpr DType kDtype = std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16;
#pragma unroll
  for (int tile = 0; tile < warp.kRowTiles; ++tile) {
    const int row = warp.row_of(tile);
    const float of_first = memory.scales[row], of_second = memory.scales[row + 1];
    warp.for_each_token(tile, [&](int member, float first, float second) {
      *reinterpret_cast<uint32_t*>(&memory.products[member][row]) =
          narrowed(first * of_first, second * of_second, kDtype);
    });
  }
}

template <class Source, class T>
NORMKERN_DEVICE void store_tile(const TileMemory<Source>& memory,
                                const BlockRows<Source::kRows>& rows, int count) {
  const Projection& projection = rows.projection;
  const int chunks = rows.outputs() / kChunk, own = threadIdx.x % chunks * kChunk;
  const int output = rows.first_output() + own, width = projection.output_width();
  if (output >= width) return;
  const GateChunks parts(projection, own, projection.is_gated ? Source::kRows / 2 : 0);
  const Values first_bias = *reinterpret_cast<const Values*>(memory.biases + parts.first);
  const Values second_bias = *reinterpret_cast<const Values*>(memory.biases + parts.second);
  for (int member = threadIdx.x / chunks; member < count; member += kTileThreads / chunks) {
    const auto products = [&](int row) {
      return bit_cast<Chunk<T>>(
          uint4(*reinterpret_cast<const uint4*>(&memory.products[member][row])));
    };
    const Values first = with_bias(products(parts.first), first_bias);
    const Chunk<T> results =
        projection.is_gated
            ? gated<T>(projection, first, with_bias(products(parts.second), second_bias))
            : pack<T>(first);
    const int64_t place = int64_t{memory.slots[member]} * width + output;
    *reinterpret_cast<uint4*>(projection.output + 2 * place) = bit_cast<uint4>(results);
  }
}

// Neighbouring blocks have the same slots, and the next ones the same expert. So most reads hit L2.
template <class Source, class T>
__global__ void __launch_bounds__(kTileThreads, 1)
    many_slots_kernel(const __grid_constant__ Projection projection, SortedSlots sorted,
                      unsigned row_groups) {
#if __CUDA_ARCH__ >= 800
  auto& memory = *reinterpret_cast<TileMemory<Source>*>(dynamic_shared_memory());
  wait_for_previous_kernel();
  let_next_kernel_start();
  const SlotTile tile = sorted.tiles[blockIdx.x / row_groups];
  if (tile.count <= 0) return;

  const Weight weight = projection.stack.weight_of(tile.expert);
  const BlockRows<Source::kRows> rows{projection, int(blockIdx.x % row_groups)};
  Source source = source_of<Source>(weight, rows);
  // Past the tile's end it repeats the last slot, which is then not read.
  const auto slot_of = [&](int member) {
    return sorted.slots[tile.first + min(member, tile.count - 1)];
  };
  const int own_row = rows.row(threadIdx.x % Source::kRows),
            own_slot = slot_of(threadIdx.x % kTileSlots);
  const float scale = scale_of(weight, own_row),
              bias = bias_of(projection.stack, tile.expert, own_row);
  const Tokens& input = projection.input;
  const RowCopier<kTileSlots> tokens([&](int member) {
    return input.data + projection.input_row(slot_of(member)) * input.stride;
  });
  if (threadIdx.x < kTileSlots) memory.slots[threadIdx.x] = own_slot;
  if (threadIdx.x < Source::kRows)
    memory.scales[threadIdx.x] = scale, memory.biases[threadIdx.x] = bias;

  WarpTile<Source, T> warp;
  warp.add_columns(memory.stages, source, tokens, tile.count, 0, input.width);
  if (warp.first_token < tile.count) post_products(warp, memory);
  __syncthreads();
  store_tile<Source, T>(memory, rows, tile.count);
#endif
}

template <class Source, class T>
void launch_many(const Projection& projection, const SortedSlots& sorted,
                 const Launcher& launcher) {
  const unsigned row_groups = BlockRows<Source::kRows>::groups_in(projection);
  launch_tiles<TileMemory<Source>>(many_slots_kernel<Source, T>,
                                   dim3(row_groups * sorted.tile_count), launcher, projection,
                                   sorted, row_groups);
}

template <class T>
void project_many(const Projection& projection, const SortedSlots& sorted, WeightLayout layout,
                  const Launcher& launcher) {
  if (layout == WeightLayout::kRows) {
    launch_many<PlainRows, T>(projection, sorted, launcher);
  } else if (layout == WeightLayout::kColumns) {
    launch_many<PlainTransposed, T>(projection, sorted, launcher);
  } else {
    with_format(projection.stack.first, [&](auto format) {
      launch_many<typename SourceOf<decltype(format), T>::Type, T>(projection, sorted, launcher);
    });
  }
}

}  // namespace normkern
