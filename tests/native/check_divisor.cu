// Compares Divisor with the operator next to the multiples where it would first go wrong, and
// prints each difference. The last line counts the comparisons.
#include <cstdio>

#include "common/engine/grid.cuh"

using namespace normkern;

namespace {

long compared = 0;

void check(uint32_t by) {
  const Divisor divisor(by);
  const uint32_t last_multiple = by == 0 ? 0 : INT32_MAX / by * by;
  for (uint32_t value : {0u, by - 1, by, last_multiple - 1, last_multiple, uint32_t{INT32_MAX}}) {
    if (value > INT32_MAX) continue;
    ++compared;
    const uint32_t found = divisor.divide(value);
    if (found != (by == 0 ? 0 : value / by)) std::printf("%u / %u gives %u\n", value, by, found);
  }
}

}  // namespace

int main() {
  for (uint32_t by = 0; by <= INT32_MAX; by += 1 + by / 100'000) check(by);
  for (int bits = 1; bits < 31; ++bits) {
    for (int step = -1; step <= 1; ++step) check((1 << bits) + step);
  }
  check(INT32_MAX);
  std::printf("%ld\n", compared);
}
