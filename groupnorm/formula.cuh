// What GroupNorm does to an element, once the moments of its group are known.
#pragma once

#include "common/engine/pieces.cuh"
#include "groupnorm/groupnorm.h"
#include "groupnorm/silu.cuh"

namespace normkern {

// For the channels of a chunk, of which there are one or eight.
template <class T, int kChannels>
struct Affine {
  Floats<kChannels> weight, bias, mean, rstd;

  // `channel(i)` and `moments(i)` are those of each.
  template <class Channel, class MomentsOf>
  NORMKERN_DEVICE Affine(const GroupNormArgs& args, Channel channel, MomentsOf moments)
      : weight(gather<kChannels>(args.weight, 1.0f, channel)),
        bias(gather<kChannels>(args.bias, 0.0f, channel)) {
    const auto rounded = [&](float x) {
      return args.rounds_moments ? static_cast<float>(T(x)) : x;
    };
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const Moments own = moments(i);
      mean.at[i] = rounded(own.mean);
      rstd.at[i] = rounded(own.rstd);
    }
  }

  NORMKERN_DEVICE Values normalized(const Values& x) const { return centered(x) * spread(rstd); }

  NORMKERN_DEVICE Chunk<T> before_activation(const Values& x) const {
    return pack<T>(multiply_add(centered(x), spread(rstd) * spread(weight), spread(bias)));
  }

  NORMKERN_DEVICE Chunk<T> result(const Values& x, bool silu) const {
    const Chunk<T> y = before_activation(x);
    return silu ? silu_of(y) : y;
  }

 private:
  NORMKERN_DEVICE Values centered(const Values& x) const {
    return map([](float value, float center) { return value - center; }, x, spread(mean));
  }
};

}  // namespace normkern
