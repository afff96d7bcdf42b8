// Compares the software conversion named in argv with NVIDIA's, on the host, and prints each
// difference. The last line counts the comparisons.
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include <cstdio>
#include <string>
#include <vector>

#include "common/formats/e2m1.cuh"
#include "common/formats/e4m3.cuh"

using namespace normkern;

namespace {

// Every code and every rounding boundary of both formats is a bfloat16, so this takes each of
// those with its nearest neighbours in fp32. Infinities, NaNs and subnormals are among them.
std::vector<float> samples() {
  std::vector<float> all;
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (int step = -4; step < 4; ++step) all.push_back(bit_cast<float>((high << 16) + step));
  }
  return all;
}

long compared = 0;

void compare(float value, uint32_t ours, uint32_t theirs) {
  ++compared;
  if (ours != theirs) std::printf("%a gives %#x, not %#x\n", value, ours, theirs);
}

void check_e4m3() {
  for (float value : samples()) {
    const uint32_t theirs = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
    compare(value, E4M3::encode_in_software(value), theirs);
  }
  for (uint32_t code = 0; code < E4M3::kNan; ++code) {
    const float theirs = __half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
    compare(theirs, bit_cast<uint32_t>(E4M3::decode(code)), bit_cast<uint32_t>(theirs));
  }
}

void check_e2m1() {
  const std::vector<float> all = samples();
  for (float multiplier : {1.0f, 0x1p-20f, 1.0f / 1.875f, 1.0f / 7.0f, 1234.567f,
                           1.0000001f * E2M1::kSmallestMultiplier}) {
    for (size_t first = 0; first < all.size(); ++first) {
      // Far-apart samples share a word, so that a carry between nibbles would show.
      Values values;
      for (int i = 0; i < kChunk; ++i) values.at[i] = all[(first + i * 65'599) % all.size()];
      const uint32_t word =
          E2M1::magnitudes(values, multiplier) | E2M1::signs(bit_cast<Chunk<float>>(values));
      for (int i = 0; i < kChunk; ++i) {
        const float value = values.at[i] * multiplier;
        if (value != value) continue;  // A block with a NaN stores zeros.
        compare(value, word >> 4 * i & 0xf,
                __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest));
      }
    }
  }
}

}  // namespace

int main(int, char** argv) {
  std::string(argv[1]) == "e4m3" ? check_e4m3() : check_e2m1();
  std::printf("%ld\n", compared);
}
