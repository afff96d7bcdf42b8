// The loop for many slots and a 16-bit weight. Both operands pass through shared memory.
#pragma once

#include "experts/rows.cuh"
#include "linear/staging.cuh"

namespace normkern {

// With half as many, each copy fetches half a line of L2, and the product takes a fifth longer.
constexpr int kStageColumns = 64;

// Four matrices of 8 by 8 values. Each lane names one of their lines.
template <bool kTransposes = false>
NORMKERN_DEVICE uint4 load_matrices(const char* line) {
  const unsigned address = __cvta_generic_to_shared(line);
  uint4 m;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

// Brings `kCount` dense rows to a stage, in which each is a line.
template <int kCount>
struct StagedRows {
  static constexpr int kVectors = kStageColumns / kChunk, kLineBytes = 16 * kVectors;
  static constexpr int kAtOnce = kBlockThreads / kVectors;
  const char* rows[kCount / kAtOnce];

  template <class AddressOf>
  NORMKERN_DEVICE explicit StagedRows(AddressOf address_of) {
#pragma unroll
    for (int i = 0; i < kCount / kAtOnce; ++i)
      rows[i] = address_of(i * kAtOnce + threadIdx.x / kVectors);
  }

  // The lines have their vectors in different orders, so that one of eight lines uses all banks.
  static NORMKERN_DEVICE unsigned place(unsigned line, unsigned vector) {
    return line * kLineBytes + (vector ^ line % kVectors) * 16;
  }

  // Rows from `count` on become zeros.
  NORMKERN_DEVICE void start(char* stage, int first_column, int width, int count = kCount) const {
    const int line = threadIdx.x / kVectors, vector = threadIdx.x % kVectors;
    const int column = first_column + vector * kChunk;
#pragma unroll
    for (int i = 0; i < kCount / kAtOnce; ++i) {
      start_copy(stage + place(line, vector) + i * kAtOnce * kLineBytes, rows[i] + 2 * column,
                 column < width && line + i * kAtOnce < count);
    }
  }

  // The lane names that line and vector, and they move on by `row` and `column`.
  static NORMKERN_DEVICE uint4 load_at(const char* stage, unsigned line, unsigned vector, int row,
                                       int column) {
    return load_matrices(stage + (place(line, vector) ^ 2 * column) + row * kLineBytes);
  }
};

// The `load` of each of these two gives 16 columns of eight rows, and then of the next eight.
struct WeightRows : StagedRows<kBlockRows> {
  NORMKERN_DEVICE WeightRows(const Weight& weight, const BlockRows<kBlockRows>& rows)
      : StagedRows([&](int own) { return weight.data + rows.row(own) * weight.stride; }) {}

  static NORMKERN_DEVICE uint4 load(const char* stage, unsigned first_row, int row, int column) {
    const unsigned lane = threadIdx.x % kWarp;
    return load_at(stage, first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2, row, column);
  }
};

// A transposed weight stays so in its stage, where each line is a column.
struct WeightColumns {
  static constexpr int kVectors = kBlockRows / kChunk, kLineBytes = 16 * kVectors;
  const char* data;
  int64_t column_stride;

  NORMKERN_DEVICE WeightColumns(const Weight& weight, const BlockRows<kBlockRows>& rows)
      : data(weight.data + 2 * rows.row(threadIdx.x % kVectors * kChunk, kChunk)),
        column_stride(rows.projection.stack.column_stride) {}

  static NORMKERN_DEVICE unsigned place(unsigned line, unsigned vector) {
    return line * kLineBytes + (vector ^ line % 8) * 16;
  }

  NORMKERN_DEVICE void start(char* stage, int first_column, int width) const {
#pragma unroll
    for (int first = 0; first < kStageColumns; first += kBlockThreads / kVectors) {
      const int line = threadIdx.x / kVectors, column = first_column + first + line;
      start_copy(stage + place(line, threadIdx.x % kVectors) + first * kLineBytes,
                 data + column * column_stride, column < width);
    }
  }

  static NORMKERN_DEVICE uint4 load(const char* stage, unsigned first_row, int row, int column) {
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned own = place(lane % 16, first_row / kChunk + lane / 16);
    return load_matrices<true>(stage + (own ^ 2 * row) + column * kLineBytes);
  }
};

// Four warps share the block's rows and two its tokens. Here the tokens are the larger operand, so
// that a lane's sums are those of neighbouring rows.
template <class Source, class T>
struct PlainTile {
  static constexpr int kRows = kBlockRows / 4, kTokens = kBlockTokens / 2, kStages = 2;
  struct Stage {
    alignas(16) char tokens[2 * kBlockTokens * kStageColumns];
    char weights[2 * kBlockRows * kStageColumns];
  };
  using Stages = Stage[kStages];
  using Tokens = StagedRows<kBlockTokens>;

  const int first_row = threadIdx.x / kWarp % 4 * kRows,
            first_token = threadIdx.x / kWarp / 4 * kTokens;
  Sums sums[kTokens / 16][kRows / 8];

  // The stages are free again when it returns.
  template <class TokenOf>
  NORMKERN_DEVICE void add_columns(Stages& stages, const Source& source, TokenOf token_of,
                                   int count, int width) {
    const Tokens tokens([&](int own) { return token_of(min(own, count - 1)); });
    const auto start = [&](int step) {
      Stage& stage = stages[unsigned(step) % kStages];
      if (step * kStageColumns < width) {
        tokens.start(stage.tokens, step * kStageColumns, width, count);
        source.start(stage.weights, step * kStageColumns, width);
      }
      commit_stage();
    };
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) start(step);
    for (int step = 0; step * kStageColumns < width; ++step) {
      wait_for_stages<kStages - 2>();
      start(step + kStages - 1);
      if (first_token < count) add(stages[unsigned(step) % kStages]);
    }
    wait_for_stages<0>();
  }

  // Calls `visit(token, row, first, second)` with the sums of a row and the next.
  template <class Visit>
  NORMKERN_DEVICE void for_each_pair(Visit visit) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kRows / 8 * kTokens / 8; ++i) {
      const int tile = i / (kTokens / 8), eight = i % (kTokens / 8);
      const float* const own = sums[eight / 2][tile].at + eight % 2 * 2;
      visit(first_token + 8 * eight + lane / 4, first_row + 8 * tile + lane % 4 * 2, own[0],
            own[1]);
    }
  }

 private:
  NORMKERN_DEVICE void add(const Stage& stage) {
    const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
    for (int column = 0; column < kStageColumns; column += 16) {
      uint4 tokens[kTokens / 16];
#pragma unroll
      for (int i = 0; i < kTokens / 16; ++i)
        tokens[i] =
            Tokens::load_at(stage.tokens, first_token + lane % 16, lane / 16, 16 * i, column);
#pragma unroll
      for (int tile = 0; tile < kRows / 8; tile += 2) {
        const uint4 rows = Source::load(stage.weights, first_row, 8 * tile, column);
#pragma unroll
        for (int i = 0; i < kTokens / 16; ++i) {
          sums[i][tile] = multiply_add<T>(tokens[i], rows.x, rows.y, sums[i][tile]);
          sums[i][tile + 1] = multiply_add<T>(tokens[i], rows.z, rows.w, sums[i][tile + 1]);
        }
      }
    }
  }
};

}  // namespace normkern
