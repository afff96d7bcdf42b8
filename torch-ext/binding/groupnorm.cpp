// The schemas are in normkern/ops/groupnorm/.
#include "groupnorm/groupnorm.h"

#include <torch/csrc/stable/ops.h>

#include <utility>

#include "common/engine/plan.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/norm.h"
#include "torch-ext/binding/planes.h"

namespace normkern {
namespace {

// The bits of `flags`, as in normkern/ops/groupnorm/options.py.
enum Flag : int64_t { kStepwise = 1, kSilu = 2, kClamps = 4, kRoundsStatistics = 8 };

// A tensor that the kernels can address: the given one, or a dense copy of it.
class Addressable {
 public:
  explicit Addressable(const View& view) : view(view), given_(view) {}
  Addressable(const Addressable&) = delete;

  // With the strides of a contiguous tensor, or of a channels-last one.
  void make_dense(bool channels_last, bool is_read) {
    if (!view) return;
    Sizes strides(view.rank, 1);
    int64_t size = channels_last ? view.sizes[1] : 1;
    bool is_dense = !channels_last || view.strides[1] == 1;
    for (int64_t dim = view.rank - 1; dim >= 0; --dim) {
      if (channels_last && dim == 1) continue;
      is_dense &= view.sizes[dim] == 1 || view.strides[dim] == size;
      strides[dim] = std::exchange(size, size * view.sizes[dim]);
    }
    if (is_dense) return;
    copy_ = view.new_tensor(view.shape_with(view.width), view.dtype, strides.data());
    if (is_read) torch::stable::copy_(*copy_, *given_.tensor);
    view = View(view.name, copy_);
  }

  void copy_back() const {
    if (!copy_) return;
    Tensor given = *given_.tensor;
    torch::stable::copy_(given, *copy_);
  }

  View view;

 private:
  View given_;
  OptionalTensor copy_;
};

void check_per_channel(const View& view, const View& input, int64_t channels) {
  if (!view) return;
  check_device(view, input);
  check_dtype(view, input, Dtypes::kParameter);
  if (view.rank != 1 || view.width != channels) {
    refuse(view.name, "must have shape [" + std::to_string(channels) + "], not " + shape_of(view));
  }
}

// What is added to each channel of the input: one row for all samples, or a row for each.
Operand addend(const View& view, const View& input, bool by_sample) {
  if (!view) return {};
  check_device(view, input);
  check_dtype(view, input, Dtypes::kSame);
  const int64_t rows = view.rows();
  const bool fits = view.rank == 1 + by_sample && view.width == input.sizes[1] &&
                    (rows == 1 || rows == input.sizes[0]);
  if (!fits) refuse(view.name, "must have an element for each channel, not " + shape_of(view));
  if (view.width > 1 && view.strides[view.rank - 1] != 1) refuse(view.name, "must have dense rows");
  Operand operand = view.shared_row();
  operand.stride = rows > 1 ? view.stride_bytes(0) : 0;
  return operand;
}

#define NORMKERN_GROUP_INPUTS NORMKERN_NORM_INPUTS, int64_t num_groups, double eps, int64_t flags

class GroupInputs {
 public:
  GroupInputs(const Tensor& input_tensor, const OptionalTensor& weight_tensor,
              const OptionalTensor& bias_tensor, int64_t groups, double eps, int64_t flags)
      : input("input", input_tensor),
        weight("weight", weight_tensor),
        bias("bias", bias_tensor),
        groups_(groups),
        eps_(eps),
        flags_(flags) {
    check_dtype(input, input, Dtypes::kAnyFloat);
    if (input.rank < 2 || input.sizes[1] < 1 || input.sizes[1] > kMaxWidth) {
      refuse(input.name, "must be [N, C, *] with 1 to " + std::to_string(kMaxWidth) +
                             " channels, not " + shape_of(input));
    }
    if (groups < 1 || input.sizes[1] % groups) refuse("num_groups", "must divide the channels");
    check_per_channel(weight, input, input.sizes[1]);
    check_per_channel(bias, input, input.sizes[1]);
    if (!(eps >= 0)) refuse("eps", "must not be negative");
  }

