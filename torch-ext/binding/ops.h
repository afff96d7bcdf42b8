// The operators' CUDA implementations. Their schemas are in normkern/_operators/.
#pragma once

#include <tuple>

#include "torch-ext/binding/view.h"

namespace normkern::ops {

// The arguments that every quantising operator starts with, and those that it ends with.
#define NORMKERN_BUFFERS Tensor data, OptionalTensor scale, OptionalTensor block_scale
#define NORMKERN_ENCODING                                                         \
  int64_t scheme, OptionalTensor given_scale, int64_t group_size, double divisor, \
      bool power_of_two, bool swizzled

Tensor norm(Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
            double weight_offset, int64_t flags);

std::tuple<Tensor, Tensor> add_norm(Tensor input, OptionalTensor weight, OptionalTensor bias,
                                    Tensor residual, double eps, double weight_offset,
                                    int64_t flags);

void norm_out(Tensor out, OptionalTensor summed, Tensor input, OptionalTensor weight,
              OptionalTensor bias, OptionalTensor residual, OptionalTensor input_scale,
              OptionalTensor gate, double eps, double weight_offset, int64_t flags);

void norm_quant(NORMKERN_BUFFERS, OptionalTensor rms, OptionalTensor normed, OptionalTensor summed,
                Tensor input, OptionalTensor weight, OptionalTensor bias, OptionalTensor residual,
                double eps, double weight_offset, int64_t flags, NORMKERN_ENCODING);

void norm_backward(OptionalTensor grad_rows, OptionalTensor grad_copy, OptionalTensor grad_weight,
                   OptionalTensor grad_bias, OptionalTensor grad_gate, Tensor grad,
                   OptionalTensor grad_summed, Tensor rows, OptionalTensor weight,
                   OptionalTensor bias, OptionalTensor gate, double eps, double weight_offset,
                   int64_t flags);

Tensor act_and_mul(Tensor input, OptionalTensor up, int64_t activation);

void act_and_mul_out(Tensor out, Tensor input, OptionalTensor up, int64_t activation);

void act_and_mul_quant(NORMKERN_BUFFERS, Tensor input, OptionalTensor up, int64_t activation,
                       NORMKERN_ENCODING);

void act_and_mul_backward(OptionalTensor grad_input, OptionalTensor grad_up, Tensor grad,
                          Tensor input, OptionalTensor up, int64_t activation);

void quantize(NORMKERN_BUFFERS, Tensor input, NORMKERN_ENCODING);

void impose_limits(Tensor on, int64_t multiprocessors, int64_t cluster_blocks);

}  // namespace normkern::ops
