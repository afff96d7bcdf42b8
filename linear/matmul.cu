// The two ends of a product of many tokens, whose middle is PyTorch's matmul.
//
// The matmul gets the codes under their block scales, which are exact in 16 bits, and returns fp32
// sums. So a token's result is that of the product's own kernel, but for the order of its sum.
#include "common/engine/launch.cuh"
#include "linear/scalars.cuh"

namespace normkern {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerThread = 8;
// From here on, decoding the weight once costs less than decoding it for each tile of tokens.
constexpr int kMatmulFromTokens = 104;

// The values of `count` codes from `column` on, which lie in one block and one group.
NORMKERN_DEVICE void decode_chunk(const Weight& weight, int64_t row, unsigned column, int count,
                                  float (&values)[kChunk]) {
  const int columns_in_byte = weight.four_bits() ? 2 : 1;
  const char* const bytes = weight.data + row * weight.stride + column / columns_in_byte;
  uint32_t words[2] = {};
  if (count == kChunk && reinterpret_cast<intptr_t>(bytes) % 4 == 0) {
    words[0] = reinterpret_cast<const uint32_t*>(bytes)[0];
    if (!weight.four_bits()) words[1] = reinterpret_cast<const uint32_t*>(bytes)[1];
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i * columns_in_byte < count) words[i / 4] |= uint8_t(bytes[i]) << i % 4 * 8;
    }
  }
  if (weight.four_bits()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair pair = restored<E2M1Codes>(E2M1Codes::pair(words[0], i));
      values[i] = first_of(pair), values[i + 4] = second_of(pair);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair pair = restored<E4M3Codes>(E4M3Codes::pair(words[i / 2], i % 2));
      values[i / 2 * 4 + i % 2] = first_of(pair), values[i / 2 * 4 + i % 2 + 2] = second_of(pair);
    }
  }
}

NORMKERN_DEVICE float block_or_group_scale(const Weight& weight, int64_t row, unsigned column) {
  if (weight.scheme == Scheme::kFp8Groups) {
    const int64_t group = column >> weight.group_shift;
    return weight.scale[row * weight.scale_row_stride + group * weight.scale_group_stride];
  }
  if (!weight.block_scale) return 1.0f;
  const uint8_t code = weight.block_scales(row)[weight.block_offset(column >> weight.group_shift)];
  return weight.scheme == Scheme::kNvfp4 ? e4m3_value(code) : first_of(e8m0_pair(code));
}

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

// A thread has one of the weight's rows, for a few tokens.
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ Product product, const float* sums, int64_t stride,
                  Range tokens, Range rows, unsigned blocks_in_row) {
  const int64_t row = int64_t{blockIdx.x % blocks_in_row} * kThreads + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x / blocks_in_row} * kTokensPerThread;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= rows.count) return;

  float own[kTokensPerThread];
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    own[i] = first + i < tokens.count ? sums[(first + i) * stride + row] : 0.0f;
  }
  const RowResults results(product, rows.first + row);
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    if (first + i < tokens.count) results.store(tokens.first + first + i, own[i]);
  }
}

}  // namespace

bool suits_matmul(const Product& product, Stream stream) {
  const Weight& weight = product.weight;
  if (product.tokens.count < kMatmulFromTokens || weight.scheme == Scheme::kFp8Groups) return false;
  // fp16 lacks the range of MX scales, and a GPU before sm_80 has no bf16 matmul.
  if (product.tokens.type == TokenType::kFloat16) return weight.scheme <= Scheme::kNvfp4;
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, stream.device));
  return product.tokens.type == TokenType::kBFloat16 && major >= 8;
}

void decode(const Weight& weight, Range rows, bool scales_rows, char* to, DType dtype,
            Stream stream) {
  const unsigned chunks = ceil_div(weight.width, kChunk);
  if (rows.count * chunks > INT_MAX)
    throw std::invalid_argument("count is too large for one piece");
  Launcher::on(stream).kernel(decode_kernel, dim3(ceil_div(rows.count * chunks, kThreads)),
                              dim3(kThreads), 1, 0, weight, rows, chunks, scales_rows, to, dtype);
}

void finish(const Product& product, const float* sums, int64_t stride, Range tokens, Range rows,
            Stream stream) {
  const unsigned blocks_in_row = ceil_div(rows.count, kThreads);
  Launcher::on(stream).kernel(
      finish_kernel, dim3(blocks_in_row * ceil_div(tokens.count, kTokensPerThread)), dim3(kThreads),
      1, 0, product, sums, stride, tokens, rows, blocks_in_row);
}

}  // namespace normkern
