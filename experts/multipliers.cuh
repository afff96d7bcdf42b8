// The tensor cores' loops for a few slots. Weights that lie in rows take that of
// `quantized_linear`.
#pragma once

#include "experts/few.cuh"
#include "experts/layouts.h"
#include "linear/plan.h"
#include "linear/product.cuh"

namespace normkern {

// A 16-bit weight, as a format whose codes are their own values.
struct PlainCodes {
  static constexpr int kPairs = 1;

  static NORMKERN_DEVICE Pair pair(uint32_t word, int) { return word; }
};

template <class T>
struct Plain : Unscaled<PlainCodes> {
  using Factor = T;

  static NORMKERN_DEVICE unsigned bytes_of(unsigned columns) { return 2 * columns; }
  static NORMKERN_DEVICE Pair scaled(Pair pair, uint32_t, int) { return pair; }
};

template <int kColumns>
struct PlainColumns : AlignedColumns<kColumns, 2> {
  static constexpr int kTerms = 1;

  NORMKERN_DEVICE void terms(int first, int, Pair (&to)[kTerms]) const {
    to[0] = this->words[first / 2];
  }
};

template <class Format, template <int> class Columns>
struct AlongRows {
  static constexpr bool kHasFourBits = Format::kColumns == 32;
  static constexpr int kRowTiles = kHasFourBits ? 2 : 1;  // Only those gain from two.
  static constexpr int kRows = 16 * kRowTiles;
  static constexpr int kStep = 4 * Format::kColumns;
  // A row of four bits has so few steps that more warps would spend their time setting up.
  static constexpr int kLeastWarps = kHasFourBits ? 2 : 4;
  static constexpr int kMostWarps = 16, kLeastBlocks = kAimsAtOneBlock<Format>;
  static constexpr float kUnit = Format::kUnit;

  static NORMKERN_DEVICE void run(const Projection& projection, const Weight& weight,
                                  const BlockRows<kRows>& rows, const SlotTeam& team,
                                  Posts<kRows> posts) {
#if __CUDA_ARCH__ >= 800
    const int lane_group = threadIdx.x / 4;
    WarpProduct<Format, Columns<Format::kColumns>, kRowTiles, 1> warp(
        projection.input, projection.stack.first,
        [&](int i) { return WeightRow{weight, rows.row(8 * i + lane_group)}; },
        [&](int) { return projection.input_row(team.slot(lane_group)); });
    add_all_steps(warp);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      posts.post(warp.sums[tile][0], 16 * tile + lane_group, 16 * tile + 8 + lane_group);
    }
#endif
  }
};

// For a transposed weight. In a step, a lane loads eight neighbouring rows of four columns.
template <class T>
struct AlongColumns {
  static constexpr int kRows = 64, kColumns = 4, kStep = 4 * kColumns;
  static constexpr int kLeastWarps = 4, kMostWarps = 16, kLeastBlocks = kIsSm12x;
  static constexpr float kUnit = 1.0f;
  static constexpr bool kLoadsTokensAhead = true;

  struct Step {
    Chunk<T> columns[kColumns] = {};
    uint2 token = {};
  };

  const Tokens& input;
  const int64_t& column_stride;
  const char *weights, *token;
  Sums sums[4];

  NORMKERN_DEVICE void prefetch(unsigned column) const {
    if (column >= input.width) return;
    // The eight lanes with these columns share their lines, and so ask for one each.
    prefetch_to_l2(weights + (column + threadIdx.x / 4 % kColumns) * column_stride);
  }

  NORMKERN_DEVICE Step load(unsigned column) const {
    Step step;
    if (column >= input.width) return step;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      step.columns[i] = bit_cast<Chunk<T>>(load_once(weights + (column + i) * column_stride));
    }
    step.token = *reinterpret_cast<const uint2*>(token + 2 * column);
    return step;
  }

  NORMKERN_DEVICE void add(const Step& step) {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const auto pair = [&](int column, bool is_lower) {
        return __byte_perm(step.columns[column].words[tile], step.columns[column + 1].words[tile],
                           is_lower ? 0x7632 : 0x5410);
      };
      const uint4 rows = {pair(0, false), pair(0, true), pair(2, false), pair(2, true)};
      sums[tile] = multiply_add<T>(rows, step.token.x, step.token.y, sums[tile]);
    }
  }

  static NORMKERN_DEVICE void run(const Projection& projection, const Weight& weight,
                                  const BlockRows<kRows>& rows, const SlotTeam& team,
                                  Posts<kRows> posts) {
#if __CUDA_ARCH__ >= 800
    const int lane_group = threadIdx.x / 4, first = kChunk * lane_group;
    const Tokens& input = projection.input;
    AlongColumns warp{
        input, projection.stack.column_stride, kept(weight.data + 2 * rows.row(first, kChunk)),
        kept(input.data + projection.input_row(team.slot(lane_group)) * input.stride)};
    add_all_steps(warp);
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      posts.post(warp.sums[tile], first + 2 * tile, first + 2 * tile + 1);
    }
#endif
  }
};

// The warps of each block: enough to keep the GPU's memory busy, and no more than there are steps.
inline int plan_splits(int64_t blocks, int row_tiles, int least, int most,
                       const DeviceLimits& device) {
  const int64_t enough_warps = 16 / row_tiles * device.multiprocessors;
  int splits = 1;
  while (splits < most && (splits < least || blocks * splits < enough_warps)) splits *= 2;
  return splits;
}

template <class Multiplier>
void plan_and_launch(const Projection& projection, const Launcher& launcher) {
  const Routing& routing = projection.routing;
  const int64_t blocks = int64_t{BlockRows<Multiplier::kRows>::groups_in(projection)} *
                         std::min(routing.slots(), routing.experts);
  const int most =
      std::min(ceil_div(projection.input.width, Multiplier::kStep), Multiplier::kMostWarps);
  const int row_tiles = std::min(Multiplier::kRows / 16, 2);
  const int splits = plan_splits(blocks, row_tiles, Multiplier::kLeastWarps, most, launcher.device);
  launch_few<Multiplier>(projection, splits, launcher);
}

// `Columns` reads a token of type `T` beside codes.
template <class T, template <int> class Columns>
void project_few(const Projection& projection, WeightLayout layout, const Launcher& launcher) {
  if (layout == WeightLayout::kRows) {
    plan_and_launch<AlongRows<Plain<T>, PlainColumns>>(projection, launcher);
  } else if (layout == WeightLayout::kColumns) {
    plan_and_launch<AlongColumns<T>>(projection, launcher);
  } else {
    with_format(projection.stack.first, [&](auto format) {
      plan_and_launch<AlongRows<decltype(format), Columns>>(projection, launcher);
    });
  }
}

}  // namespace normkern
