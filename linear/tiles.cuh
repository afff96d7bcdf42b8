// The loop of the product for many tokens. A block has up to 128 of them, and 256 or 128 rows.
#pragma once

#include "common/engine/launch.cuh"
#include "linear/stages.cuh"

namespace normkern {

template <class Source>
struct Stage {
  alignas(16) char tokens[kTileTokens * kStageRowBytes];
  char weights[Source::kStageBytes];
};

// Four warps share the block's rows and two its tokens. Here the tokens are the larger operand, so
// that a lane's sums are those of neighbouring rows.
template <class Source, class T>
struct WarpTile {
  static constexpr int kRows = Source::kRows / 4, kTokens = kTileTokens / 2;
  static constexpr int kRowTiles = kRows / 8, kTokenTiles = kTokens / 16;
  // The code for sm_12x would spill if it loaded further ahead.
  static constexpr int kPartsAtOnce = kIsSm12x ? kScaledColumns / 16 : kStageParts;

  const unsigned lane = threadIdx.x % kWarp;
  const int first_row = threadIdx.x / kWarp % 4 * kRows,
            first_token = threadIdx.x / kWarp / 4 * kTokens;
  const unsigned token_place = staged_at(first_token + lane % 16, lane / 16);
  const unsigned row_place = Source::place_of(lane, first_row);
  Sums sums[kTokenTiles][kRowTiles], unscaled[kTokenTiles][kRowTiles];

  NORMKERN_DEVICE void add(Stage<Source>& stage, int part) {
    auto& to = Source::kScalesSums ? unscaled : sums;
    uint4 tokens[kTokenTiles];
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      tokens[i] = load_matrices(stage.tokens + moved(token_place, 16 * i, part));
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; tile += 2) {
      const uint4 rows = Source::load(stage.weights, row_place, 8 * tile, part);
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        to[i][tile] = multiply_add<T>(tokens[i], rows.x, rows.y, to[i][tile]);
        to[i][tile + 1] = multiply_add<T>(tokens[i], rows.z, rows.w, to[i][tile + 1]);
      }
    }
    if constexpr (Source::kScalesSums) {
      if (16 * (part + 1) % kScaledColumns == 0) scale(Source::factors(stage.weights, 16 * part));
    }
  }

  NORMKERN_DEVICE void scale(const float* factors) {
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles * kRowTiles; ++i) {
      const int tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
      float& sum = unscaled[token_tile][tile].at[i % 4];
      sums[token_tile][tile].at[i % 4] += sum * factors[row_of(tile) + i % 2];
      sum = 0.0f;
    }
  }

  NORMKERN_DEVICE int row_of(int tile) const { return first_row + 8 * tile + lane % 4 * 2; }

  // Calls `visit(token, first, second)` with the lane's sums for `row_of(tile)` and the next row.
  template <class Visit>
  NORMKERN_DEVICE void for_each_token(int tile, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float* const own = sums[i / 2][tile].at + i % 2 * 2;
      visit(first_token + 8 * i + lane / 4, own[0] * Source::kUnit, own[1] * Source::kUnit);
    }
  }

  // Multiplies one stage while the other is filled. The stages are free again when it returns.
  //
  // Two warps share each tensor core, and one decodes while the other multiplies. For that, one
  // meets the barrier before it decodes the next stage, and one after it has decoded this stage.
  NORMKERN_DEVICE void add_columns(Stage<Source> (&stages)[2], Source& source,
                                   const RowCopier<kTileTokens>& tokens, int count, int column,
                                   int end) {
    const auto start_copies = [&](Stage<Source>& stage, int first_column) {
      tokens.start(stage.tokens, first_column, end, count);
      source.start(stage.weights, first_column);
    };
    const bool is_ahead = first_token > 0;
    start_copies(stages[0], column);
    if (is_ahead) source.finish(stages[0].weights, column);
    for (int turn = 0; column < end; column += kStageColumns, turn ^= 1) {
      const auto begin_stage = [&] {
        meet_with_copies_done();
        start_copies(stages[turn ^ 1], column + kStageColumns);
      };
      if (is_ahead) begin_stage();
      source.finish(stages[turn ^ is_ahead].weights, column + is_ahead * kStageColumns);
      if (!is_ahead) begin_stage();
      if (first_token >= count) continue;
#pragma unroll kPartsAtOnce
      for (int part = 0; part < kStageParts; ++part) add(stages[turn], part);
    }
    meet_with_copies_done();
  }
};

// For a kernel whose shared memory is a `Memory`.
template <class Memory, class... Parameters, class... Arguments>
void launch_tiles(void (*kernel)(Parameters...), dim3 blocks, const Launcher& launcher,
                  const Arguments&... arguments) {
  static_assert(sizeof(Memory) <= 99 * 1024, "A GB10 has no more for a block.");
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory)));
  launcher.kernel(kernel, blocks, dim3(kTileThreads), 1, sizeof(Memory), arguments...);
}

}  // namespace normkern
