// Access to rows of any width at any address.
//
// A thread has the same columns as it would in an aligned row, which keeps the results the same.
#pragma once

#include "common/engine/aligned.cuh"

namespace normkern {

// A 16-bit chunk that may start in the middle of a word. It is shifted when it is first used, so
// that nothing waits for one load before the next is issued.
template <class T>
struct Skewed {
  uint32_t words[Chunk<T>::kWords + 1];
  unsigned bits;

  NORMKERN_DEVICE operator Chunk<T>() const {
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      chunk.words[i] = kIs16Bit<T> ? __funnelshift_r(words[i], words[i + 1], bits) : words[i];
    }
    return chunk;
  }
};

template <class T>
NORMKERN_DEVICE Values unpack(const Skewed<T>& chunk) {
  return unpack(Chunk<T>(chunk));
}

template <class T, class From>
NORMKERN_DEVICE Chunk<T> pack(const Skewed<From>& chunk, DType dtype = DType::kFloat32) {
  return pack<T>(Chunk<From>(chunk), dtype);
}

struct Ragged {
  // Stores pass through shared memory, and that limits the size of a block.
  static constexpr int kThreads = 512;

  // For each thread: its chunks in fp32 or 16 bits, and room to keep teams on different banks.
  template <int kSlots>
  static constexpr int kStagingBytes = (kSlots == 1 ? 32 : 64) + 16;

  template <class T>
  static NORMKERN_DEVICE Chunk<T> trim(Chunk<T> chunk, Slot slot, int width) {
    const int live_bits = (width - slot.column) * kBitsOf<T>;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      chunk.words[i] &= __funnelshift_lc(~0u, 0, max(live_bits - 32 * i, 0));
    }
    return chunk;
  }

  template <class T>
  static NORMKERN_DEVICE Peak<T> live_peak(const Chunk<T>& chunk, Slot slot, int width) {
    return peak_of(trim(chunk, slot, width));
  }

  // Word by word. Neighbouring lanes share the cache lines, so DRAM is still read once.
  template <class T>
  static NORMKERN_DEVICE Skewed<T> load(Span span, Slot slot) {
    constexpr int kWords = Chunk<T>::kWords;
    const int skew = kIs16Bit<T> ? reinterpret_cast<uintptr_t>(span.data) & 2 : 0;
    const char* const first = address_of<T>(span, slot) - skew;
    const auto* const words = reinterpret_cast<const uint32_t*>(first);

    Skewed<T> chunk{{}, 8u * skew};
    const int left = span.width - slot.first_column() - slot.offset;
    const bool whole = left >= kChunk;
    if (whole && reinterpret_cast<uintptr_t>(span.data) % 16 == 0) {
      // As a weight usually is. Vectors take a fifth of the words' time in L1.
      const auto vectors = *reinterpret_cast<const Vectors<T>*>(first);
      memcpy(chunk.words, &vectors, sizeof(vectors));
    } else if (whole) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) chunk.words[i] = words[i];
      if (skew != 0) chunk.words[kWords] = *reinterpret_cast<const uint16_t*>(words + kWords);
    } else if (left > 0) {
      const int bytes = skew + bytes_before<T>(left);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if (4 * i + 4 <= bytes) chunk.words[i] = words[i];
        if (kIs16Bit<T> && 4 * i + 2 == bytes) {
          chunk.words[i] = *reinterpret_cast<const uint16_t*>(words + i);
        }
      }
    }
    return chunk;
  }

  // Small stores to global memory are slow. So the lanes lay their run of the row out in shared
  // memory, and write it from there in aligned vectors, with single elements only at its two ends.
  template <class T, class Tiles, class Source>
  static NORMKERN_DEVICE void store(Span span, int first_column, Source source) {
    constexpr int kThreadBytes = Tiles::kSlots * sizeof(Chunk<T>);
    static_assert(kThreadBytes + 16 <= kStagingBytes<Tiles::kSlots>);
    const int lane = team_lane(), lanes = Tiles::lanes();
    const int first_thread = threadIdx.y * blockDim.x + threadIdx.x - lane;
    char* const staged = dynamic_shared_memory() + first_thread * kStagingBytes<Tiles::kSlots>;

    __syncwarp();  // An earlier store may still be reading.
#pragma unroll
    for (int index = 0; index < Tiles::kSlots; ++index) {
      store_whole(staged + (index * lanes + lane) * sizeof(Chunk<T>),
                  source(Tiles::slot(first_column, index)));
    }
    __syncwarp();

    const int run_start = first_column - lane * kChunk;
    char* const run = in_global_memory(span.data) + bytes_before<T>(run_start);
    const int bytes = min(bytes_before<T>(max(span.width - run_start, 0)), lanes * kThreadBytes);
    const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(run) % 16), bytes);
    const int middle = (bytes - head) & ~15;

    // Half-filled sectors are slow, so the first lane takes the first vector that starts a sector.
    constexpr int kRounds = ceil_div(kThreadBytes, 16);
    const int turn = reinterpret_cast<uintptr_t>(run + head) & 16;
#pragma unroll
    for (int index = 0; index < kRounds; ++index) {
      int offset = turn + 16 * (index * lanes + lane);
      if (index == kRounds - 1 && offset == 16 * kRounds * lanes) offset = 0;
      if (offset < middle) {
        const auto* const words = reinterpret_cast<const uint32_t*>(staged + (head & ~3) + offset);
        Vector<4> vector;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          vector.words[i] =
              kBitsOf<T> < 32 ? __funnelshift_r(words[i], words[i + 1], 8 * head) : words[i];
        }
        *reinterpret_cast<Vector<4>*>(run + head + offset) = vector;
      }
    }

    using Element = std::conditional_t<kBitsOf<T> == 32, uint32_t,
                                       std::conditional_t<kBitsOf<T> == 16, uint16_t, uint8_t>>;
    constexpr int kSize = sizeof(Element);
#pragma unroll 1
    for (int end = lane * kSize; end < bytes - middle; end += lanes * kSize) {
      const int offset = end < head ? end : end + middle;
      *reinterpret_cast<Element*>(run + offset) =
          *reinterpret_cast<const Element*>(staged + offset);
    }
  }
};

}  // namespace normkern
