// Turns checked tensors into operands over one set of rows, and runs a launcher on them.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <list>
#include <vector>

#include "common/operand.h"
#include "torch-ext/binding/view.h"

namespace normkern {

class Layout {
 public:
  // `input` has the shape that all tensors broadcast to.
  explicit Layout(const View& input) : input_(input) { entries_.reserve(kUsualEntries); }

  // `operand` is filled in before the launch.
  void read(const View& view, Operand& operand) { add(view, operand, false); }
  void write(const View& view, Operand& operand) { add(view, operand, true); }

  // Calls `launch(shape, stream)` on the input's device, unless there are no rows.
  template <class Launch>
  void run(Launch launch) {
    if (input_.rows() == 0) return;
    const int device = input_.tensor->get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(device);
    launch(arrange(), current_stream(device));
    copy_back();
  }

 private:
  static constexpr int kUsualEntries = 8;

  struct Entry {
    View view;
    Operand* operand;
    bool written;
  };

  // A contiguous tensor that takes the place of one whose layout the kernels cannot address.
  struct StandIn {
    Tensor original, dense;
    bool written;
  };

  static Stream current_stream(int device);

  void add(const View& view, Operand& operand, bool written) {
    if (view) entries_.push_back({view, &operand, written});
  }

  Shape arrange();
  std::optional<Shape> merge_dimensions();
  int64_t stride_along(const View& view, int64_t dim) const;
  void replace(Entry& entry, const View& shape);
  void copy_back();

  const View input_;
  std::vector<Entry> entries_;
  std::list<StandIn> stand_ins_;  // A list, because views point into it.
};

}  // namespace normkern
