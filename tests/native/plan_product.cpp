// Prints the tiles and splits of a product: plan_product SMS ROWS WIDTH TOKENS BITS
#include <cstdio>
#include <cstdlib>

#include "linear/plan.h"

int main(int, char** arguments) {
  using namespace normkern;
  DeviceLimits device;
  Product product;
  Weight& weight = product.layers[0].weight;
  device.multiprocessors = std::atoi(arguments[1]);
  weight.rows = std::atoi(arguments[2]);
  weight.width = std::atoi(arguments[3]);
  product.tokens.count = std::atoi(arguments[4]);
  weight.scheme = std::atoi(arguments[5]) == 4 ? Scheme::kNvfp4 : Scheme::kFp8Rows;
  const ProductPlan plan = plan_product(product, true, device);
  std::printf("%d %d %d\n", plan.row_tiles, plan.token_tiles, plan.splits);
}
