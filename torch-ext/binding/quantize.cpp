#include "quantize/quantize.h"

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/quantized.h"
#include "torch-ext/binding/scaled_product.h"

namespace normkern {
namespace {

void run(const View& input, const Format& format, const QuantizedBuffers& out) {
  const Destination to{{}, format.encoding_for(input, out)};
  Operand rows;
  Layout layout(input);
  layout.read(input, rows);
  layout.run([&](const Shape& shape, Stream stream) { quantize(rows, to, shape, stream); });
}

QuantizedTensors quantize_new(Tensor input_tensor, NORMKERN_FORMAT) {
  const View input("input", input_tensor);
  const Format format(given_scale, encoding, divisor);
  check_rows(input);
  const auto [data, scale, block_scale] = format.allocate(input);
  run(input, format, {data, scale, block_scale});
  return {data, scale, block_scale};
}

void quantize_out(NORMKERN_BUFFERS, Tensor input_tensor, NORMKERN_FORMAT) {
  const View input("input", input_tensor);
  const Format format(given_scale, encoding, divisor);
  const QuantizedBuffers out(data, scale, block_scale);
  check_rows(input);
  format.check(input, out);
  check_writes({out.data, out.scale, out.block_scale}, {}, {input, format.given_scale});
  run(input, format, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&quantize_new>(library, "quantize");
  implement<&quantize_out>(library, "quantize_out");
  implement<&scaled_product>(library, "scaled_product");
}

}  // namespace normkern
