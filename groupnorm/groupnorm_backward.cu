// With n the normalised input and g the gradient before the activation, one pass adds g and g * n
// for each channel. Those sums give the parameters' gradients, and with w the weight, the input's:
// (w * g - mean(w * g) - n * mean(w * g * n)) * rstd, with the means over a group.
#include "groupnorm/tiles.cuh"

namespace normkern {
namespace {

// Calls `function(chunk, g, n)` for each chunk of a thread's share.
template <class Share, class Affine, class Function>
NORMKERN_DEVICE void each_gradient(Share& share, const GroupNormArgs& args, const Affine& affine,
                                   const Planes& grad, Function function) {
  share.each_batch([&] {
    const auto inputs = share.load(args.input), gradients = share.load(grad);
#pragma unroll
    for (int i = 0; i < Share::kBatch; ++i) {
      const Values x = unpack(inputs.at[i]);
      Values g = unpack(gradients.at[i]);
      if (args.silu) g = g * slope_of(Silu{}, unpack(affine.before_activation(x)));
      function(i, g, affine.normalized(x));
    }
  });
}

struct SumGradients {
  static constexpr bool kSums = true;
  static constexpr int kResidentBlocks = kIsSm12x ? 1 : 2;
  Planes grad;
  Sums* partials;

  template <class Share>
  NORMKERN_DEVICE void run(Share& share, const GroupNormArgs& args) const {
    typename Share::PerChannel plain{}, along_n{};
    each_gradient(share, args, share.affine(), grad, [&](int i, const Values& g, const Values& n) {
      plain = share.add(plain, g, i);
      along_n = share.add(along_n, g * n, i);
    });
    share.save(partials, [&](int i) { return Sums{plain.at[i], along_n.at[i]}; });
  }
};

struct alignas(8) Means {
  float plain, along_n;
};

struct FindMeans {
  const Sums* partials;
  Operand weight;
  Divisor by_tiles;
  int64_t group_partials;
  int groups, group_channels;
  double inverse_size;
  Means* means;

  NORMKERN_DEVICE Sums term(unsigned group, int64_t i) const {
    const int channel = group % groups * group_channels + by_tiles.divide(i);
    const float w = gather<1>(weight, 1.0f, [&](int) { return channel; }).at[0];
    const Sums sums = partials[group * group_partials + i];
    return {w * sums.first, w * sums.second};
  }

  NORMKERN_DEVICE void finish(unsigned group, const Sums& total) const {
    means[group] = {static_cast<float>(total.first * inverse_size),
                    static_cast<float>(total.second * inverse_size)};
  }
};

struct OfInput {
  static constexpr bool kSums = false;
  static constexpr int kResidentBlocks = 2;
  Planes grad, out;
  const Means* means;

  template <class Share>
  NORMKERN_DEVICE void run(Share& share, const GroupNormArgs& args) const {
    const auto affine = share.affine();
    typename Share::PerChannel less_plain, less_along_n;
#pragma unroll
    for (int i = 0; i < Share::kChannels; ++i) {
      const Means own = means[share.group(i)];
      less_plain.at[i] = -own.plain;
      less_along_n.at[i] = -own.along_n;
    }
    each_gradient(share, args, affine, grad, [&](int i, const Values& g, const Values& n) {
      const Values centered = multiply_add(g, spread(affine.weight), spread(less_plain));
      const Values result = multiply_add(n, spread(less_along_n), centered) * spread(affine.rstd);
      share.store(out, i, pack<typename Share::T>(result));
    });
  }
};

struct OfParameters {
  const Sums* partials;
  Divisor by_tiles;
  int64_t tiles, channels;
  Operand weight, bias;

  NORMKERN_DEVICE Sums term(int channel, int64_t i) const {
    const int64_t sample = by_tiles.divide(i);
    return partials[(sample * (channels - 1) + channel) * tiles + i];
  }

  NORMKERN_DEVICE void finish(int channel, const Sums& total) const {
    write(bias, channel, total.first);
    write(weight, channel, total.second);
  }

  static NORMKERN_DEVICE void write(const Operand& to, int channel, float value) {
    if (!to) return;
    with_type(to.dtype, [&](auto type) {
      using T = decltype(type);
      reinterpret_cast<T*>(to.data)[channel] = T(value);
    });
  }
};

}  // namespace

void groupnorm_backward(const GroupNormArgs& args, const Planes& grad,
                        const GroupNormGradients& found, Stream stream) {
  const Pass<SumGradients> sums(args, {grad});
  const TileGrid& grid = sums.grid();
  Sums* const partials = stream.borrow<Sums>(grid.partials(args.shape));
  sums.run({grad, partials}, stream);
  if (found.weight || found.bias) {
    const OfParameters job{partials,     grid.by_tiles, grid.tiles, args.shape.channels,
                           found.weight, found.bias};
    find_totals(args.shape.channels, args.shape.outer[0] * grid.tiles, job, stream);
  }
  if (!found.input.data) return;
  Means* const means = stream.borrow<Means>(args.all_groups());
  const int64_t group_partials = int64_t{args.group_channels()} * grid.tiles;
  const FindMeans job{partials,    args.weight,           grid.by_tiles,           group_partials,
                      args.groups, args.group_channels(), 1.0 / args.group_size(), means};
  find_totals(args.all_groups(), group_partials, job, stream);
  Pass<OfInput>(args, {grad, found.input}).run({grad, found.input, means}, stream);
}

}  // namespace normkern
