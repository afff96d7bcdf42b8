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

  static PairLayout adjacent(int64_t step = 1) { return {2 * step, 0, step}; }
  static PairLayout halves(int width, int64_t step = 1) { return {step, 0, width / 2 * step}; }
  static PairLayout one_for_both(int64_t step) { return {step, 0, 0}; }

  // Whether four pairs are two runs of four elements, or lie within one run of eight.
  bool has_runs() const {
    return stride == 1 ? (first | second) % kPairs == 0 : stride == 2 && (first | second) <= 1;
  }
};

// A layout that `has_runs`, as two loads of four elements. That serves every kind without a branch.
struct Runs {
  int stride, starts[2];
  bool is_odd[2];  // At a stride of 2: whether each member has the odd columns.

  explicit Runs(const PairLayout& layout)
      : stride(layout.stride),
        starts{stride == 1 ? static_cast<int>(layout.first) : 0,
               stride == 1 ? static_cast<int>(layout.second) : kPairs},
        is_odd{layout.first == 1, layout.second == 1} {}
};

template <class T>
struct TwoRuns {
  using Run = Vector<Chunk<T>::kWords / 2>;
  Run first, second;
};

// As they lie in memory. `arranged` sorts them later, so that no load waits for another.
template <class T>
NORMKERN_DEVICE Chunk<T> load_runs(const T* row, unsigned first, unsigned second) {
  using Run = typename TwoRuns<T>::Run;
  const TwoRuns<T> runs{*reinterpret_cast<const Run*>(row + first),
                        *reinterpret_cast<const Run*>(row + second)};
  return bit_cast<Chunk<T>>(runs);
}

template <class T>
NORMKERN_DEVICE Chunk<T> load_pairs(const T* row, const Runs& runs, int pair) {
  return load_runs(row, pair * runs.stride + runs.starts[0], pair * runs.stride + runs.starts[1]);
}

// The even or the odd 16-bit elements of two words.
NORMKERN_DEVICE uint32_t alternate(uint32_t low, uint32_t high, bool odd) {
  return __byte_perm(low, high, odd ? 0x7632 : 0x5410);
}

// The four first members, and then the four second ones.
template <class T>
NORMKERN_DEVICE Chunk<T> arranged(const Chunk<T>& loaded, const Runs& runs) {
  if (runs.stride == 1) return loaded;
  constexpr int kHalf = Chunk<T>::kWords / 2;
  Chunk<T> sorted;
#pragma unroll
  for (int i = 0; i < 2 * kHalf; ++i) {
    const uint32_t low = loaded.words[i % kHalf * 2], high = loaded.words[i % kHalf * 2 + 1];
    const bool odd = runs.is_odd[i / kHalf];
    sorted.words[i] = kIs16Bit<T> ? alternate(low, high, odd) : odd ? high : low;
  }
  return sorted;
}

// From the order that `arranged` gives to that of adjacent columns.
template <class T>
NORMKERN_DEVICE Chunk<T> interleaved(const Chunk<T>& members) {
  constexpr int kHalf = Chunk<T>::kWords / 2;
  Chunk<T> columns;
#pragma unroll
  for (int i = 0; i < 2 * kHalf; ++i) {
    const uint32_t first = members.words[i / 2], second = members.words[kHalf + i / 2];
    columns.words[i] = kIs16Bit<T> ? alternate(first, second, i % 2) : i % 2 ? second : first;
  }
  return columns;
}

// Takes the order that `arranged` gives, for a layout of halves or of adjacent columns.
template <class T>
NORMKERN_DEVICE void store_pairs(T* row, const Runs& runs, unsigned pair, const Chunk<T>& members) {
  if (runs.stride == 1) {
    using Run = typename TwoRuns<T>::Run;
    const auto [first, second] = bit_cast<TwoRuns<T>>(members);
    *reinterpret_cast<Run*>(row + pair) = first;
    *reinterpret_cast<Run*>(row + (pair + runs.starts[1])) = second;
  } else {
    store_whole(reinterpret_cast<char*>(row + 2 * pair), interleaved(members));
  }
}

}  // namespace normkern
