// Rows of tokens times a quantised weight.
#pragma once

#include "activation/activation.h"
#include "common/destination.h"

namespace normkern {

// The most values of a weight that are decoded at once. normkern/ops/linear has the same number.
constexpr int64_t kPieceValues = int64_t{1} << 26;

// An [N, K] matrix, as `quantize` writes it. Each row of codes is dense.
struct Weight {
  Scheme scheme = Scheme::kFp8Rows;
  int64_t rows = 0;
  int width = 0;
  const char* data = nullptr;
  int64_t stride = 0;

  // In fp32: one for the matrix, for each row, or for each group of 2^group_shift columns.
  const float* scale = nullptr;
  int64_t scale_row_stride = 0;
  int64_t scale_group_stride = 0;
  int group_shift = 0;

  const char* block_scale = nullptr;
  int64_t block_row_stride = 0;  // Of a padded row, if they are swizzled.
  bool swizzled = false;
  int64_t rows_before = 0;  // Of other matrices, whose block scales come first.

  NORMKERN_ANYWHERE bool four_bits() const {
    return scheme == Scheme::kNvfp4 || scheme == Scheme::kMxfp4;
  }

  // The factor that is left once a row's codes have been scaled by their blocks or groups.
  NORMKERN_ANYWHERE const float* row_scale(int64_t row) const {
    return scale && scheme != Scheme::kFp8Groups ? scale + row * scale_row_stride : nullptr;
  }

  // A block's scale lies at `block_scales(row) + block_offset(block)`.
  NORMKERN_ANYWHERE const char* block_scales(int64_t row) const {
    row += rows_before;
    const unsigned inside = swizzled ? row & (kTileRows - 1) : 0;
    return block_scale + (row - inside) * block_row_stride + (inside % 32 * 16 + inside / 32 * 4);
  }
  NORMKERN_ANYWHERE unsigned block_offset(unsigned block) const {
    return block / kTileScales * (swizzled ? kTileRows * kTileScales : kTileScales) +
           block % kTileScales;
  }

  // Whether its rows consist of 16-byte vectors, whose block scales can be read together.
  bool aligned() const {
    const auto address = [](const char* pointer) { return reinterpret_cast<intptr_t>(pointer); };
    const bool in_pairs = scheme == Scheme::kNvfp4;
    return (address(data) | stride | (four_bits() ? width / 2 : width)) % 16 == 0 &&
           !(in_pairs && (address(block_scale) | block_row_stride) % 2 != 0);
  }
};

enum class TokenType : int { kFloat16, kBFloat16, kFloat32, kFloat8 };

// The [M, K] input. Each row is dense.
struct Tokens {
  TokenType type = TokenType::kBFloat16;
  int64_t count = 0;
  int width = 0;
  const char* data = nullptr;
  int64_t stride = 0;
  const float* scale = nullptr;  // Of FP8 codes.
  int64_t scale_stride = 0;

  bool aligned() const { return (reinterpret_cast<intptr_t>(data) | stride) % 16 == 0; }
};

// Where the [M, N] sums go, once they are scaled and the bias is added. Strides count elements.
struct Results {
  char* data = nullptr;
  DType dtype = DType::kBFloat16;
  int64_t stride = 0;
  const char* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  int64_t bias_stride = 0;
};

struct Layer {
  Weight weight;
  Results results;
};

constexpr int kMostLayers = 3;

// The layers read the same tokens, and their weights differ only in their rows.
struct Product {
  Tokens tokens;
  Layer layers[kMostLayers];
  int count = 1;
  // There are then two layers, gate and up, with one result.
  bool is_gated = false;
  Gating gating;

  NORMKERN_ANYWHERE const Weight& first_weight() const { return layers[0].weight; }
};

// A range of a weight's rows, or of the tokens.
struct Range {
  int64_t first = 0;
  int64_t count = 0;
};

void multiply(const Product&, Stream);

// The rest is for one layer. Whether it is faster to decode its weight for PyTorch's matmul, and as
// exact.
bool suits_matmul(const Product&, Stream);

// Writes those rows densely. Rows past the end repeat the last. Without `scales_rows` it leaves out
// `Weight::row_scale`, and the values are then exact in the dtypes that `suits_matmul` accepts.
void decode(const Weight&, Range rows, bool scales_rows, char* to, DType, Stream);

// fp32 sums in `parts` matrices, one after the other, whose rows are `stride` apart.
struct PartialSums {
  const float* data = nullptr;
  int64_t stride = 0;
  int parts = 1;
};

// Turns the sums for those tokens and rows, as a matmul with such values gives them, into results.
void finish(const Product&, PartialSums, Range tokens, Range rows, Stream);

// Writes a weight's codes and its block scales, which are not swizzled, densely.
void search_nvfp4(const Tokens& rows, const float* global_scale, char* codes, char* block_scales,
                  Stream);

}  // namespace normkern