  // Returns the moments.
  Tensor normalize(const View& out, const Operand& input_bias = {},
                   const Operand& shift = {}) const {
    Tensor moments = input.new_tensor({input.sizes[0], groups_, 2}, aoti_torch_dtype_float32());
    if (input.tensor->numel() == 0) torch::stable::zero_(moments);
    run(View("other"), out, [&](GroupNormArgs& args, auto&, auto& to, Stream stream) {
      args.moments = static_cast<Moments*>(moments.data_ptr());
      args.input_bias = input_bias;
      args.shift = shift;
      groupnorm(args, eps_, to, stream);
    });
    return moments;
  }

  // Calls `launch(args, other, out, stream)`, unless the input is empty. `other` is a second tensor
  // to read, such as a gradient, or is absent.
  template <class Launch>
  void run(const View& other_view, const View& out_view, Launch launch) const {
    if (input.tensor->numel() == 0) return;
    Layout(input).on_device([&](Stream stream) {
      Addressable x(input), other(other_view), out(out_view), w(weight), b(bias);
      GroupNormArgs args{};
      Planes of_other, of_out;
      const auto arrange = [&] {
        const auto shape =
            find_planes({{x.view, args.input}, {other.view, of_other}, {out.view, of_out}},
                        /*channel_dim=*/1, /*keeps_samples=*/true);
        if (!shape) return false;
        args.shape = *shape;
        args.channels_last = shape->pixels == 1 || !args.input.has_dense_pixels();
        const auto fits = [&](const Planes& planes) {
          const int64_t stride = args.channels_last ? planes.channel_stride : planes.pixel_stride;
          return !planes.data || stride == 1 || (args.channels_last && shape->channels == 1);
        };
        return fits(args.input) && fits(of_other) && fits(of_out);
      };
      if (!arrange()) {
        const bool channels_last = input.strides[1] == 1 && input.sizes[1] > 1;
        x.make_dense(channels_last, /*is_read=*/true);
        other.make_dense(channels_last, /*is_read=*/true);
        out.make_dense(channels_last, /*is_read=*/false);
        arrange();
      }
      w.make_dense(/*channels_last=*/false, /*is_read=*/true);
      b.make_dense(/*channels_last=*/false, /*is_read=*/true);
      args.groups = groups_;
      args.silu = flags_ & kSilu;
      args.rounds_moments = flags_ & kRoundsStatistics;
      args.weight = w.view.shared_row();
      args.bias = b.view.shared_row();
      launch(args, of_other, of_out, stream);
      out.copy_back();
    });
  }

  const View input, weight, bias;

