// A norm without parameters takes a modulation as its weight and bias. These kernels are for norms
// that have their own.
#include "common/norm/forward_kernels.cuh"
#include "layernorm/statistics.cuh"
#include "modulation/formula.cuh"
#include "rmsnorm/statistics.cuh"

namespace normkern {
namespace {

template <class T>
struct ModulatingStore {
  static constexpr bool kPads = false;
  static constexpr bool kReadsArgumentsLate = false;

  Operand out;
  Modulation how;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, scale = row.template read<T>(how.scale),
            addend = row.template read<T>(how.addend), write = row.template writer<T>(out)] {
      // The addend may be as large as the input, so it is loaded along with it.
      return [&, held_addend = row.hold(addend)](auto normed) {
        row.sweep([&] {
          write([&](Slot slot) {
            return modulated<T, T>(how, round_to<T>(normed(slot), out.dtype), out.dtype,
                                   unpack(scale(slot)), unpack(held_addend(slot)));
          });
        });
      };
    };
  }
};

template <class Statistics>
void run(const NormArgs& args, const Modulation& how, const Destination& to, const Shape& shape,
         Stream stream) {
  const NormCall call{Statistics::kReductions, args, to, shape, stream};
  const auto pipeline = [&](auto norm, auto type) {
    return Pipeline(norm, ModulatingStore<decltype(type)>{to.plain, how});
  };
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    const auto attempt = [&](auto norm) {
      return norm.accepts(args) && call.launch.aligned_rows<Flexible<2, 80>>(pipeline(norm, type));
    };
    return holds<T>(how.scale) && holds<T>(how.addend) && all_aligned(how.scale, how.addend) &&
           (attempt(Norm<Statistics, T, T, T, kUsual<Statistics>>{args}) ||
            attempt(Norm<Statistics, T, T, T, kUngated>{args}));
  };
  try_typed(BFloat{}) || try_typed(Half{}) ||
      call.launch.streamed_rows(pipeline(Norm<Statistics, Any, Any, Any, kUngated>{args}, Any{}));
}

}  // namespace

void modulated_norm(const NormArgs& args, bool centered, const Modulation& how, const Operand& out,
                    const Shape& shape, Stream stream) {
  (centered ? run<MeanAndVariance> : run<RootMeanSquare>)(args, how, {out}, shape, stream);
}

}  // namespace normkern
