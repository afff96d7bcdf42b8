// Where the two members of a pair lie, and moving four pairs at a time.
//
// Every pairing and every kind of table is one `PairLayout`, so they all share the kernels.
#pragma once

#include "common/engine/aligned.cuh"

namespace normkern {

constexpr int kPairs = kChunk / 2;  // In a slot.

// The members of pair p lie at `p * stride + first` and `p * stride + second`, in elements.
struct PairLayout {
  int64_t stride, first, second;

  static NORMKERN_ANYWHERE PairLayout adjacent(int64_t step = 1) { return {2 * step, 0, step}; }
  static PairLayout halves(int width, int64_t step = 1) { return {step, 0, width / 2 * step}; }
  static PairLayout one_for_both(int64_t step) { return {step, 0, 0}; }

  // Whether four pairs are two runs of four elements, or lie within one run of eight.
  bool has_runs() const {
    return stride == 1 ? (first | second) % kPairs == 0 : stride == 2 && (first | second) <= 1;
  }
};

template <class T>
struct Runs {
  Vector<Chunk<T>::kWords / 2> first, second;
};

// Four pairs as they lie in memory. `arranged` sorts them later, so that no load waits for another.
template <class T>
NORMKERN_DEVICE Chunk<T> load_pairs(const T* row, const PairLayout& layout, int pair) {
  if (layout.stride != 1) {
    return bit_cast<Chunk<T>>(*reinterpret_cast<const Vectors<T>*>(row + 2 * pair));
  }
  const auto run = [&](int offset) {
    return *reinterpret_cast<const decltype(Runs<T>::first)*>(row + (pair + offset));
  };
  return bit_cast<Chunk<T>>(Runs<T>{run(layout.first), run(layout.second)});
}

// The four first members, and then the four second ones.
template <class T>
NORMKERN_DEVICE Values arranged(const Chunk<T>& loaded, const PairLayout& layout) {
  const Values values = unpack(loaded);
  if (layout.stride == 1) return values;
  Values sorted;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    sorted.at[i] = layout.first ? values.at[2 * i + 1] : values.at[2 * i];
    sorted.at[kPairs + i] = layout.second ? values.at[2 * i + 1] : values.at[2 * i];
  }
  return sorted;
}

// Takes values in the order that `arranged` gives, for a layout of halves or of adjacent columns.
template <class T>
NORMKERN_DEVICE void store_pairs(T* row, const PairLayout& layout, int pair, const Values& values) {
  if (layout.stride == 1) {
    const auto runs = bit_cast<Runs<T>>(pack<T>(values));
    using Run = decltype(Runs<T>::first);
    *reinterpret_cast<Run*>(row + pair) = runs.first;
    *reinterpret_cast<Run*>(row + (pair + static_cast<int>(layout.second))) = runs.second;
  } else {
    Values interleaved;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) interleaved.at[i] = values.at[i / 2 + i % 2 * kPairs];
    store_whole(reinterpret_cast<char*>(row + 2 * pair), pack<T>(interleaved));
  }
}

}  // namespace normkern