 private:
  int64_t groups_;
  double eps_;
  int64_t flags_;
};

std::tuple<Tensor, Tensor> groupnorm_new(NORMKERN_GROUP_INPUTS) {
  const GroupInputs in(input, weight, bias, num_groups, eps, flags);
  const Tensor out = in.input.new_like(in.input.dtype, /*keeps_layout=*/true);
  return {out, in.normalize({"out", out})};
}

void groupnorm_out(Tensor out_tensor, NORMKERN_GROUP_INPUTS) {
  const GroupInputs in(input, weight, bias, num_groups, eps, flags);
  const View out("out", out_tensor);
  check_like(out, in.input, Dtypes::kSame);
  check_writes({out}, {in.input}, {in.weight, in.bias});
  in.normalize(out);
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> groupnorm_gradients(
    Tensor grad_tensor, Tensor moments, NORMKERN_GROUP_INPUTS, bool for_input, bool for_weight,
    bool for_bias) {
  // A gradient is rounded once, however the forward pass rounds.
  const GroupInputs in(input, weight, bias, num_groups, eps, flags & kSilu);
  const View grad("grad", grad_tensor);
  check_like(grad, in.input, Dtypes::kSame);
  check_floats({"moments", moments}, in.input, in.input.sizes[0] * num_groups * 2);
  OptionalTensor of_input, of_weight = in.weight.new_like_if(for_weight);
  OptionalTensor of_bias = in.bias.new_like_if(for_bias);
  if (for_input) of_input = in.input.new_like(in.input.dtype, /*keeps_layout=*/true);
  for (OptionalTensor* sums : {&of_weight, &of_bias}) {
    if (*sums && input.numel() == 0) torch::stable::zero_(**sums);
  }
  const Operand weights = View("grad_weight", of_weight).shared_row();
  const Operand biases = View("grad_bias", of_bias).shared_row();
  in.run(grad, {"grad_input", of_input},
         [&](GroupNormArgs& args, auto& incoming, auto& out, Stream stream) {
           args.moments = static_cast<Moments*>(moments.data_ptr());
           groupnorm_backward(args, incoming, {out, weights, biases}, stream);
         });
  return {of_input, of_weight, of_bias};
}

void biased_groupnorm(NORMKERN_GROUP_INPUTS, Tensor input_bias_tensor,
                      OptionalTensor shift_tensor) {
  const GroupInputs in(input, weight, bias, num_groups, eps, flags);
  const View input_bias("input_bias", input_bias_tensor), shift("shift", shift_tensor);
  const Operand first = addend(input_bias, in.input, /*by_sample=*/false);
  const Operand second = addend(shift, in.input, /*by_sample=*/true);
  check_writes({in.input}, {}, {in.weight, in.bias, input_bias, shift});
  in.normalize(in.input, first, second);
}

void biased_add(Tensor input, Tensor input_bias_tensor, Tensor other_tensor,
                OptionalTensor other_bias_tensor) {
  const GroupInputs in(input, {}, {}, /*groups=*/1, /*eps=*/0.0, /*flags=*/0);
  const View input_bias("input_bias", input_bias_tensor), other("other", other_tensor);
  const View other_bias("other_bias", other_bias_tensor);
  check_like(other, in.input, Dtypes::kSame);
  const Operand first = addend(input_bias, in.input, /*by_sample=*/false);
  const Operand second = addend(other_bias, in.input, /*by_sample=*/false);
  check_writes({in.input}, {}, {input_bias, other, other_bias});
  in.run(other, in.input, [&](GroupNormArgs& args, auto& of_other, auto& out, Stream stream) {
    args.groups = args.shape.channels;  // That gives the smallest tiles.
    args.input_bias = first;
    add_with_biases(args, of_other, second, out, stream);
  });
}

// These operators take the channels as the input's last dimension.
#define NORMKERN_CHANNEL_INPUTS NORMKERN_NORM_INPUTS, double eps, int64_t flags

struct ChannelInputs {
  NormInputs norm;
  ChannelOptions options;

  ChannelInputs(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                double eps, int64_t flags)
      : norm(input, weight, bias, {}, {}, {}, eps, 0.0, flags & kStepwise),
        options{(flags & kSilu) != 0, (flags & kClamps) != 0, (flags & kRoundsStatistics) != 0} {
    check_per_channel(norm.weight, norm.input, norm.input.width);
    check_per_channel(norm.bias, norm.input, norm.input.width);
  }

  void run(const View& out) const {
    const auto on_columns = [&](const NormArgs& args, const Columns& columns, Stream stream) {
      channel_rmsnorm_columns(args, options, columns, stream);
    };
    const bool transposes = out.strides[out.rank - 1] == 1;
    if (!transposes && norm.run_on_columns(on_columns, out)) return;
    NormArgs args;
    Operand to;
    Layout layout(norm.input, RowOrder::kMemory);
    norm.bind(layout, args);
    layout.write(out, to);
    layout.run([&](const Shape& shape, Stream stream) {
      channel_rmsnorm(args, options, to, shape, stream);
    });
  }
};

Tensor channel_rmsnorm_new(NORMKERN_CHANNEL_INPUTS) {
  const ChannelInputs in(input, weight, bias, eps, flags);
  const Tensor out = in.norm.input.new_like(in.norm.input.dtype, /*keeps_layout=*/true);
  in.run({"out", out});
  return out;
}

void channel_rmsnorm_out(Tensor out_tensor, NORMKERN_CHANNEL_INPUTS) {
  const ChannelInputs in(input, weight, bias, eps, flags);
  const View out("out", out_tensor);
  check_like(out, in.norm.input, Dtypes::kSame);
  check_writes({out}, {in.norm.input}, {in.norm.weight, in.norm.bias});
  in.run(out);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&groupnorm_new>(library, "groupnorm");
  implement<&groupnorm_out>(library, "groupnorm_out");
  implement<&groupnorm_gradients>(library, "groupnorm_backward");
  implement<&biased_groupnorm>(library, "biased_groupnorm");
  implement<&biased_add>(library, "biased_add");
  implement<&channel_rmsnorm_new>(library, "channel_rmsnorm");
  implement<&channel_rmsnorm_out>(library, "channel_rmsnorm_out");
}

}  // namespace normkern
