// GroupNorm in three launches: the sums of each tile, the moments of each group, and the result.
#include "groupnorm/tiles.cuh"

namespace normkern {
namespace {

// Of the elements and of their squares. A thread adds them in fp32, but as distances from its own
// first element, so that it loses nothing to a mean that is far from zero.
template <bool kIsBiased>
struct SumTiles {
  static constexpr bool kSums = true;
  static constexpr int kResidentBlocks = (kIsSm12x ? 2 : 4) - kIsBiased;
  Sums* partials;

  template <class Share>
  NORMKERN_DEVICE void run(Share& share, const GroupNormArgs&) const {
    typename Share::PerChannel pivot{}, distances{}, squares{};
    int count = 0;
    const auto load = share.template input<kIsBiased>();
    share.each_batch([&] {
      const auto chunks = load();
#pragma unroll
      for (int i = 0; i < Share::kChannels; ++i) {
        if (count == 0) pivot.at[i] = unpack(chunks.at[0]).at[i];
      }
#pragma unroll
      for (int i = 0; i < Share::kBatch; ++i) {
        const Values d = unpack(chunks.at[i]) + spread(pivot) * -1.0f;
        distances = share.add(distances, d, i);
        squares = share.add(squares, d * d, i);
        count += Share::kChannels == 1 ? max(share.count(i), 0) : share.count(i) > 0;
      }
    });
    share.save(partials, [&](int i) {
      const double center = pivot.at[i], sum = center * count + distances.at[i];
      return Sums{sum, center * (sum + distances.at[i]) + squares.at[i]};
    });
  }
};

struct FindMoments {
  const Sums* partials;
  int64_t group_partials;
  double inverse_size;
  float eps;
  Moments* moments;

  NORMKERN_DEVICE Sums term(int64_t group, int64_t i) const {
    return partials[group * group_partials + i];
  }

  NORMKERN_DEVICE void finish(int64_t group, const Sums& total) const {
    const double mean = total.first * inverse_size;
    const float variance = total.second * inverse_size - mean * mean;
    moments[group] = {static_cast<float>(mean), rsqrtf(at_least(variance, 0.0f) + eps)};
  }
};

template <bool kIsBiased>
struct Normalize {
  static constexpr bool kSums = false;
  static constexpr int kResidentBlocks = kIsSm12x && kIsBiased ? 2 : 3;
  Planes out;

  template <class Share>
  NORMKERN_DEVICE void run(Share& share, const GroupNormArgs& args) const {
    const auto affine = share.affine();
    const auto load = share.template input<kIsBiased>();
    share.each_batch([&] {
      const auto chunks = load();
#pragma unroll
      for (int i = 0; i < Share::kBatch; ++i) {
        share.store(out, i, affine.result(unpack(chunks.at[i]), args.silu));
      }
    });
  }
};

template <bool kIsBiased>
void groupnorm_in_tiles(const GroupNormArgs& args, float eps, const Planes& out, Stream stream) {
  const Pass<SumTiles<kIsBiased>> sums(args, {});
  const Pass<Normalize<kIsBiased>> results(args, {out});
  Sums* const partials = stream.borrow<Sums>(sums.grid().partials(args.shape));
  const int64_t group_partials = int64_t{args.group_channels()} * sums.grid().tiles;
  sums.run({partials}, stream);
  find_totals(args.all_groups(), group_partials,
              FindMoments{partials, group_partials, 1.0 / args.group_size(), eps, args.moments},
              stream);
  results.run({out}, stream);
}

}  // namespace

void groupnorm(const GroupNormArgs& args, float eps, const Planes& out, Stream stream) {
  if (args.input_bias) {
    groupnorm_in_tiles<true>(args, eps, out, stream);
  } else if (!groupnorm_in_rows(args, eps, out, stream)) {
    groupnorm_in_tiles<false>(args, eps, out, stream);
  }
}

}  // namespace normkern
