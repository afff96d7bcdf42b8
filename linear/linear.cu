#include "linear/kernels.cuh"

namespace normkern {

void multiply(const Product& product, Stream stream) {
  const Launcher launcher = Launcher::on(stream);
  const Weight& weight = product.weight;
  const TokenType type = product.tokens.type;
  const bool has_kernel =
      type == TokenType::kFloat8 ? weight.scheme <= Scheme::kFp8Rows : type != TokenType::kFloat32;
  const bool aligned = has_kernel && weight.aligned() && product.tokens.aligned();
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
