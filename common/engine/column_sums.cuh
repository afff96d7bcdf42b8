// Sums down the columns, for the gradients of weights and biases.
//
// Each block of a persistent launch adds up its own rows, and writes its columns of one row of
// partial sums. A second kernel adds those. The order is fixed, so the results repeat bit for bit.
#pragma once

#include "common/engine/launch.cuh"

namespace normkern {

// Rows of fp32, each padded to whole chunks. Null if nobody wants the sums.
struct PartialSums {
  float* data = nullptr;

  static NORMKERN_ANYWHERE int64_t floats(int64_t rows, int width) {
    return rows * round_up(width, kChunk);
  }
};

// The sum of `count` floats, each `stride` after the last.
NORMKERN_DEVICE float down_column(const float* first, int stride, int count) {
  float sum = 0.0f;
#pragma unroll 4
  for (int i = 0; i < count; ++i) sum += first[i * stride];
  return sum;
}

template <class RowType>
class ColumnSums {
 public:
  // Of shared memory, for each thread.
  static constexpr int kStagingBytes = RowType::kSlots * sizeof(Values);

  NORMKERN_DEVICE ColumnSums(RowType& row, PartialSums partial) : row_(row) {
    static_assert(!RowType::kStreamed, "the sums stay in registers");
    span_ = {reinterpret_cast<char*>(partial.data + PartialSums::floats(row.group(), row.width())),
             partial.data ? round_up(row.width(), kChunk) : 0};
  }

  // `step` takes a slot and its sums so far, and returns the new ones.
  template <class Step>
  NORMKERN_DEVICE void add(Step step) {
    if (!wanted() || !row_.exists()) return;
    row_.each([&](Slot slot) { sums_[slot.index] = step(slot, sums_[slot.index]); });
  }

  // Every thread of the block must call this.
  NORMKERN_DEVICE void finish() {
    if (!wanted()) return;
    if (blockDim.y > 1) return save_over_teams();
    row_.each([&](Slot slot) { save(slot, sums_[slot.index]); });
  }

 private:
  NORMKERN_DEVICE bool wanted() const { return span_.width > 0; }

  NORMKERN_DEVICE void save(Slot slot, const Values& values) const {
    if (slot.column < span_.width) {
      store_whole(address_of<float>(span_, slot), pack<float>(values));
    }
  }

  NORMKERN_DEVICE void save_over_teams() const {
    auto* const chunks = reinterpret_cast<Vectors<float>*>(dynamic_shared_memory());
    const int team_chunks = blockDim.x * RowType::kSlots;
    __syncthreads();  // Ragged stores and other sums pass through the same memory.
    row_.each([&](Slot slot) {
      chunks[threadIdx.y * team_chunks + slot.column / kChunk] =
          bit_cast<Vectors<float>>(sums_[slot.index]);
    });
    __syncthreads();
    const float* const first_team = reinterpret_cast<const float*>(chunks);
#pragma unroll 1
    for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < span_.width;
         column += blockDim.x * blockDim.y) {
      reinterpret_cast<float*>(span_.data)[column] =
          down_column(first_team + column, team_chunks * kChunk, blockDim.y);
    }
  }

  const RowType& row_;
  Span span_;
  Values sums_[RowType::kSlots] = {};
};

struct ColumnTotal {
  PartialSums partial;
  Operand result;  // One dense row.
};

// Adds up to two sets of partial sums, each of `rows` rows.
void finish_column_sums(const ColumnTotal& first, const ColumnTotal& second, int rows,
                        const Launcher& launch);

}  // namespace normkern
