// The product for many slots. A block has a tile of one expert's slots, and a group of its rows.
//
// It gathers its tokens as it stages them, and applies the bias and the gate before it stores.
#pragma once

#include "experts/layouts.h"
#include "experts/plain_tiles.cuh"
#include "linear/tiles.cuh"

namespace normkern {

static_assert(kTileSlots == kBlockTokens && kBlockRows == kBlockThreads);

template <class Tile>
struct TileMemory {
  union {
    typename Tile::Stages stages;
    // With the padding, the lanes write to different banks.
    uint16_t products[kTileSlots][kBlockRows + kChunk];
  };
  float scales[kBlockRows], biases[kBlockRows];
  int slots[kTileSlots];

  // Rounds the sums of a row and the next.
  template <class T>
  NORMKERN_DEVICE void post(int member, int row, float first, float second) {
    constexpr DType kDtype = std::is_same_v<T, Half> ? DType::kFloat16 : DType::kBFloat16;
    *reinterpret_cast<uint32_t*>(&products[member][row]) = narrowed(first, second, kDtype);
  }
};

// Each of these two leaves the block's products in its memory.
template <class Format, class T, class TokenOf>
NORMKERN_DEVICE void multiply_tile(TileMemory<CodedTile<Format, T>>& memory, const Weight& weight,
                                   const BlockRows<kBlockRows>& rows, TokenOf token_of, int count) {
  CodedTile<Format, T> tile;
  tile.add_columns(memory.stages, weight, rows.projection.stack.first,
                   rows.row(tile.first_row, tile.kRowsInLane), tile.kRowsInLane, token_of, count, 0,
                   weight.width);
  const auto scales = *reinterpret_cast<const Floats<4>*>(memory.scales + tile.first_row);
  tile.for_each_token(count, [&](int member, const Floats<4>& sums) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      memory.template post<T>(member, tile.first_row + i, sums.at[i] * scales.at[i],
                              sums.at[i + 1] * scales.at[i + 1]);
    }
  });
}

template <class Source, class T, class TokenOf>
NORMKERN_DEVICE void multiply_tile(TileMemory<PlainTile<Source, T>>& memory, const Weight& weight,
                                   const BlockRows<kBlockRows>& rows, TokenOf token_of, int count) {
  PlainTile<Source, T> tile;
  tile.add_columns(memory.stages, Source(weight, rows), token_of, count, weight.width);
  tile.for_each_pair([&](int member, int row, float first, float second) {
    memory.template post<T>(member, row, first, second);
  });
}

template <class T, class Tile>
NORMKERN_DEVICE void store_tile(const TileMemory<Tile>& memory, const BlockRows<kBlockRows>& rows,
                                int count) {
  const Projection& projection = rows.projection;
  const int chunks = rows.outputs() / kChunk, own = threadIdx.x % chunks * kChunk;
  const int output = rows.first_output() + own, width = projection.output_width();
  if (output >= width) return;
  const GateChunks parts(projection, own, projection.is_gated ? kBlockRows / 2 : 0);
  const Values first_bias = *reinterpret_cast<const Values*>(memory.biases + parts.first);
  const Values second_bias = *reinterpret_cast<const Values*>(memory.biases + parts.second);
  for (int member = threadIdx.x / chunks; member < count; member += kBlockThreads / chunks) {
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
template <class Tile, class T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    many_slots_kernel(const __grid_constant__ Projection projection, SortedSlots sorted,
                      unsigned row_groups) {
#if __CUDA_ARCH__ >= 800
  auto& memory = *reinterpret_cast<TileMemory<Tile>*>(dynamic_shared_memory());
  wait_for_previous_kernel();
  let_next_kernel_start();
  const SlotTile tile = sorted.tiles[blockIdx.x / row_groups];
  if (tile.count <= 0) return;

  const Weight weight = projection.stack.weight_of(tile.expert);
  const BlockRows<kBlockRows> rows{projection, int(blockIdx.x % row_groups)};
  const int* const slots = sorted.slots + tile.first;
  const int own_row = rows.row(threadIdx.x),
            own_slot = slots[min(int(threadIdx.x), tile.count - 1)];
  const float scale = scale_of(weight, own_row),
              bias = bias_of(projection.stack, tile.expert, own_row);
  memory.scales[threadIdx.x] = scale, memory.biases[threadIdx.x] = bias;
  if (threadIdx.x < kTileSlots) memory.slots[threadIdx.x] = own_slot;

  const Tokens& input = projection.input;
  const auto token_of = [&](int member) {
    return input.data + projection.input_row(slots[member]) * input.stride;
  };
  multiply_tile(memory, weight, rows, token_of, tile.count);
  __syncthreads();
  store_tile<T>(memory, rows, tile.count);
#endif
}

template <class Tile, class T>
void launch_many(const Projection& projection, const SortedSlots& sorted,
                 const Launcher& launcher) {
  const unsigned row_groups = BlockRows<kBlockRows>::groups_in(projection);
  launch_tiles<TileMemory<Tile>>(many_slots_kernel<Tile, T>, dim3(row_groups * sorted.tile_count),
                                 launcher, projection, sorted, row_groups);
}

template <class T>
void project_many(const Projection& projection, const SortedSlots& sorted, WeightLayout layout,
                  const Launcher& launcher) {
  if (layout == WeightLayout::kRows) {
    launch_many<PlainTile<WeightRows, T>, T>(projection, sorted, launcher);
  } else if (layout == WeightLayout::kColumns) {
    launch_many<PlainTile<WeightColumns, T>, T>(projection, sorted, launcher);
  } else {
    with_format_in<T>(projection.stack.first, [&](auto format) {
      launch_many<CodedTile<decltype(format), T>, T>(projection, sorted, launcher);
    });
  }
}

}  // namespace normkern
