// Sums and maxima over a row, delivered to every thread of its team.
//
// Every sum is the same tree: chunks are added in neighbouring pairs, then those sums in
// neighbouring pairs, and so on, with zeros past the row's end. Lanes, slots, warps, tiles and
// blocks are successive levels of that tree, each a power of two wide, so no launch shape can
// change a bit of the result. This file has the levels within a warp. The rest are in exchange.cuh
// and streaming.cuh.
#pragma once

#include "common/engine/grid.cuh"
#include "common/engine/peak.cuh"

namespace normkern {

// Zero must be neutral to both.
struct Add {
  NORMKERN_DEVICE float operator()(float a, float b) const { return __fadd_rn(a, b); }
};

struct Largest {
  NORMKERN_DEVICE float operator()(float a, float b) const { return larger_magnitude(a, b); }
};

// Over each aligned run of `lanes` lanes, at most kMost. It has no branch, so that the shuffles of
// several values overlap.
template <int kMost, int kFirstDistance = 1, class Combine>
NORMKERN_DEVICE float across_lanes(float value, Combine combine, int lanes = kMost) {
#pragma unroll
  for (int distance = kFirstDistance; distance < kMost; distance *= 2) {
    const float other = __shfl_xor_sync(~0u, value, distance);
    value = combine(value, distance < lanes ? other : 0.0f);
  }
  return value;
}

template <int kCount, int kTotals, class Combine>
NORMKERN_DEVICE Floats<kTotals> in_pairs(const Floats<kTotals>* terms, Combine combine) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    constexpr int kFirst = next_power_of_two(kCount) / 2;
    return map(combine, in_pairs<kFirst>(terms, combine),
               in_pairs<kCount - kFirst>(terms + kFirst, combine));
  }
}

// `across_lanes` for kCount values with about as many shuffles in all: at every step a lane keeps
// half of its values and hands over the rest. Lane i gets total i % kCount.
template <int kMost, int kDistance = 1, int kCount, class Combine>
NORMKERN_DEVICE float scattered(const Floats<kCount>& values, Combine combine, int lanes = kMost) {
  if constexpr (kCount == 1) {
    return across_lanes<kMost, kDistance>(values.at[0], combine, lanes);
  } else {
    const bool upper = threadIdx.x & kDistance;
    Floats<kCount / 2> kept;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float even = values.at[2 * i], odd = values.at[2 * i + 1];
      kept.at[i] = combine(upper ? odd : even, __shfl_xor_sync(~0u, upper ? even : odd, kDistance));
    }
    return scattered<kMost, 2 * kDistance>(kept, combine, lanes);
  }
}

// Sums over a team's lanes and slots, with all values shuffled at every step. It has the shortest
// latency, and takes any team of at most kMost lanes.
template <int kMost, int kTotals, int kSlots>
NORMKERN_DEVICE Floats<kTotals> sum_side_by_side(const Floats<kTotals> (&of_slots)[kSlots],
                                                 int lanes) {
  Floats<kTotals> sums[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) sums[i] = of_slots[i];
#pragma unroll
  for (int distance = 1; distance < kMost && distance < lanes; distance *= 2) {
    const auto step = [&](float sum) { return Add{}(sum, __shfl_xor_sync(~0u, sum, distance)); };
#pragma unroll
    for (int i = 0; i < kSlots; ++i) sums[i] = map(step, sums[i]);
  }
  return in_pairs<kSlots>(sums, Add{});
}

// The same bits with far fewer shuffles. The team needs a lane for each value.
template <int kTotals, int kSlots>
NORMKERN_DEVICE Floats<kTotals> sum_scattered(const Floats<kTotals> (&of_slots)[kSlots],
                                              int lanes) {
  constexpr int kValues = kTotals * kSlots;
  Floats<kValues> all;
#pragma unroll
  for (int i = 0; i < kValues; ++i) all.at[i] = of_slots[i % kSlots].at[i / kSlots];
  const float own = across_lanes<kSlots>(scattered<kWarp>(all, Add{}, lanes), Add{});
  Floats<kTotals> totals;
#pragma unroll
  for (int i = 0; i < kTotals; ++i) {
    totals.at[i] = kTotals == 1 ? own : __shfl_sync(~0u, own, i * kSlots, kValues);
  }
  return totals;
}

// The totals of a team's lanes and slots, in each of those lanes.
template <class Tiles, int kTotals, int kSlots>
NORMKERN_DEVICE Floats<kTotals> within_warp(const Floats<kTotals> (&of_slots)[kSlots], Add) {
  constexpr int kValues = kTotals * kSlots;
  const int lanes = Tiles::lanes();
  if constexpr (kValues < 4 || !is_power_of_two(kValues) ||
                (kTotals == 1 && Tiles::kTeam != Team::kWarps)) {
    return sum_side_by_side<kWarp>(of_slots, lanes);
  } else {
    if (lanes < kValues) return sum_side_by_side<kValues / 2>(of_slots, lanes);
    return sum_scattered(of_slots, lanes);
  }
}

// A maximum does not depend on its order, so it takes the cheapest.
template <class Tiles, class T, int kSlots>
NORMKERN_DEVICE Floats<1> within_warp(const Peak<T> (&of_slots)[kSlots], Largest largest) {
  Floats<1> words[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) words[i] = {of_slots[i].word};
  const float own = Peak<T>{in_pairs<kSlots>(words, typename Peak<T>::Larger{}).at[0]}.value();
#if __CUDA_ARCH__ >= 800
  if (Tiles::lanes() == kWarp) {
    return {__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(own)))};
  }
#endif
  return {across_lanes<kWarp>(own, largest, Tiles::lanes())};
}

}  // namespace normkern
