// How the product for many tokens brings its operands to shared memory, as 16-bit values.
//
// A stage holds 64 columns of a block's rows. Codes are decoded on their way there, once for all of
// the block's tokens, so the loop over a stage is the same for every format.
#pragma once

#include "linear/plan.h"
#include "linear/product.cuh"

namespace normkern {

constexpr int kStageVectors = kStageColumns / kChunk;
constexpr int kStageRowBytes = 16 * kStageVectors;
constexpr int kTileThreads = 256;
constexpr int kStageParts = kStageColumns / 16;  // One instruction takes the columns of a part.
// Where a format scales sums, each run of this many columns has a factor.
constexpr int kScaledColumns = 32;

// Each line has its vectors in another order, so that eight lines of one vector use all banks.
NORMKERN_DEVICE unsigned staged_at(unsigned line, unsigned vector,
                                   unsigned line_bytes = kStageRowBytes) {
  return line * line_bytes + (vector ^ line % 8) * 16;
}

// From a lane's place in the first part of some lines, that in another part of later lines.
NORMKERN_DEVICE unsigned moved(unsigned place, int lines, int part) {
  return (place ^ 32 * part) + lines * kStageRowBytes;
}

// Starts the copy of 16 bytes, or of zeros.
NORMKERN_DEVICE void start_copy(char* to, const char* from, bool exists) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Unlike at `__syncthreads`, the warps may arrive from different places in the code.
NORMKERN_DEVICE void meet_with_copies_done() {
  asm volatile("cp.async.wait_all; barrier.sync 0;" ::: "memory");
}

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

// Copies `kCount` dense rows of 16-bit values.
template <int kCount>
struct RowCopier {
  static constexpr int kRowsAtOnce = kTileThreads / kStageVectors;
  const char* rows[kCount / kRowsAtOnce];

  template <class AddressOf>
  NORMKERN_DEVICE explicit RowCopier(AddressOf address_of) {
#pragma unroll
    for (int i = 0; i < kCount / kRowsAtOnce; ++i) rows[i] = address_of(line(i));
  }

  static NORMKERN_DEVICE int line(int i) { return i * kRowsAtOnce + threadIdx.x / kStageVectors; }

  // Rows from `count` on become zeros.
  NORMKERN_DEVICE void start(char* stage, int first_column, int width, int count = kCount) const {
    const int vector = threadIdx.x % kStageVectors, column = first_column + vector * kChunk;
    const bool exists = column < width;
#pragma unroll
    for (int i = 0; i < kCount / kRowsAtOnce; ++i) {
      start_copy(stage + moved(staged_at(line(0), vector), i * kRowsAtOnce, 0),
                 rows[i] + (exists ? 2 * column : 0), exists && line(i) < count);
    }
  }
};

// A source of weights has `start(stage, column)` and `finish(stage, column)`, which together fill
// the stages in turn. `load` gives a warp's 16 rows from `row` on, as two tiles of 8.
template <int kRowCount>
struct StagedInRows {
  static constexpr int kRows = kRowCount;
  static constexpr int kStageBytes = kRows * kStageRowBytes;
  static constexpr bool kScalesSums = false;
  static constexpr float kUnit = 1.0f;

  static NORMKERN_DEVICE unsigned place_of(unsigned lane, unsigned first_row) {
    return staged_at(first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }

  static NORMKERN_DEVICE uint4 load(const char* stage, unsigned place, int row, int part) {
    return load_matrices(stage + moved(place, row, part));
  }

  NORMKERN_DEVICE void start(char*, int) const {}
  NORMKERN_DEVICE void finish(char*, int) const {}
};

// fp16 lacks the range of MX scales, so they are applied to the sums.
template <class Codes>
struct MxOnSums : Mx<Codes> {
  static constexpr bool kScalesSums = true;

