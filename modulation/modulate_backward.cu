// Each sample has parameters of its own, so their gradients are sums over its tokens. A team adds
// up one stripe of those in a fixed order, and leaves the few stripes for the caller to add.
#include "common/engine/launch.cuh"
#include "modulation/modulation.h"

namespace normkern {
namespace {

// Where stripes are long there are few teams, so each keeps the loads of several tokens in flight.
template <class T, int kTokensAtOnce = kIs16Bit<T> ? 4 : 2>
struct ModulateBackward : ProgramDefaults {
  static constexpr int kRegisters = kTokensAtOnce == 1 ? 64 : 128;

  ModulationBackwardArgs args;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    static_assert(Row::kSlots == 1);
    return [this, &row] {
      const Slot slot = row.slot(0);
      const Modulation& how = args.modulation;
      const Values scale = unpack(row.template read<Any>(how.scale)(slot)) + how.offset;
      const int64_t own_tokens = args.tokens - row.index() % args.stripes;
      // The operand, `distance` tokens on. All teams take the same number of steps, since the lanes
      // of a warp write together, so past the last token it is empty.
      const auto ahead = [&](Operand operand, int64_t distance) {
        operand.data += distance * operand.width * operand.element_bytes();
        if (distance >= own_tokens) operand.width = 0;
        return operand;
      };

      Values scale_sum{}, addend_sum{};
      for (int64_t start = 0; start < args.tokens; start += kTokensAtOnce * args.stripes) {
        decltype(row.template load<T>(args.grad)) grads[kTokensAtOnce], inputs[kTokensAtOnce];
#pragma unroll
        for (int i = 0; i < kTokensAtOnce; ++i) {
          grads[i] = row.template load<T>(ahead(args.grad, start + i * args.stripes));
          inputs[i] = row.template load<T>(ahead(args.input, start + i * args.stripes));
        }
#pragma unroll
        for (int i = 0; i < kTokensAtOnce; ++i) {
          const Values grad = unpack(grads[i](slot));
          scale_sum = multiply_add(grad, unpack(inputs[i](slot)), scale_sum);
          addend_sum = addend_sum + grad;
          row.template writer<T>(ahead(args.grad_input, start + i * args.stripes))(
              [&](Slot) { return grad * scale; });
        }
      }
      row.template writer<Any>(args.scale_sums)([&](Slot) { return scale_sum; });
      row.template writer<Any>(args.addend_sums)([&](Slot) { return addend_sum; });
    };
  }
};

}  // namespace

void modulate_backward(const ModulationBackwardArgs& args, const Shape& shape, Stream stream) {
  const bool aligned = all_aligned(args.modulation.scale, args.grad, args.input, args.grad_input,
                                   args.scale_sums, args.addend_sums);
  const bool by_token = args.stripes == args.tokens;
  // Only then do the blocks pass along the inputs in order.
  const LargeInputs inputs = by_token ? LargeInputs{args.grad, args.input} : LargeInputs{};
  const Launcher launch{shape, {shape.rows, shape.width}, aligned, stream, inputs};
  const ModulateBackward<Any> untyped{{}, args};
  with_type(args.grad.dtype,
            [&](auto type) {
              using T = decltype(type);
              if (!holds<T>(args.input) || !holds<T>(args.grad_input)) return false;
              if (by_token) {
                return launch.aligned_rows<Flexible<1>>(ModulateBackward<T, 1>{{}, args});
              }
              const ModulateBackward<T> striped{{}, args};
              return launch.aligned_rows<Flexible<1>>(striped) ||
                     launch.ragged_rows<Flexible<1>>(striped);
            }) ||
      launch.aligned_rows<Flexible<1>>(untyped) || launch.ragged_rows<Flexible<1>>(untyped);
}

}  // namespace normkern
