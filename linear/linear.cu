#include "linear/kernels.cuh"

namespace normkern {

void multiply(const Product& product, Stream stream) {
  const Launcher launcher = Launcher::on(stream);
  const Weight& weight = product.first_weight();
  const TokenType type = product.tokens.type;
  const bool aligned = is_aligned(product);
  if (suits_tiles(product, launcher.device)) {
    const bool is_bf16 = type == TokenType::kBFloat16;
    return (is_bf16 ? multiply_in_tiles_bf16 : multiply_in_tiles_fp16)(product, launcher);
  }
  const ProductPlan plan = plan_product(product, aligned, launcher.device);
  if (!aligned) {
    with_format(weight, [&](auto format) {
      launch_if_planned<decltype(format), AnyColumns, 1, 1>(product, plan, launcher);
    });
  } else if (type == TokenType::kFloat8) {
    launch_aligned<Fp8Rows, Fp8Columns>(product, plan, launcher);
  } else {
    (type == TokenType::kBFloat16 ? multiply_bf16 : multiply_fp16)(product, plan, launcher);
  }
}

}  // namespace normkern
