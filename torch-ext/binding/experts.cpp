#include "experts/experts.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/gating.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/weight.h"

namespace normkern {
namespace {

constexpr int64_t kPlain = -1;  // As in normkern/ops/experts/stacks.py.
// The tokens are taken in as many passes as keep the scratch memory below this.
constexpr int64_t kScratchBytes = int64_t{1} << 30;

// Each group of `rows` times its matrix. Rows past the last end are neither read nor written.
Tensor grouped_mm(const Tensor& rows, const Tensor& stack, const Tensor& ends) {
  using torch::stable::detail::from;
  StableIValue arguments[] = {from(rows), from(torch::stable::transpose(stack, 1, 2)),
                              from(OptionalTensor(ends)), from(std::nullopt), from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::_grouped_mm", "", arguments, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(arguments[0]);
}

char* address_of(const Tensor& tensor) { return static_cast<char*>(tensor.data_ptr()); }

// One projection's arguments, checked.
struct StackInputs {
  const View data, scale, block_scale, bias;
  Stack stack;

  StackInputs(const View& data, const View& scale, const View& block_scale, int64_t encoding,
              const View& bias, const View& input)
      : data(data), scale(scale), block_scale(block_scale), bias(bias) {
    if (data.rank != 3 || data.rows() * data.width == 0) {
      refuse(data.name, "must be a stack of matrices, not have shape " + shape_of(data));
    }
    if (encoding == kPlain) {
      bind_plain(input);
    } else {
      codes_.emplace(data, scale, block_scale, encoding, input, 3);
      stack.first = codes_->weight;
      stack.expert_stride = codes_->matrix_stride;
      stack.scale_expert_stride = codes_->scale_matrix_stride;
    }
    if (!bias) return;
    check_device(bias, input);
    check_dtype(bias, input, Dtypes::kParameter);
    check_shape(bias, {data.sizes[0], data.sizes[1]});
    stack.bias = bias.data;
    stack.bias_dtype = bias.kernel_dtype();
    stack.bias_expert_stride = bias.strides[0];
    stack.bias_row_stride = bias.strides[1];
  }

  // In values, and not in bytes of codes.
  Sizes shape() const { return {data.sizes[0], stack.first.rows, stack.first.width}; }

 private:
  void bind_plain(const View& input) {
    check_device(data, input);
    check_dtype(data, input, Dtypes::kSame);
    check_given(scale, false);
    check_given(block_scale, false);
    if (data.width > kMaxWidth) refuse(data.name, "has rows that are too wide: " + shape_of(data));
    stack.is_plain = true;
    stack.first.rows = data.sizes[1];
    stack.first.width = data.width;
    stack.first.data = data.data;
    stack.first.stride = data.stride_bytes(1);
    stack.column_stride = data.stride_bytes(2);
    stack.expert_stride = data.stride_bytes(0);
  }

  std::optional<WeightInputs> codes_;
};

#define NORMKERN_STACK(name)                                                   \
  Tensor name, OptionalTensor name##_scale, OptionalTensor name##_block_scale, \
      int64_t name##_encoding, OptionalTensor name##_bias
#define NORMKERN_STACK_VIEWS(name)                                                           \
  {#name, name}, {#name "_scale", name##_scale}, {#name "_block_scale", name##_block_scale}, \
      name##_encoding, {                                                                     \
    #name "_bias", name##_bias                                                               \
  }
#define NORMKERN_EXPERTS                                                              \
  Tensor input_tensor, Tensor index, Tensor routing_weights, NORMKERN_STACK(gate_up), \
      NORMKERN_STACK(down), NORMKERN_GATING

class Mixture {
 public:
  Mixture(const View& input, const View& index, const View& weights, const StackInputs& gate_up,
          const StackInputs& down, const Gating& gating, GatePosition position)
      : input_(input),
        index_(index),
        weights_(weights),
        gate_up_(gate_up),
        down_(down),
        gating_(gating),
        position_(position) {
    check_routing();
    check_shapes();
  }

  void check_out(const View& out) const {
    check_like(out, input_, Dtypes::kSame);
    check_writes({out}, {},
                 {input_, index_, weights_, gate_up_.data, gate_up_.scale, gate_up_.block_scale,
                  gate_up_.bias, down_.data, down_.scale, down_.block_scale, down_.bias});
  }

  // `out` has dense rows.
  void run(const View& out) const {
    if (input_.rows() == 0) return;
    DenseCopies copies;
    const View input = copies.with_even_rows(input_), index = copies.with_even_rows(index_),
               weights = copies.with_even_rows(weights_);
    // A slot needs at most its input, its two products, its gate's result and its places.
    const int64_t slot_bytes =
        (input.width + 3 * down_.stack.first.width) * input.element_bytes + 16;
    const int64_t step =
        std::max<int64_t>(kScratchBytes / slot_bytes / std::max<int64_t>(index.width, 1), 1);
    Layout(input_).on_device([&](Stream stream) {
      for (int64_t first = 0; first < input.rows(); first += step) {
        const auto start = [&](const View& view) {
          return view.data + first * view.stride_bytes(0);
        };
        const auto stride = [](const View& view) { return *DenseCopies::row_stride(view); };
        const int tokens = std::min(step, input.rows() - first);
        const Routing routing{
            int(down_.data.sizes[0]), tokens,        int(index.width), start(index),
            int(index.element_bytes), stride(index), start(weights),   weights.kernel_dtype(),
            stride(weights)};
        const Tokens rows{static_cast<TokenType>(input.kernel_dtype()), tokens, int(input.width),
                          start(input), stride(input) * input.element_bytes};
        run_pass(routing, rows, start(out), stride(out), stream);
      }
    });
  }

 private:
  void check_routing() const {
    check_device(index_, input_);
    if (index_.dtype != aoti_torch_dtype_int64() && index_.dtype != aoti_torch_dtype_int32()) {
      refuse(index_.name, "must have dtype int64 or int32");
    }
    if (index_.rank != 2 || index_.rows() != input_.rows() || index_.width > kMaxWidth) {
      refuse(index_.name, "must have a row for each token, not shape " + shape_of(index_));
    }
    check_device(weights_, input_);
    check_dtype(weights_, input_, Dtypes::kParameter);
    check_shape(weights_, {index_.rows(), index_.width});
  }

  void check_shapes() const {
    if (gate_up_.stack.is_plain != down_.stack.is_plain) {
      refuse("down", "must be quantised if gate_up is, and only then");
    }
    const Sizes shape = gate_up_.shape();
    if (shape[2] != input_.width || shape[1] % 2 != 0) {
      refuse("gate_up", "must have an even number of rows of the input's width, " +
                            std::to_string(input_.width) + ", not " + std::to_string(shape[1]) +
                            " of " + std::to_string(shape[2]));
    }
    const Sizes wanted{shape[0], shape[2], shape[1] / 2};
    if (down_.shape() != wanted)
      refuse("down", "must have shape " + text_of(wanted) + ", not " + text_of(down_.shape()));
  }

  Tensor new_rows(const Routing& routing, int64_t width) const {
    return input_.new_tensor({routing.slots(), width}, input_.dtype);
  }

  void run_pass(const Routing& routing, const Tokens& rows, char* out, int64_t stride,
                Stream stream) const {
    const int inner = down_.stack.first.width;
    const Tensor gated = new_rows(routing, inner);
    const Projection gate_up{gate_up_.stack,
                             routing,
                             rows,
                             address_of(gated),
                             /*is_gated=*/true,
                             position_ == GatePosition::kSecond,
                             gating_};
    Projection down{
        down_.stack,
        routing,
        {rows.type, routing.slots(), inner, gate_up.output, inner * input_.element_bytes}};

    OptionalTensor buffer;
    std::optional<SortedSlots> sorted;
    if (suits_sorting(gate_up, stream) || suits_sorting(down, stream)) {
      buffer = input_.new_tensor({SortedSlots::integers_for(routing)}, aoti_torch_dtype_int32());
      sorted = sort_by_expert(routing, static_cast<int*>(buffer->data_ptr()), stream);
    }
    if (sorted && suits_grouped_mm(gate_up, stream) && suits_grouped_mm(down, stream)) {
      const Tensor ends = torch::stable::narrow(*buffer, 0, 0, routing.experts);
      gate_by_grouped_mm(gate_up, *sorted, ends, stream);
      const Tensor products = grouped_mm(gated, *down_.data.tensor, ends);
      down.output = address_of(products);
      return combine(down, *sorted, out, stride, stream);
    }
    const Tensor products = new_rows(routing, rows.width);
    down.output = address_of(products);
    for (const Projection& projection : {gate_up, down}) {
      if (sorted) {
        project(projection, *sorted, stream);
      } else if (routing.slots() > 0) {
        project(projection, stream);
      }
    }
    combine(down, out, stride, stream);
  }

  void gate_by_grouped_mm(const Projection& gate_up, const SortedSlots& sorted, const Tensor& ends,
                          Stream stream) const {
    const Tensor gathered = new_rows(gate_up.routing, input_.width);
    gather(gate_up, sorted, address_of(gathered), stream);
    gate(gate_up, sorted, address_of(grouped_mm(gathered, *gate_up_.data.tensor, ends)), stream);
  }

  const View input_, index_, weights_;
  const StackInputs &gate_up_, &down_;
  const Gating gating_;
  const GatePosition position_;
};

Tensor experts_to(OptionalTensor out, NORMKERN_EXPERTS) {
  const View input("input", input_tensor);
  const Gating gating = checked_gating(activation, position, limit, alpha, up_offset);
  check_rows(input);
  if (input.rank != 2) refuse(input.name, "must be a matrix, not have shape " + shape_of(input));
  const StackInputs of_gate_up(NORMKERN_STACK_VIEWS(gate_up), input),
      of_down(NORMKERN_STACK_VIEWS(down), input);
  const Mixture mixture(input, {"index", index}, {"routing_weights", routing_weights}, of_gate_up,
                        of_down, gating, GatePosition(position));
  if (out) mixture.check_out({"out", out});
  const bool is_direct = out && DenseCopies::row_stride({"out", out});
  const Tensor result = is_direct ? *out : input.new_like();
  mixture.run({"out", result});
  if (out && !is_direct) torch::stable::copy_(*out, result);
  return result;
}

#define NORMKERN_STACK_NAMES(name) \
  name, name##_scale, name##_block_scale, name##_encoding, name##_bias
#define NORMKERN_EXPERTS_NAMES                                                                     \
  input_tensor, index, routing_weights, NORMKERN_STACK_NAMES(gate_up), NORMKERN_STACK_NAMES(down), \
      activation, position, limit, alpha, up_offset

Tensor experts_new(NORMKERN_EXPERTS) { return experts_to(std::nullopt, NORMKERN_EXPERTS_NAMES); }

void experts_out(Tensor out, NORMKERN_EXPERTS) { experts_to(out, NORMKERN_EXPERTS_NAMES); }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&experts_new>(library, "routed_experts");
  implement<&experts_out>(library, "routed_experts_out");
}

}  // namespace normkern
