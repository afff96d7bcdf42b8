// The operators that RMSNorm and LayerNorm each have. Their schemas are in normkern/ops/norm/.
#pragma once

#include <tuple>

#include "common/norm/args.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/quantized.h"

namespace normkern {

using NormLauncher = void (*)(const NormArgs&, const Destination&, const Shape&, Stream);
using ColumnLauncher = void (*)(const NormArgs&, const Columns&, Stream);
using NormBackwardLauncher = void (*)(const NormBackwardArgs&, const Shape&, Stream);

// A norm's kernels. Those for a gate may be absent.
struct NormLaunchers {
  NormLauncher forward;
  ColumnLauncher columns;
  NormBackwardLauncher backward;
  NormLauncher gated = nullptr;
  NormBackwardLauncher gated_backward = nullptr;
};

// The arguments that a norm's operators start with, and those that follow their other tensors.
#define NORMKERN_NORM_INPUTS Tensor input, OptionalTensor weight, OptionalTensor bias
#define NORMKERN_NORM_OPTIONS double eps, double weight_offset, int64_t flags

using NormGradients =
    std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;
using QuantizedNorm = std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                 OptionalTensor, OptionalTensor>;

// A norm's inputs, checked. It points into the tensors, which must outlive it.
struct NormInputs {
  View input, weight, bias, residual, input_scale, gate;
  NormOptions options;
  bool keeps_layout;
  int32_t out_dtype;

  NormInputs(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
             const OptionalTensor& residual, const OptionalTensor& input_scale,
             const OptionalTensor& gate, NORMKERN_NORM_OPTIONS);

  Tensor norm(const NormLaunchers&) const;
  std::tuple<Tensor, Tensor> add_norm(NormLauncher) const;
  void write(const NormLaunchers&, const View& out, const View& summed) const;
  NormGradients backward(const NormLaunchers&, const View& grad, const View& grad_summed,
                         int64_t wanted) const;

  QuantizedNorm quantize(NormLauncher, const Format&, bool has_rms, bool keep_normed) const;
  void write(NormLauncher, const Format&, const QuantizedBuffers& out, const View& rms,
             const View& summed, const View& normed) const;

  // A kernel that goes on after the norm rounds the norm's result to the input's dtype.
  void check_fused() const;

  // The kernel's arguments, which `layout` fills in.
  void bind(Layout& layout, NormArgs& args) const;

  // Returns false unless the rows lie across memory, and the column kernels take the call.
  template <class Launch>
  bool run_on_columns(Launch launch, const View& out) const {
    const std::optional<Columns> columns = as_columns(out);
    if (!columns) return false;
    const NormArgs args{options, input.shared_row(), weight.shared_row(), bias.shared_row()};
    Layout(input).on_device([&](Stream stream) { launch(args, *columns, stream); });
    return true;
  }

 private:
  std::optional<Columns> as_columns(const View& out) const;
  void check_sum(const View& summed) const;
  void run(NormLauncher, const View& out, const View& summed, Destination to = {},
           float* rms = nullptr) const;
};

template <const NormLaunchers& kLaunchers>
struct NormOperators {
  static void add_to(Library& library, const std::string& name) {
    implement<&norm>(library, name);
    implement<&add_norm>(library, "add_" + name);
    implement<&norm_out>(library, name + "_out");
    implement<&backward>(library, name + "_backward");
  }

  static Tensor norm(NORMKERN_NORM_INPUTS, OptionalTensor gate, NORMKERN_NORM_OPTIONS) {
    return NormInputs(input, weight, bias, {}, {}, gate, eps, weight_offset, flags)
        .norm(kLaunchers);
  }

  static std::tuple<Tensor, Tensor> add_norm(NORMKERN_NORM_INPUTS, Tensor residual,
                                             OptionalTensor scale, NORMKERN_NORM_OPTIONS) {
    return NormInputs(input, weight, bias, residual, scale, {}, eps, weight_offset, flags)
        .add_norm(kLaunchers.forward);
  }

  static void norm_out(Tensor out, OptionalTensor summed, NORMKERN_NORM_INPUTS,
                       OptionalTensor residual, OptionalTensor scale, NORMKERN_NORM_OPTIONS) {
    NormInputs(input, weight, bias, residual, scale, {}, eps, weight_offset, flags)
        .write(kLaunchers, {"out", out}, {"residual", summed});
  }

  static NormGradients backward(Tensor grad, OptionalTensor grad_summed, NORMKERN_NORM_INPUTS,
                                OptionalTensor gate, NORMKERN_NORM_OPTIONS, int64_t wanted) {
    return NormInputs(input, weight, bias, {}, {}, gate, eps, weight_offset, flags)
        .backward(kLaunchers, {"grad", grad}, {"grad_summed", grad_summed}, wanted);
  }
};

template <NormLauncher kLaunch, bool kHasRms>
struct QuantizingNormOperators {
  static void add_to(Library& library, const std::string& name) {
    implement<&quantize>(library, name);
    implement<&quantize_out>(library, name + "_out");
  }

  static QuantizedNorm quantize(NORMKERN_NORM_INPUTS, OptionalTensor residual,
                                NORMKERN_NORM_OPTIONS, bool keep_normed, NORMKERN_FORMAT) {
    return NormInputs(input, weight, bias, residual, {}, {}, eps, weight_offset, flags)
        .quantize(kLaunch, {given_scale, encoding, divisor}, kHasRms, keep_normed);
  }

  static void quantize_out(NORMKERN_BUFFERS, OptionalTensor rms, OptionalTensor summed,
                           OptionalTensor normed, NORMKERN_NORM_INPUTS, OptionalTensor residual,
                           NORMKERN_NORM_OPTIONS, bool, NORMKERN_FORMAT) {
    NormInputs(input, weight, bias, residual, {}, {}, eps, weight_offset, flags)
        .write(kLaunch, {given_scale, encoding, divisor}, {data, scale, block_scale},
               {"out.rms", rms}, {"out.residual", summed}, {"out.normed", normed});
  }
};

}  // namespace normkern
