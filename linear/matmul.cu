// The two ends of a product of many tokens, whose middle is PyTorch's matmul.
//
// The matmul gets the codes under their block scales, which are exact in 16 bits, and returns fp32
// sums. So a token's result is that of the product's own kernel, but for the order of its sum.
#include "common/engine/launch.cuh"
#include "linear/chunks.cuh"
#include "linear/plan.h"

namespace normkern {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;

// A thread decodes one chunk. `chunks` is the number in a row.
__global__ void __launch_bounds__(kThreads)
    decode_kernel(const __grid_constant__ Weight weight, Range rows, unsigned chunks,
                  bool scales_rows, char* to, DType dtype) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x, own_row = index / chunks;
  const unsigned column = index % chunks * kChunk;
  const int64_t row = min(rows.first + own_row, weight.rows - 1);
  const int count = min(kChunk, weight.width - int(column));
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (own_row >= rows.count) return;

  const float* const row_scale = scales_rows ? weight.row_scale(row) : nullptr;
  const float inner = block_or_group_scale(weight, row, column);
  const float outer = row_scale ? *row_scale : 1.0f;
  float values[kChunk];
  decode_chunk(weight, row, column, count, values);
#pragma unroll
  for (float& value : values) value = value * inner * outer;

  const int64_t place = int64_t{own_row} * weight.width + column;
  if (dtype != DType::kFloat32 && weight.width % kChunk == 0) {
    const auto word = [&](int i) { return narrowed(values[2 * i], values[2 * i + 1], dtype); };
    reinterpret_cast<uint4*>(to)[place / kChunk] = {word(0), word(1), word(2), word(3)};
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) write(to, place + i, dtype, values[i]);
    }
  }
}

// A thread has one of the weight's rows, for `kTokens` tokens. It loads `kLoads` sums at once.
template <int kTokens>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ Product product, PartialSums sums, Range tokens,
                  Range rows, unsigned blocks_in_row) {
  constexpr int kPartsAtOnce = kLoads / kTokens;
  const int64_t row = int64_t{blockIdx.x % blocks_in_row} * kThreads + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x / blocks_in_row} * kTokens;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= rows.count) return;

  const Layer& layer = product.layers[0];
  const RowResults results(layer, rows.first + row);
  float totals[kTokens] = {};
  for (int first_part = 0; first_part < sums.parts; first_part += kPartsAtOnce) {
    float loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t part = first_part + i / kTokens, token = first + i % kTokens;
      const bool exists = part < sums.parts && token < tokens.count;
      loaded[i] = exists ? sums.data[(part * tokens.count + token) * sums.stride + row] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) totals[i % kTokens] += loaded[i];
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first + i >= tokens.count) continue;
    store(layer.results, tokens.first + first + i, rows.first + row, results.of(totals[i]));
  }
}

}  // namespace

bool suits_matmul(const Product& product, Stream stream) {
  const Weight& weight = product.first_weight();
  const Tokens& tokens = product.tokens;
  if (tokens.count < kOfSmallWeights.matmul || weight.scheme == Scheme::kFp8Groups ||
      !decodes_exactly(weight, tokens.type))
    return false;
  // Only on these GPUs has PyTorch's matmul faster instructions than the tiles have. Elsewhere it
  // could not make up for writing the decoded weight and the sums.
  const DeviceLimits device = device_limits(stream.device);
  if (suits_tiles(product, device))
    return device.data_centre && tokens.count >= crossovers_of(weight, device).matmul;
  int major = 0;  // A GPU before sm_80 has no bf16 matmul.
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device));
  return tokens.type == TokenType::kFloat16 || major >= 8;
}

void decode(const Weight& weight, Range rows, bool scales_rows, char* to, DType dtype,
            Stream stream) {
  const unsigned chunks = ceil_div(weight.width, kChunk);
  if (rows.count * chunks > INT_MAX)
    throw std::invalid_argument("count is too large for one piece");
  Launcher::on(stream).kernel(decode_kernel, dim3(ceil_div(rows.count * chunks, kThreads)),
                              dim3(kThreads), 1, 0, weight, rows, chunks, scales_rows, to, dtype);
}

void finish(const Product& product, PartialSums sums, Range tokens, Range rows, Stream stream) {
  const unsigned blocks_in_row = ceil_div(rows.count, kThreads);
  const auto launch = [&](auto kernel, int tokens_in_thread) {
    const dim3 blocks(blocks_in_row * ceil_div(tokens.count, tokens_in_thread));
    Launcher::on(stream).kernel(kernel, blocks, dim3(kThreads), 1, 0, product, sums, tokens, rows,
                                blocks_in_row);
  };
  sums.parts == 1 ? launch(finish_kernel<kLoads>, kLoads) : launch(finish_kernel<2>, 2);
}

}  // namespace normkern
