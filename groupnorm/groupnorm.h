// The norms over the channels of images and videos.
#pragma once

#include "common/norm/args.h"

namespace normkern {

// Of one group of one sample.
struct Moments {
  float mean, rstd;
};

// Either all tensors have dense pixels, or all have dense channels. `outer[0]` counts the samples.
struct GroupNormArgs {
  PlaneShape shape;
  bool channels_last;
  int groups;
  bool silu;
  bool rounds_moments;  // To the input's type, as PyTorch's own kernel does.
  Planes input;
  Operand weight, bias;  // Each is dense, or absent.
  Moments* moments;
  // What a convolution's result still lacks: its bias, and then a shift with a row for each sample.
  // Each sum is rounded to the input's type. There is no shift without a bias.
  Operand input_bias, shift;

  NORMKERN_ANYWHERE int group_channels() const { return shape.channels / groups; }
  int64_t group_size() const { return group_channels() * shape.pixels; }
  int64_t all_groups() const { return shape.outer[0] * groups; }
};

// Each is absent if it is not wanted.
struct GroupNormGradients {
  Planes input;
  Operand weight, bias;
};

// These two write `moments`, and `out` may be the input. The second is the part of the first that
// reads its input once, and returns false if it cannot.
void groupnorm(const GroupNormArgs&, float eps, const Planes& out, Stream);
bool groupnorm_in_rows(const GroupNormArgs&, float eps, const Planes& out, Stream);

void groupnorm_backward(const GroupNormArgs&, const Planes& grad, const GroupNormGradients&,
                        Stream);

// out = (input + input_bias) + (other + other_bias), with each sum rounded. It is no norm, but it
// ends the blocks that have one, and walks their tensors in the same tiles.
void add_with_biases(const GroupNormArgs&, const Planes& other, const Operand& other_bias,
                     const Planes& out, Stream);

struct ChannelOptions {
  bool silu;
  bool clamps;         // It divides by max(‖x‖, eps), and multiplies by the root of the width.
  bool rounds_length;  // ‖x‖ is rounded to the input's type too.
};

// For dense channels, and for dense pixels in both the input and the result.
void channel_rmsnorm(const NormArgs&, const ChannelOptions&, const Operand& out, const Shape&,
                     Stream);
void channel_rmsnorm_columns(const NormArgs&, const ChannelOptions&, const Columns&, Stream);

}  // namespace normkern
