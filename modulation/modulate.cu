#include "modulation/formula.cuh"

namespace normkern {
namespace {

// T is the type of the input and of the result.
template <class T, class Scale, class Addend>
struct Modulate : ProgramDefaults {
  Operand input, out;
  Modulation how;

  bool accepts() const {
    return holds<T>(input) && holds<T>(out) && holds<Scale>(how.scale) && holds<Addend>(how.addend);
  }

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return
        [this, &row, read_input = row.template read<T>(input),
         read_scale = row.template read<Scale>(how.scale),
         read_addend = row.template read<Addend>(how.addend), write = row.template writer<T>(out)] {
          const auto x = row.hold(read_input);
          const auto addend = row.hold(read_addend);
          const auto scale = row.hold(read_scale);
          write([&](Slot slot) {
            return modulated<T, Scale>(how, unpack(x(slot)), input.dtype, unpack(scale(slot)),
                                       unpack(addend(slot)));
          });
        };
  }
};

}  // namespace

void modulate(const Modulation& how, const Operand& input, const Operand& out, const Shape& shape,
              Stream stream) {
  const bool aligned = all_aligned(input, how.scale, how.addend, out);
  Launcher launch{shape, {shape.rows, shape.width}, aligned, stream, {input}};
  launch.work.writes_fp32 = out.dtype == DType::kFloat32;
  launch.work.saturates_dram = launch.is_aligned();
  const auto typed = [&](auto type, auto scale, auto addend) {
    const Modulate<decltype(type), decltype(scale), decltype(addend)> program{{}, input, out, how};
    return program.accepts() && launch.aligned_rows<Flexible<1>, Flexible<2>>(program);
  };
  const Modulate<Any, Any, Any> untyped{{}, input, out, how};
  with_type(input.dtype,
            [&](auto type) {
              return typed(type, type, type) || typed(type, float{}, type) ||
                     typed(type, float{}, float{});
            }) ||
      launch.aligned_rows<Flexible<1>>(untyped) || launch.ragged_rows<Flexible<1>>(untyped);
}

}  // namespace normkern
