#include "torch-ext/binding/planes.h"

#include <algorithm>

namespace normkern {

std::optional<PlaneShape> find_planes(std::initializer_list<BoundPlanes> tensors,
                                      int64_t channel_dim, bool keeps_samples) {
  const View& first = tensors.begin()->view;
  Sizes dims;
  for (int64_t dim = keeps_samples; dim < first.rank; ++dim) {
    if (dim != channel_dim && first.sizes[dim] > 1) dims.push_back(dim);
  }
  std::stable_sort(dims.begin(), dims.end(),
                   [&](int64_t a, int64_t b) { return first.strides[a] < first.strides[b]; });

  struct Run {
    int64_t innermost, size;
  };
  std::vector<Run> runs;
  for (const int64_t dim : dims) {
    const auto continues_run = [&](const BoundPlanes& tensor) {
      const int64_t* const strides = tensor.view.strides;
      return !tensor.view || strides[dim] == strides[runs.back().innermost] * runs.back().size;
    };
    if (runs.empty() || !std::all_of(tensors.begin(), tensors.end(), continues_run)) {
      runs.push_back({dim, 1});
    }
    runs.back().size *= first.sizes[dim];
  }
  if (runs.size() > (keeps_samples ? 1 : 3)) return std::nullopt;
  runs.resize(3, {0, 1});
  if (keeps_samples) runs[1].size = first.sizes[0];

  const Run channels{channel_dim, first.sizes[channel_dim]};
  for (const BoundPlanes& tensor : tensors) {
    const View& view = tensor.view;
    if (!view) continue;
    const auto step = [&](const Run& run) {
      return run.size > 1 ? view.strides[run.innermost] : 0;
    };
    tensor.planes = {view.data,
                     view.kernel_dtype(),
                     step(channels),
                     step(runs[0]),
                     {step(runs[1]), step(runs[2])}};
  }
  return PlaneShape{static_cast<int>(channels.size), runs[0].size, {runs[1].size, runs[2].size}};
}

}  // namespace normkern
