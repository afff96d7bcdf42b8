// Turns checked tensors into operands over one set of rows, and runs a launcher on them.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <list>
#include <vector>

#include "common/operand.h"
#include "torch-ext/binding/view.h"

namespace normkern {

// The order in which rows are numbered.
enum class RowOrder {
  kLogical,  // Buffers that a kernel indexes by row need this one.
  kMemory,
  kForTables,  // As in memory, except that long samples which share their tables take turns.
};

class Layout {
 public:
  // `input` has the shape that all tensors broadcast to.
  explicit Layout(const View& input, RowOrder order = RowOrder::kLogical)
      : input_(input), order_(order) {
    entries_.reserve(kUsualEntries);
  }

  // `operand` is filled in before the launch.
  void read(const View& view, Operand& operand) { add({view, &operand}); }
  void write(const View& view, Operand& operand) { add({view, &operand, /*written=*/true}); }

  // The last `row_rank` dimensions of `view`, one or two, belong to each row.
  void read(const View& view, Table& table, int row_rank) {
    add({view, &table.rows, /*written=*/false, &table, row_rank});
  }

  // Calls `launch(shape, stream)` on the input's device, unless there are no rows.
  template <class Launch>
  void run(Launch launch) {
    if (input_.rows() == 0) return;
    on_device([&](Stream stream) {
      launch(arrange(), stream);
      copy_back();
    });
  }

  // Calls `launch(stream)` on the input's device, for tensors that are not rows.
  template <class Launch>
  void on_device(Launch launch) {
    const int device = input_.tensor->get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(device);
    launch(current_stream(device));
  }

 private:
  static constexpr int kUsualEntries = 8;

  struct Entry {
    View view;
    Operand* operand;
    bool written = false;
    Table* table = nullptr;
    int row_rank = 1;

    int64_t leading_rank() const { return view.rank - row_rank; }
  };

  // A contiguous tensor that takes the place of one whose layout the kernels cannot address.
  struct DenseCopy {
    Tensor original, dense;
    bool written;
  };

  Stream current_stream(int device);

  void add(const Entry& entry) {
    if (entry.view) entries_.push_back(entry);
  }

  Shape arrange();
  Sizes ordered_dimensions(RowOrder order) const;
  std::optional<Shape> merge_dimensions(RowOrder order);
  int64_t stride_along(const Entry& entry, int64_t dim) const;
  void replace(Entry& entry, const Sizes& shape);
  void copy_back();

  const View input_;
  const RowOrder order_;
  std::vector<Entry> entries_;
  std::list<DenseCopy> copies_;  // A list, because views point into it.
  std::vector<Tensor> borrowed_;
};

}  // namespace normkern
