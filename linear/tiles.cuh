// The loop of the product for many tokens.
//
// Each warp has 32 of a block's rows, which it loads and decodes as in the loop for a few tokens.
// The block's tokens pass through shared memory, so each decoded value meets up to 128 of them.
#pragma once

#include "linear/product.cuh"
#include "linear/staging.cuh"

namespace normkern {

// The columns of one step, for all of a block's tokens.
template <int kLaneColumns>
struct TokenStage {
  static constexpr int kLaneVectors = kLaneColumns / kChunk, kLineBytes = 4 * 16 * kLaneVectors;
  alignas(16) char bytes[kBlockTokens * kLineBytes];

  // In this order, the eight lanes that read two neighbouring tokens use all banks. A vector stays
  // within its 128 bytes, or each would be copied by itself.
  static NORMKERN_DEVICE unsigned place(unsigned token, unsigned vector) {
    return token * kLineBytes + (vector ^ token % 2 ^ vector / 8 * 2) * 16;
  }
};

template <class Format, class T>
struct CodedTile {
  static constexpr int kStep = 4 * Format::kColumns, kStages = 3;
  static constexpr int kRowsInLane = 4;  // They are neighbours.
  // Tiles of tokens are multiplied, or left out, in groups.
  static constexpr int kGroupTiles = 4, kGroupTokens = 8 * kGroupTiles;
  static constexpr int kGroups = kBlockTokens / kGroupTokens;
  using Stage = TokenStage<Format::kColumns>;
  using Stages = Stage[kStages];
  using Rows = Coded<Format>[kRowsInLane];

  const int first_row = threadIdx.x / 4 * kRowsInLane;
  Sums sums[kGroups][kGroupTiles][2];

  // For `count` tokens and the columns from `column` to `end`. The lane has `own_rows` of the
  // weight's rows from `row` on, which is a multiple of four. `token_of` gives the address of one
  // of the block's tokens. `layout` is as in `WarpProduct`. The stages are free again when it
  // returns.
  template <class TokenOf>
  NORMKERN_DEVICE void add_columns(Stages& stages, const Weight& weight, const Weight& layout,
                                   int64_t row, int own_rows, TokenOf token_of, int count,
                                   int column, int end) {
    const char* const first_codes = weight.data + row * weight.stride;
    const char* const first_scales = Format::scales_of(weight, row);
    const auto load = [&](Rows& rows, int first_column) {
      const int own = first_column + threadIdx.x % 4 * Format::kColumns;
      // There are no registers to keep an address for each row.
      const char* codes = kept(first_codes + Format::bytes_of(own));
      const char* scales =
          Format::kHasScales ? kept(first_scales + Format::scale_offset(layout, own)) : nullptr;
#pragma unroll
      for (int i = 0; i < kRowsInLane; ++i) {
        rows[i] = {};
        if (own < end && i < own_rows) rows[i].template load<true>(codes, scales, end - own);
        codes += layout.stride, scales += Format::to_next_rows_scales(layout);
      }
    };
    Rows rows, next;
    load(rows, column);

    const TokenCopier copier(token_of, count);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) copier.start(stages[i], column + i * kStep, end);
    for (int turn = 0; column < end; column += kStep, turn = (turn + 1) % kStages) {
      wait_for_stages<kStages - 2>();
      load(next, column + kStep);
      copier.start(stages[(turn + kStages - 1) % kStages], column + (kStages - 1) * kStep, end);
      add_step(rows, stages[turn], count);
#pragma unroll
      for (int i = 0; i < kRowsInLane; ++i) rows[i] = next[i];
    }
    wait_for_stages<0>();
  }

  // Calls `visit(token, sums)` with the sums of the lane's rows, for each of its tokens.
  template <class Visit>
  NORMKERN_DEVICE void for_each_token(int count, Visit visit) const {
    constexpr float kUnit = std::is_same_v<T, BFloat> ? Format::kUnit : 1.0f;
#pragma unroll
    for (int i = 0; i < 2 * kGroups * kGroupTiles; ++i) {
      const Sums(&own)[2] = sums[i / 2 / kGroupTiles][i / 2 % kGroupTiles];
      const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (token >= count) continue;
      visit(token, Floats<kRowsInLane>{{own[0].at[i % 2] * kUnit, own[0].at[i % 2 + 2] * kUnit,
                                        own[1].at[i % 2] * kUnit, own[1].at[i % 2 + 2] * kUnit}});
    }
  }

 private:
  // Eight threads share a token of each group.
  struct TokenCopier {
    static_assert(kBlockThreads == 8 * kGroupTokens);
    const int token = threadIdx.x / 8, vector = threadIdx.x % 8, count;
    const char* tokens[kGroups];

