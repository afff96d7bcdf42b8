// The SiLU that follows a norm over channels. Its input is rounded already.
#pragma once

#include "common/activations.cuh"
#include "common/engine/chunk.cuh"

namespace normkern {

// In six instructions, where `Silu` takes fourteen. It is a few units off in fp32, but for every
// bf16 input it rounds to the same bf16 result. A test compares all 65,536 with PyTorch's.
struct SiluOfBFloat {
  static NORMKERN_DEVICE float value(float x) {
    constexpr float kLog2E = 1.44269504088896340736f;
    // Near x = -88 the reciprocal would be subnormal, so both sides of the fraction are quartered.
    const float divisor = fmaf(approximate_exp2(x * -kLog2E), 0.25f, 0.25f);
    return __fmul_rn(x * 0.25f, approximate_reciprocal(divisor));
  }
};

// The result is rounded to `T`, or to `dtype` where `T` is Any.
template <class T>
NORMKERN_DEVICE Chunk<T> silu_of(const Chunk<T>& x, DType dtype = DType::kFloat32) {
  using Activation = std::conditional_t<std::is_same_v<T, BFloat>, SiluOfBFloat, Silu>;
  return pack<T>(activate(Activation{}, unpack(x)), dtype);
}

}  // namespace normkern
