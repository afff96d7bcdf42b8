// Which of an expert's rows a block has, and what it adds to their sums.
#pragma once

#include "activation/gating.cuh"
#include "experts/experts.h"
#include "linear/scalars.cuh"

namespace normkern {

// Before a gate, a block has the rows of gate and of up for the same outputs.
template <int kRows>
struct BlockRows {
  const Projection& projection;
  int group;

  static int groups_in(const Projection& projection) {
    return ceil_div(projection.stack.first.rows, kRows);
  }

  NORMKERN_DEVICE int outputs() const { return projection.is_gated ? kRows / 2 : kRows; }
  NORMKERN_DEVICE int first_output() const { return group * outputs(); }

  // The expert's row for the block's row `own`. Past the end it repeats the last `run` rows.
  NORMKERN_DEVICE int row(int own, int run = 1) const {
    const int rows = projection.stack.first.rows;
    if (!projection.is_gated || projection.gating.interleaved) {
      return min(group * kRows + own, rows - run);
    }
    constexpr int kHalf = kRows / 2;
    return own / kHalf * (rows / 2) + min(group * kHalf + own % kHalf, rows / 2 - run);
  }

  // The block's rows from which one of its outputs is made.
  NORMKERN_DEVICE int gate_of(int output) const {
    if (projection.gating.interleaved) return 2 * output;
    return output + (projection.up_comes_first ? kRows / 2 : 0);
  }
  NORMKERN_DEVICE int up_of(int output) const {
    return gate_of(output) ^ (projection.gating.interleaved ? 1 : kRows / 2);
  }
};

NORMKERN_DEVICE float scale_of(const Weight& weight, int row) {
  const float* const scale = weight.row_scale(row);
  return scale ? *scale : 1.0f;
}

// Without one it is a negative zero, which changes no sum.
NORMKERN_DEVICE float bias_of(const Stack& stack, int expert, int row) {
  const int64_t place = expert * stack.bias_expert_stride + row * stack.bias_row_stride;
  return stack.bias ? read(stack.bias, place, stack.bias_dtype) : -0.0f;
}

// A product is rounded before its bias is added, and again afterwards.
template <class T>
NORMKERN_DEVICE Values with_bias(const Chunk<T>& products, const Values& bias) {
  return unpack(pack<T>(unpack(products) + bias));
}

// The two chunks of products from which one chunk of a gate's results is made.
struct GateChunks {
  int first, second;  // The rows at which they begin.

  // Unless they are interleaved, gate and up lie `half` rows apart.
  NORMKERN_DEVICE GateChunks(const Projection& projection, int output, int half)
      : first(projection.gating.interleaved ? 2 * output : output),
        second(first + (projection.gating.interleaved ? kChunk : half)) {}
};

template <class T>
NORMKERN_DEVICE Chunk<T> gated(const Projection& projection, const Values& first,
                               const Values& second) {
  const GateValues parts = projection.gating.interleaved ? separate(first, second)
                           : projection.up_comes_first   ? GateValues{second, first}
                                                         : GateValues{first, second};
  return gated<T>(parts, projection.gating, projection.dtype());
}

}  // namespace normkern
