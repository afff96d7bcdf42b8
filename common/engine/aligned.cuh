// Access to rows that start on 16-byte boundaries and consist of whole chunks.
#pragma once

#include "common/engine/grid.cuh"
#include "common/engine/peak.cuh"

namespace normkern {

template <class T>
NORMKERN_DEVICE int bytes_before(int column) {
  return kBitsOf<T> < 8 ? column >> 1 : column * (kBitsOf<T> / 8);
}

template <class T>
NORMKERN_DEVICE char* address_of(Span span, Slot slot) {
  // Unsigned, which spares an instruction and a register for its upper half.
  const unsigned first = bytes_before<T>(slot.first_column());
  return in_global_memory(span.data) + first + bytes_before<T>(slot.offset);
}

// Words that move with one instruction.
template <int kWords>
struct alignas(4 * kWords) Vector {
  uint32_t words[kWords];
};

// A chunk as the fewest vectors: two for fp32, one otherwise.
template <class T>
struct Vectors {
  static constexpr int kWords = Chunk<T>::kWords < 4 ? Chunk<T>::kWords : 4;
  Vector<kWords> at[Chunk<T>::kWords / kWords];
};

template <class T>
NORMKERN_DEVICE void store_whole(char* address, const Chunk<T>& chunk) {
  *reinterpret_cast<Vectors<T>*>(address) = bit_cast<Vectors<T>>(chunk);
}

struct Aligned {
  static constexpr int kThreads = kMaxThreads;

  template <int kSlots>
  static constexpr int kStagingBytes = 0;

  // Zeroes the columns at and past `width`.
  template <class T>
  static NORMKERN_DEVICE Chunk<T> trim(const Chunk<T>& chunk, Slot slot, int width) {
    return slot.lies_within(width) ? chunk : Chunk<T>{};
  }

  template <class T>
  static NORMKERN_DEVICE Peak<T> live_peak(const Chunk<T>& chunk, Slot slot, int width) {
    return slot.lies_within(width) ? peak_of(chunk) : Peak<T>{};
  }

  template <class T>
  static NORMKERN_DEVICE Chunk<T> load(Span span, Slot slot) {
    Vectors<T> vectors{};
    if (slot.lies_within(span.width)) {
      vectors = *reinterpret_cast<const Vectors<T>*>(address_of<T>(span, slot));
    }
    return bit_cast<Chunk<T>>(vectors);
  }

  template <class T, class Tiles, class Source>
  static NORMKERN_DEVICE void store(Span span, int first_column, Source source) {
#pragma unroll
    for (int index = 0; index < Tiles::kSlots; ++index) {
      const Slot slot = Tiles::slot(first_column, index);
      const Chunk<T> chunk = source(slot);
      if constexpr (kBitsOf<T> == 32) {
        store_in_pairs(span, slot, bit_cast<Vectors<float>>(chunk));
      } else if (slot.lies_within(span.width)) {
        store_whole(address_of<T>(span, slot), chunk);
      }
    }
  }

 private:
  // An fp32 chunk takes two stores, and half-filled sectors are slow. So neighbouring lanes trade
  // halves, and write first the one's chunk together and then the other's.
  static NORMKERN_DEVICE void store_in_pairs(Span span, Slot slot, Vectors<float> halves) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t &low = halves.at[0].words[i], &high = halves.at[1].words[i];
      const uint32_t traded = __shfl_xor_sync(~0u, odd ? low : high, 1);
      low = odd ? traded : low;
      high = odd ? high : traded;
    }
    auto* const place = reinterpret_cast<Vector<4>*>(address_of<float>(span, slot)) - odd;
    if (slot.lies_within(span.width + odd * kChunk)) place[0] = halves.at[0];
    if (slot.lies_within(span.width + odd * kChunk - kChunk)) place[2] = halves.at[1];
  }
};

}  // namespace normkern
