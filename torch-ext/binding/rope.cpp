// The schemas are in normkern/ops/rope/.
#include "rope/rope.h"

#include <torch/csrc/stable/ops.h>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/norm.h"

namespace normkern {
namespace {

#define NORMKERN_ROTATION \
  Tensor cos, Tensor sin, std::optional<int64_t> rotary_dim, int64_t rope_flags

// The bits of `rope_flags`, as in normkern/ops/rope/options.py.
constexpr int64_t kPairingBits = 3;
enum Flag : int64_t { kStepwise = 4, kContracted = 8, kContiguous = 16, kTransposed = 32 };

// The tables and the options, checked. With `heads` the input's rows each consist of that many
// heads, and the tables have a dimension for them.
struct Angles {
  View cos, sin;
  RopeArgs args;
  int row_rank;
  bool keeps_layout;

  Angles(const View& input, const Tensor& cos_tensor, const Tensor& sin_tensor,
         std::optional<int64_t> rotary_dim, int64_t flags, int64_t heads = 0)
      : cos("cos", cos_tensor),
        sin("sin", sin_tensor),
        row_rank(heads ? 2 : 1),
        keeps_layout(!(flags & kContiguous)) {
    check_rows(input);
    args.pairing = static_cast<Pairing>(flags & kPairingBits);
    if (args.pairing > Pairing::kAdjacentToHalves) refuse("pairing", "is unknown");
    if (heads < 0 || (heads && input.width % heads != 0)) refuse("input", "must be whole heads");
    args.head_width = input.width / std::max<int64_t>(heads, 1);
    args.stepwise = flags & kStepwise;
    args.contracted = flags & kContracted && !args.stepwise;
    args.transposed = flags & kTransposed;

    const int64_t width = rotary_dim.value_or(args.head_width);
    if (width % 2 != 0 || width < 2 || width > args.head_width) {
      if (!rotary_dim) refuse("input", "must have an even width, unless rotary_dim is given");
      refuse("rotary_dim", "must be even, and from 2 to the input's width");
    }
    args.rotary_width = width;
    for (const View* table : {&cos, &sin}) {
      check_table(*table, input, heads);
      if (table->width == width || (rotary_dim && 2 * table->width == width)) continue;
      refuse(table->name, rotary_dim ? "must be rotary_dim wide, or half of that"
                                     : "must have the input's width, unless rotary_dim is given");
    }
    if (sin.dtype != cos.dtype) refuse("sin", "must have the dtype of cos");
  }

  void bind(Layout& layout) {
    layout.read(cos, args.cos, row_rank);
    layout.read(sin, args.sin, row_rank);
  }

 private:
  void check_table(const View& table, const View& input, int64_t heads) const {
    check_device(table, input);
    check_dtype(table, input, Dtypes::kParameter);
    if (!broadcasts_over_rows(table, input, row_rank) ||
        (heads && table.sizes[table.rank - 2] != 1 && table.sizes[table.rank - 2] != heads)) {
      refuse(table.name, "must broadcast against the input, not have shape " + shape_of(table));
    }
  }
};

void rotate(const View& input, Angles& angles, const View& out) {
  Operand from, to;
  Layout layout(input, RowOrder::kForTables);
  layout.read(input, from);
  layout.write(out, to);
  angles.bind(layout);
  layout.run(
      [&](const Shape& shape, Stream stream) { rope(angles.args, from, to, shape, stream); });
}

Tensor rope_new(Tensor input_tensor, NORMKERN_ROTATION) {
  const View input("input", input_tensor);
  Angles angles(input, cos, sin, rotary_dim, rope_flags);
  const Tensor out = input.new_like(input.dtype, angles.keeps_layout);
  rotate(input, angles, {"out", out});
  return out;
}

void rope_out(Tensor out_tensor, Tensor input_tensor, NORMKERN_ROTATION) {
  const View input("input", input_tensor), out("out", out_tensor);
  Angles angles(input, cos, sin, rotary_dim, rope_flags);
  check_like(out, input, Dtypes::kSame);
  check_writes({out}, {input}, {angles.cos, angles.sin});
  // Here a thread writes columns that another may not have read yet.
  const bool moves = out.data == input.data && angles.args.pairing == Pairing::kAdjacentToHalves;
  const Tensor source = moves ? torch::stable::clone(input_tensor) : input_tensor;
  rotate({"input", source}, angles, out);
}

// A norm's inputs with the rotation that follows it.
struct FusedInputs {
  NormInputs norm;
  Angles angles;

