#include "common/stores.cuh"
#include "quantize/quantize.h"

namespace normkern {
namespace {

template <class T>
struct Identity {
  Operand input;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [&row, x = row.template read<T>(input)](auto store) { store(row.hold(x)); };
  }
};

}  // namespace

void quantize(const Operand& input, const Destination& to, const Shape& shape, Stream stream) {
  run_producer<Identity>(
      input, input.dtype, to,
      launcher_for(to, shape, /*op_reductions=*/0, {input}, input.aligned(), stream));
}

}  // namespace normkern
