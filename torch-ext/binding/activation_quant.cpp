#include "torch-ext/binding/gating.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/quantized.h"

namespace normkern {
namespace {

void run(const GatedInputs& in, const Format& format, const QuantizedBuffers& out) {
  in.run(act_and_mul_quant, View("out"), {{}, format.encoding_for(in.rows, out)});
}

QuantizedTensors quantize_new(NORMKERN_GATED_INPUTS, NORMKERN_FORMAT) {
  const GatedInputs in(input, up, activation, position, limit, alpha, up_offset);
  const Format format(given_scale, encoding, divisor);
  const auto [data, scale, block_scale] = format.allocate(in.rows);
  run(in, format, {data, scale, block_scale});
  return {data, scale, block_scale};
}

void quantize_out(NORMKERN_BUFFERS, NORMKERN_GATED_INPUTS, NORMKERN_FORMAT) {
  const GatedInputs in(input, up, activation, position, limit, alpha, up_offset);
  const Format format(given_scale, encoding, divisor);
  const QuantizedBuffers out(data, scale, block_scale);
  format.check(in.rows, out);
  check_writes({out.data, out.scale, out.block_scale}, {}, {in.gate, in.up, format.given_scale});
  run(in, format, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&quantize_new>(library, "act_and_mul_quant");
  implement<&quantize_out>(library, "act_and_mul_quant_out");
}

}  // namespace normkern
