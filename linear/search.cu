// Encodes a weight in NVFP4, with the block scales that leave the least squared error.
//
// normkern/ops/linear/search.py takes the same steps in the same order, and so finds the same bits.
#include "common/engine/launch.cuh"
#include "common/formats/e4m3.cuh"
#include "linear/scalars.cuh"

namespace normkern {
namespace {

constexpr int kThreads = 128;
constexpr int kBlock = 16;
using Block = Floats<kBlock>;

// The magnitude of the nearest code. Adding 2^22 times a value's power of two leaves it one bit of
// mantissa.
NORMKERN_DEVICE float nearest(float value, float scale) {
  const float limited = fminf(__fdiv_rn(fabsf(value), scale), 6.0f);
  const float shift =
      fmaxf(bit_cast<float>(bit_cast<uint32_t>(limited) & 0x7f800000), 1.0f) * 0x1p22f;
  return __fsub_rn(__fadd_rn(limited, shift), shift);
}

NORMKERN_DEVICE float squared_error(const Block& values, float scale) {
  Block errors = map(
      [=](float value) {
        const float error = fmaf(-nearest(value, scale), scale, fabsf(value));
        return __fmul_rn(error, error);
      },
      values);
#pragma unroll
  for (int half = kBlock / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) errors.at[i] = __fadd_rn(errors.at[i], errors.at[i + half]);
  }
  return errors.at[0];
}

// It tries the usual code, two below it and six above. Of equal errors, the first is taken.
NORMKERN_DEVICE int best_code(const Block& values, float largest) {
  const int usual = E4M3::encode(__fmul_rn(largest, 1.0f / 6)) & 0xff;
  int best = 0;
  float least = 0.0f;
#pragma unroll 1
  for (int turn = 0; turn < 9; ++turn) {
    const int step = turn > 4 ? turn - 2 : turn % 2 ? -(turn + 1) / 2 : turn / 2;
    const int code = min(max(usual + step, 1), int(E4M3::kNan) - 1);
    const float error = squared_error(values, E4M3::decode(code));
    if (turn == 0 || error < least) best = code, least = error;
  }
  return best;
}

// A thread has one block.
__global__ void __launch_bounds__(kThreads)
    search_kernel(const __grid_constant__ Tokens rows, const float* global_scale, uint64_t* codes,
                  uint8_t* block_scales) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, blocks = rows.width / kBlock;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= rows.count * blocks) return;

  const char* const row = rows.data + index / blocks * rows.stride;
  Block values;
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    const float given = read(row, index % blocks * kBlock + i, static_cast<DType>(rows.type));
    values.at[i] = __fdiv_rn(given, *global_scale);
    largest = larger_magnitude(largest, fabsf(values.at[i]));
  }
  const int code = best_code(values, largest);
  uint64_t nibbles = 0;
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    const float magnitude = nearest(values.at[i], E4M3::decode(code));
    const int steps = fminf(2 * magnitude, fminf(magnitude + 2, magnitude / 2 + 4));
    nibbles |= uint64_t(steps | bit_cast<uint32_t>(values.at[i]) >> 31 << 3) << 4 * i;
  }
  codes[index] = isfinite(largest) ? nibbles : 0;
  block_scales[index] = isfinite(largest) ? code : E4M3::kNan;
}

}  // namespace

void search_nvfp4(const Tokens& rows, const float* global_scale, char* codes, char* block_scales,
                  Stream stream) {
  const int64_t blocks = ceil_div(rows.count * (rows.width / kBlock), kThreads);
  Launcher::on(stream).kernel(search_kernel, dim3(blocks), dim3(kThreads), 1, 0, rows, global_scale,
                              reinterpret_cast<uint64_t*>(codes),
                              reinterpret_cast<uint8_t*>(block_scales));
}

}  // namespace normkern
