// The SiLU that follows a norm over channels. Its input is rounded already.
#pragma once

#include "common/activations.cuh"
#include "common/engine/chunk.cuh"

namespace normkern {

// In five instructions, where `Silu` takes fourteen. It is a few units off in fp32, but for every
// bf16 input it rounds to the same bf16 result. A test compares all 65,536 with PyTorch's.
struct SiluOfBFloat {
  static NORMKERN_DEVICE float value(float x) {
    constexpr float kLog2E = 1.44269504088896340736f;
    return __fmul_rn(x, approximate_reciprocal(__fadd_rn(1.0f, approximate_exp2(x * -kLog2E))));
  }
};

// The result is rounded to `T`, or to `dtype` where `T` is Any.
template <class T>
NORMKERN_DEVICE Chunk<T> silu_of(const Chunk<T>& x, DType dtype = DType::kFloat32) {
  using Activation = std::conditional_t<std::is_same_v<T, BFloat>, SiluOfBFloat, Silu>;
  return pack<T>(activate(Activation{}, unpack(x)), dtype);
}

}  // namespace normkern
