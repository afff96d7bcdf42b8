// Refuses writes whose result would depend on the order in which rows are processed.
// normkern/_dispatch/overlap.py has the same rules for tensors that are not on a GPU.
#include <algorithm>
#include <utility>
#include <vector>

#include "torch-ext/binding/checks.h"

namespace normkern {
namespace {

// Stride in bytes and size of each dimension that has more than one element.
std::vector<std::pair<int64_t, int64_t>> steps_of(const View& view) {
  std::vector<std::pair<int64_t, int64_t>> steps;
  steps.reserve(view.rank);
  for (int64_t dim = 0; dim < view.rank; ++dim) {
    if (view.size(dim) > 1) steps.emplace_back(view.stride_bytes(dim), view.size(dim));
  }
  return steps;
}

bool has_elements(const View& view) { return view && view.width > 0 && view.rows() > 0; }

bool same(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && steps_of(a) == steps_of(b);
}

bool overlaps_itself(const View& view) {
  if (view.tensor->is_contiguous()) return false;
  auto steps = steps_of(view);
  std::sort(steps.begin(), steps.end());
  int64_t extent = view.element_bytes;
  for (const auto& [stride, size] : steps) {
    if (stride < extent) return true;
    extent += stride * (size - 1);
  }
  return false;
}

// The bytes that a tensor spans, once whole multiples of `period`, if not 0, are taken out.
int64_t extent_of(const View& view, int64_t period = 0) {
  int64_t extent = view.element_bytes;
  for (int64_t dim = 0; dim < view.rank; ++dim) {
    const int64_t stride = view.stride_bytes(dim);
    extent += (period == 0 ? stride : stride % period) * (view.size(dim) - 1);
  }
  return extent;
}

bool disjoint(const View& a, const View& b) {
  const int64_t distance = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (distance < 0) return disjoint(b, a);
  if (extent_of(a) <= distance) return true;
  // Slices of one buffer, such as Q and K, interleave: they are apart within each period of a
  // stride.
  for (const View* view : {&a, &b}) {
    for (const auto& [period, size] : steps_of(*view)) {
      if (period > 0 && extent_of(a, period) <= distance % period &&
          distance % period <= period - extent_of(b, period)) {
        return true;
      }
    }
  }
  return false;
}

void check_apart(const View& output, const View& rival) {
  if (has_elements(rival) && !disjoint(output, rival)) {
    refuse(output.name, std::string("overlaps ") + rival.name);
  }
}

}  // namespace

void check_writes(Views outputs, Views replaceable, Views others) {
  for (auto current = outputs.begin(); current != outputs.end(); ++current) {
    const View& output = *current;
    if (!has_elements(output)) continue;
    if (overlaps_itself(output)) refuse(output.name, "overlaps itself");
    for (auto earlier = outputs.begin(); earlier != current; ++earlier)
      check_apart(output, *earlier);
    for (const View& rival : others) check_apart(output, rival);
    for (const View& rival : replaceable) {
      if (!same(output, rival)) check_apart(output, rival);
    }
  }
}

}  // namespace normkern
