#include "common/stores.cuh"
#include "quantize/quantize.h"

namespace normkern {
namespace {

template <class T>
struct Identity {
  Operand input;

  template <class Row, class Store>
  NORMKERN_DEVICE void operator()(Row& row, Store store) const {
    const auto x = row.template load<T>(input);
    store([&](Slot slot) { return unpack(x(slot)); });
  }
};

}  // namespace

void quantize(const Operand& input, const Destination& to, const Shape& shape, Stream stream) {
  run_producer<Identity>(input, input.dtype, to,
                         launcher_for(to, shape, /*op_reduces=*/false, input.aligned(), stream));
}

}  // namespace normkern
