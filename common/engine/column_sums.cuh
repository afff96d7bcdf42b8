// Sums down the columns, for the gradients of weights and biases.
//
// Each block of a persistent launch adds up its own rows and writes one row of partial sums. A
// second kernel adds those. The order is fixed, so the results repeat bit for bit.
#pragma once

#include "common/engine/launch.cuh"

namespace normkern {

// Rows of fp32, each padded to whole chunks. Null if nobody wants the sums.
struct PartialSums {
  float* data = nullptr;

  // Streamed teams add straight to memory, so each has a row. Others share their block's.
  static int rows(const Plan& plan) {
    return plan.row_groups * (plan.streamed ? plan.rows_per_block : 1);
  }

  static NORMKERN_ANYWHERE int64_t floats(int64_t rows, int width) {
    return rows * round_up(width, kChunk);
  }
};

template <class RowType, int kThreads>
class ColumnSums {
 public:
  NORMKERN_DEVICE ColumnSums(RowType& row, PartialSums partial) : row_(row) {
    const int64_t own = RowType::kStreamed ? row.index() : row.group();
    span_ = {reinterpret_cast<char*>(partial.data + PartialSums::floats(own, row.width())),
             partial.data ? row.width() : 0};
    if (RowType::kStreamed && wanted()) {
      row.sweep([&] { row.each([&](Slot slot) { save(slot, Values{}); }); });
    }
  }

  // `step` takes a slot of the current tile and its sums so far, and returns the new ones.
  template <class Step>
  NORMKERN_DEVICE void add(Step step) {
    if (!wanted() || !row_.exists()) return;
    row_.each([&](Slot slot) {
      if constexpr (RowType::kStreamed) {
        save(slot, step(slot, unpack(Aligned::load<float>(span_, slot))));
      } else {
        sums_[slot.index] = step(slot, sums_[slot.index]);
      }
    });
  }

  // Every thread of the block must call this.
  NORMKERN_DEVICE void finish() {
    if (RowType::kStreamed || !wanted()) return;
    row_.each([&](Slot slot) {
      const Values total = over_block_rows(sums_[slot.index]);
      if (threadIdx.y == 0) save(slot, total);
    });
  }

 private:
  NORMKERN_DEVICE bool wanted() const { return span_.width > 0; }

  NORMKERN_DEVICE void save(Slot slot, const Values& values) const {
    if (slot.column < span_.width) {
      store_whole(address_of<float>(span_, slot), pack<float>(values));
    }
  }

  // The result is in the threads of the block's first row.
  static NORMKERN_DEVICE Values over_block_rows(Values values) {
    __shared__ Vectors<float> passed[kThreads / 2];
    const int row = threadIdx.y;
    for (int rows = blockDim.y; rows > 1; rows = ceil_div(rows, 2)) {
      const int kept = ceil_div(rows, 2);
      if (kept <= row && row < rows) {
        passed[(row - kept) * blockDim.x + threadIdx.x] = bit_cast<Vectors<float>>(values);
      }
      __syncthreads();
      if (row + kept < rows)
        values = values + bit_cast<Values>(passed[row * blockDim.x + threadIdx.x]);
      __syncthreads();
    }
    return values;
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