    template <class TokenOf>
    NORMKERN_DEVICE TokenCopier(TokenOf token_of, int count) : count(count) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i)
        tokens[i] = token_of(min(i * kGroupTokens + token, count - 1)) + 16 * vector;
    }

    NORMKERN_DEVICE void start(Stage& stage, int column, int end) const {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        if (column >= end || i * kGroupTokens >= count) break;
#pragma unroll
        for (int first = 0; first < kStep / kChunk; first += 8) {
          const bool exists =
              column + (first + vector) * kChunk < end && i * kGroupTokens + token < count;
          start_copy(stage.bytes + Stage::place(token, first + vector) +
                         i * kGroupTokens * Stage::kLineBytes,
                     tokens[i] + 2 * column + 16 * first, exists);
        }
      }
      commit_stage();
    }
  };

  // The lane's rows in the eight columns of one vector, as the operands of four instructions.
  struct Decoded {
    uint4 at[2][2];  // By half of the vector, and by tile of rows.
  };

  static NORMKERN_DEVICE Decoded decode(const Rows& rows, int vector) {
    Decoded decoded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Coded<Format>&upper = rows[i % 2 * 2], &lower = rows[i % 2 * 2 + 1];
      const int column = vector * kChunk + i / 2 * 4;
      decoded.at[i / 2][i % 2] = {neighbours(upper, column), neighbours(lower, column),
                                  neighbours(upper, column + 2), neighbours(lower, column + 2)};
    }
    return decoded;
  }

  // The values of an even column and the next, which are exact in `T`.
  static NORMKERN_DEVICE Pair neighbours(const Coded<Format>& row, int column) {
    constexpr int kPairs = Coded<Format>::kPairs;
    const int index = column / (2 * kPairs) * kPairs + column % kPairs;
    const Pair even = row.pair(index), odd = row.pair(index + 1);
    const bool is_second = column / kPairs % 2;
    if constexpr (std::is_same_v<T, BFloat>) {
      return __byte_perm(even, odd, is_second ? 0x7632 : 0x5410);
    } else {
      const auto value = [&](Pair pair) {
        return (is_second ? second_of(pair) : first_of(pair)) * Format::kUnit;
      };
      return narrowed(value(even), value(odd), DType::kFloat16);
    }
  }

  template <int kTiles>
  static NORMKERN_DEVICE void multiply(const Decoded& rows, const Stage& stage, int vector,
                                       int first_token, Sums (&to)[kTiles][2]) {
    const unsigned place =
        Stage::place(threadIdx.x % kWarp / 4, threadIdx.x % 4 * Stage::kLaneVectors);
    const char* const first = stage.bytes + (place ^ 16 * vector) + first_token * Stage::kLineBytes;
    uint4 tokens[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      tokens[tile] = *reinterpret_cast<const uint4*>(first + 8 * tile * Stage::kLineBytes);
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int half = i / (2 * kTiles), tile = i / 2 % kTiles;
      const uint4& token = tokens[tile];
      to[tile][i % 2] = multiply_add<T>(rows.at[half][i % 2], half ? token.z : token.x,
                                        half ? token.w : token.y, to[tile][i % 2]);
    }
  }

  NORMKERN_DEVICE void add_step(const Rows& rows, const Stage& stage, int count) {
    if constexpr (Format::kScalesSums) {
      static_assert(Stage::kLaneVectors == 2);
      const Decoded first = decode(rows, 0), second = decode(rows, 1);
      // There are registers for the step's own sums of two tiles.
#pragma unroll
      for (int tile = 0; tile < kGroups * kGroupTiles; tile += 2) {
        if (8 * tile >= count) break;
        Sums partial[2][2];
        multiply(first, stage, 0, 8 * tile, partial);
        multiply(second, stage, 1, 8 * tile, partial);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float factor = Format::factor_of_sums(rows[i % 8 / 2].scales);
          Sums& total = sums[tile / kGroupTiles][tile % kGroupTiles + i / 8][i % 8 / 4];
          total.at[i % 4] += partial[i / 8][i % 8 / 4].at[i % 4] * factor;
        }
      }
    } else {
#pragma unroll
      for (int vector = 0; vector < Stage::kLaneVectors; ++vector) {
        const Decoded decoded = decode(rows, vector);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (group > 0 && group * kGroupTokens >= count) break;
          multiply(decoded, stage, vector, group * kGroupTokens, sums[group]);
        }
      }
    }
  }
};

// Calls `launch` with a value of the weight's format, which `T` has to hold exactly.
template <class T, class Launch>
void with_format_in(const Weight& weight, Launch launch) {
  with_format(weight, [&](auto format) {
    using Format = decltype(format);
    if constexpr (std::is_same_v<T, BFloat> || !std::is_same_v<Format, Mx<typename Format::Codes>>)
      launch(format);
  });
}

}  // namespace normkern