  static NORMKERN_DEVICE Pair scaled(Pair pair, uint32_t, int) { return restored<Codes>(pair); }
  static NORMKERN_DEVICE float factor_of_sums(uint32_t scale) { return first_of(e8m0_pair(scale)); }
};

// A thread holds its pieces of the next stage in registers, so their loads have a stage's time.
// Scaling sums takes a second set of them, which leaves room for half as many rows.
template <class Format, class T>
struct Decoded : StagedInRows<Format::kScalesSums ? 128 : 256> {
  using Base = StagedInRows<Format::kScalesSums ? 128 : 256>;
  static constexpr int kRows = Base::kRows;
  static constexpr bool kScalesSums = Format::kScalesSums;
  static constexpr int kFactors = kScalesSums ? kRows * kStageColumns / kScaledColumns : 0;
  static constexpr int kStageBytes = Base::kStageBytes + kFactors * sizeof(float);
  static constexpr float kUnit = std::is_same_v<T, BFloat> ? Format::kUnit : 1.0f;
  static constexpr int kInRow = kStageColumns / Format::kColumns;
  static constexpr int kLinesAtOnce = kTileThreads / kInRow, kPieces = kRows / kLinesAtOnce;

  const Weight& layout;  // Its scales lie as those of `weight` do.
  const int end;
  const char *codes[kPieces], *scales[kPieces];
  Coded<Format> pieces[kPieces];

  // For the columns from `begin` to `end`. `row_of` gives the weight's row for one of the block's.
  template <class RowOf>
  NORMKERN_DEVICE Decoded(const Weight& weight, const Weight& layout, RowOf row_of, int begin,
                          int end)
      : layout(layout), end(end) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int64_t row = row_of(line(i));
      codes[i] = kept(weight.data + row * weight.stride);
      scales[i] = Format::kHasScales ? kept(Format::scales_of(weight, row)) : nullptr;
      fetch(i, begin);
    }
  }

  NORMKERN_DEVICE void finish(char* stage, int first_column) {
    const unsigned place = staged_at(line(0), own_column() / kChunk);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (int vector = 0; vector < Format::kColumns / kChunk; ++vector) {
        const auto pair = [&](int word) {
          return neighbours(pieces[i], vector * kChunk + 2 * word);
        };
        char* const to = stage + (place ^ 16 * vector) + i * kLinesAtOnce * kStageRowBytes;
        *reinterpret_cast<uint4*>(to) = {pair(0), pair(1), pair(2), pair(3)};
      }
      if (kScalesSums && own_column() % kScaledColumns == 0) {
        factors(stage, own_column())[line(i)] = Format::factor_of_sums(pieces[i].scales);
      }
      fetch(i, first_column + kStageColumns);
    }
  }

  // Those of all rows, for that column of the stage.
  static NORMKERN_DEVICE float* factors(char* stage, int column) {
    return reinterpret_cast<float*>(stage + Base::kStageBytes) + column / kScaledColumns * kRows;
  }

 private:
  static NORMKERN_DEVICE int line(int i) { return i * kLinesAtOnce + threadIdx.x / kInRow; }
  static NORMKERN_DEVICE int own_column() { return threadIdx.x % kInRow * Format::kColumns; }

  NORMKERN_DEVICE void fetch(int i, int first_column) {
    const int column = first_column + own_column(), columns = end - column;
    pieces[i] = {};
    if (columns <= 0) return;
    // A stage takes a part of each line, so without this some would wait for DRAM in every row.
    const unsigned byte = Format::bytes_of(column);
    if (byte % kLineBytes == 0 && Format::bytes_of(columns) > kLineBytes)
      prefetch_to_l2(codes[i] + byte + kLineBytes);
    pieces[i].template load<true>(codes[i] + byte, scales[i] + Format::scale_offset(layout, column),
                                  columns);
  }

  // The values of an even column and the next, which are exact in `T`.
  static NORMKERN_DEVICE Pair neighbours(const Coded<Format>& piece, int column) {
    constexpr int kPairs = Coded<Format>::kPairs;
    const int index = column / (2 * kPairs) * kPairs + column % kPairs;
    const Pair even = piece.pair(index), odd = piece.pair(index + 1);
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
};

template <class Format, class T>
struct SourceOf {
  using Type = Decoded<Format, T>;
};

template <class Codes>
struct SourceOf<Mx<Codes>, Half> {
  using Type = Decoded<MxOnSums<Codes>, Half>;
};

}  // namespace normkern
