// Access to rows of any width at any address.
//
// A thread has the same columns as it would in an aligned row, which keeps the results the same.
// Memory is still touched in aligned vectors, and the bytes are shifted in registers.
#pragma once

#include "common/engine/aligned.cuh"

#ifndef NK_PIECE
#define NK_PIECE 4
#endif

namespace normkern {

// Moves `bytes`, fewer than kLimit words' worth, towards the start of `words`.
template <int kLimit, int kWords>
NORMKERN_DEVICE void shift_down(uint32_t (&words)[kWords], int bytes) {
#pragma unroll
  for (int step = kLimit / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i + step < kWords; ++i) words[i] = bytes & 4 * step ? words[i + step] : words[i];
  }
#pragma unroll
  for (int i = 0; i + 1 < kWords; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * bytes);
}

// The same, towards the end.
template <int kLimit, int kWords>
NORMKERN_DEVICE void shift_up(uint32_t (&words)[kWords], int bytes) {
#pragma unroll
  for (int step = kLimit / 2; step > 0; step /= 2) {
#pragma unroll
    for (int i = kWords - 1; i >= step; --i) words[i] = bytes & 4 * step ? words[i - step] : words[i];
  }
#pragma unroll
  for (int i = kWords - 1; i > 0; --i) words[i] = __funnelshift_l(words[i - 1], words[i], 8 * bytes);
}

// Stores those of the kBytes at kOffset that `mask` has a bit for, in the fewest aligned pieces.
template <class T, int kOffset, int kBytes>
NORMKERN_DEVICE void store_masked(char* address, const Chunk<T>& chunk, uint32_t mask) {
  constexpr uint32_t kAll = (uint64_t{1} << kBytes) - 1 << kOffset;
  bool whole = false;
  if constexpr (kBytes < sizeof(chunk)) {
    whole = (mask & kAll) == kAll;
    using Small = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
    using Piece = std::conditional_t<(kBytes < 4), Small, Vector<(kBytes + 3) / 4>>;
    Piece piece;
    memcpy(&piece, reinterpret_cast<const char*>(&chunk) + kOffset, kBytes);
    if (whole) *reinterpret_cast<Piece*>(address + kOffset) = piece;
  }
  if constexpr (kBytes > 1 && 8 * kBytes > kBitsOf<T>) {
    if (whole) mask = 0;
    store_masked<T, kOffset, kBytes / 2>(address, chunk, mask);
    store_masked<T, kOffset + kBytes / 2, kBytes / 2>(address, chunk, mask);
  }
}

// Stores bytes [begin, end) of a chunk. Not inlined, as only the ends of a warp's run need it.
template <class T>
__device__ __noinline__ void store_part(char* address, Chunk<T> chunk, int begin, int end) {
  store_masked<T, 0, sizeof(chunk)>(address, chunk, (uint64_t{1} << end) - (uint64_t{1} << begin));
}

struct Ragged {
  template <class T>
  static NORMKERN_DEVICE Chunk<T> trim(Chunk<T> chunk, Slot slot, int width) {
    const int live_bits = (width - slot.column) * kBitsOf<T>;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      chunk.words[i] &= __funnelshift_lc(~0u, 0, max(live_bits - 32 * i, 0));
    }
    return chunk;
  }

  // Reads only vectors that hold a byte of the row, so never from a page that the row is not on.
  template <class T>
  static NORMKERN_DEVICE Chunk<T> load(Span span, Slot slot) {
    constexpr int kStep = NK_PIECE;
    constexpr int kWords = Chunk<T>::kWords;
    const int skew = reinterpret_cast<uintptr_t>(span.data) % (4 * kStep);
    const char* first = span.data - skew + bytes_before<T>(slot.column);
    const int live = min(span.width - slot.column, kChunk);
    const int needed = live > 0 ? skew + bytes_before<T>(live) : 0;

    uint32_t words[kWords + kStep];
#pragma unroll
    for (int i = 0; i <= kWords; i += kStep) {
      Vector<kStep> vector{};
      if (4 * i < needed) vector = *reinterpret_cast<const Vector<kStep>*>(first + 4 * i);
      memcpy(words + i, &vector, sizeof(vector));
    }
    shift_down<kStep>(words, skew & -(kBitsOf<T> / 8));
    Chunk<T> chunk;
    memcpy(&chunk, words, sizeof(chunk));
    return trim(chunk, slot, span.width);
  }

  // Each lane completes an aligned vector with the last bytes of its left neighbour's chunk.
  template <class T, class Tiles, class Source>
  static NORMKERN_DEVICE void store(Span span, int first_column, Source source) {
    constexpr int kWords = Chunk<T>::kWords;
    constexpr int kBytes = sizeof(Chunk<T>);
    constexpr int kSlots = Tiles::kSlots;
    const int skew = reinterpret_cast<uintptr_t>(span.data) % kBytes;
    const int run_start = first_column - team_lane() * kChunk;
    const int run_begin = bytes_before<T>(run_start);
    const int run_end = bytes_before<T>(min(Tiles::slot(run_start, kSlots).column, span.width));
    const bool last_lane = team_lane() == Tiles::lanes() - 1;

    Chunk<T> previous{};
#pragma unroll
    for (int index = 0; index <= kSlots; ++index) {  // One more, for what the last lane has left.
      const Slot slot = Tiles::slot(first_column, index);
      Chunk<T> chunk{};
      if (index < kSlots) chunk = source(slot);

      uint32_t words[2 * kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const uint32_t passed_on = last_lane ? previous.words[i] : chunk.words[i];
        words[i] = __shfl_sync(~0u, passed_on, team_lane() + Tiles::lanes() - 1, Tiles::lanes());
        words[kWords + i] = chunk.words[i];
      }
      previous = chunk;
      shift_up<kWords>(words, skew & -ceil_div(kBitsOf<T>, 8));
      memcpy(&chunk, words + kWords, kBytes);

      const int offset = bytes_before<T>(slot.column) - skew;
      const int begin = max(run_begin - offset, 0), end = min(run_end - offset, kBytes);
      if (end - begin == kBytes) {
        store_whole(span.data + offset, chunk);
      } else if (begin < end) {
        store_part(span.data + offset, chunk, begin, end);
      }
    }
  }
};

}  // namespace normkern