  FusedInputs(const Tensor& input, const OptionalTensor& weight, NORMKERN_NORM_OPTIONS,
              int64_t heads, const Tensor& cos, const Tensor& sin,
              std::optional<int64_t> rotary_dim, int64_t rope_flags)
      : norm(input, weight, {}, {}, {}, {}, eps, weight_offset, flags),
        angles(norm.input, cos, sin, rotary_dim, rope_flags, heads) {
    norm.check_fused();
    if (norm.input.width > kMaxFusedRopeWidth) refuse("input", "is too wide for the fused kernel");
  }

  void run(const View& out) {
    NormArgs args;
    Operand to;
    // A norm across heads gains more from prefetching than from finding its tables in L2.
    Layout layout(norm.input, angles.row_rank == 2 ? RowOrder::kMemory : RowOrder::kForTables);
    norm.bind(layout, args);
    layout.write(out, to);
    angles.bind(layout);
    layout.run([&](const Shape& shape, Stream stream) {
      rmsnorm_rope(args, angles.args, to, shape, stream);
    });
  }
};

#define NORMKERN_FUSED_INPUTS \
  Tensor input, OptionalTensor weight, NORMKERN_NORM_OPTIONS, int64_t heads, NORMKERN_ROTATION

Tensor fused_new(NORMKERN_FUSED_INPUTS) {
  FusedInputs in(input, weight, eps, weight_offset, flags, heads, cos, sin, rotary_dim, rope_flags);
  const Tensor out = in.norm.input.new_like(in.norm.input.dtype, in.angles.keeps_layout);
  in.run({"out", out});
  return out;
}

void fused_out(Tensor out_tensor, NORMKERN_FUSED_INPUTS) {
  FusedInputs in(input, weight, eps, weight_offset, flags, heads, cos, sin, rotary_dim, rope_flags);
  const View out("out", out_tensor);
  check_like(out, in.norm.input, Dtypes::kSame);
  check_writes({out}, {in.norm.input}, {in.norm.weight, in.angles.cos, in.angles.sin});
  in.run(out);
}

std::tuple<Tensor, OptionalTensor> fused_backward(Tensor grad_tensor, NORMKERN_FUSED_INPUTS,
                                                  bool for_weight) {
  // A gradient is rounded once, however the forward pass rounds.
  FusedInputs in(input, weight, eps, weight_offset, flags, heads, cos, sin, rotary_dim,
                 (rope_flags & kPairingBits) | kTransposed);
  const View& rows = in.norm.input;
  const View grad("grad", grad_tensor);
  check_like(grad, rows, Dtypes::kSame);
  const Tensor of_rows = rows.new_like(rows.dtype, /*keeps_layout=*/true);
  OptionalTensor of_weight = in.norm.weight.new_like_if(for_weight);
  if (of_weight && rows.rows() == 0) torch::stable::zero_(*of_weight);

  NormBackwardArgs args{in.norm.options};
  Layout layout(rows, RowOrder::kForTables);
  layout.read(rows, args.rows);
  layout.read(in.norm.weight, args.weight);
  layout.read(grad, args.grad);
  layout.write({"grad_rows", of_rows}, args.grad_rows);
  layout.write({"grad_weight", of_weight}, args.grad_weight);
  in.angles.bind(layout);
  layout.run([&](const Shape& shape, Stream stream) {
    rmsnorm_rope_backward(args, in.angles.args, shape, stream);
  });
  return {of_rows, of_weight};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&rope_new>(library, "rope");
  implement<&rope_new>(library, "rope_backward");
  implement<&rope_out>(library, "rope_out");
  implement<&fused_new>(library, "rmsnorm_rope");
  implement<&fused_out>(library, "rmsnorm_rope_out");
  implement<&fused_backward>(library, "rmsnorm_rope_backward");
}

}  // namespace normkern
