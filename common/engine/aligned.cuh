// Access to rows that start on 16-byte boundaries and consist of whole chunks.
#pragma once

#include "common/engine/chunk.cuh"
#include "common/engine/grid.cuh"

namespace normkern {

template <class T>
NORMKERN_DEVICE int bytes_before(int column) {
  return kBitsOf<T> < 8 ? column >> 1 : column * (kBitsOf<T> / 8);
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
  // Zeroes the columns at and past `width`.
  template <class T>
  static NORMKERN_DEVICE Chunk<T> trim(const Chunk<T>& chunk, Slot slot, int width) {
    return slot.column < width ? chunk : Chunk<T>{};
  }

  template <class T>
  static NORMKERN_DEVICE Chunk<T> load(Span span, Slot slot) {
    Vectors<T> vectors{};
    if (slot.column < span.width) {
#if NK_HINT
      if constexpr (sizeof(vectors) == 16) if (span.once) {
        uint4 v; const void* p = span.data + bytes_before<T>(slot.column);
        if (NK_HINT == 1) asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x),"=r"(v.y),"=r"(v.z),"=r"(v.w) : "l"(p));
        if (NK_HINT == 2) asm volatile("ld.global.cg.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x),"=r"(v.y),"=r"(v.z),"=r"(v.w) : "l"(p));
        if (NK_HINT == 3) v = __ldcs((const uint4*)p);
        vectors = bit_cast<Vectors<T>>(v);
      }
      if (sizeof(vectors) != 16 || !span.once)
#endif
      vectors = *reinterpret_cast<const Vectors<T>*>(span.data + bytes_before<T>(slot.column));
    }
    return bit_cast<Chunk<T>>(vectors);
  }

  template <class T, class Tiles, class Source>
  static NORMKERN_DEVICE void store(Span span, int first_column, Source source) {
#pragma unroll
    for (int index = 0; index < Tiles::kSlots; ++index) {
      const Slot slot = Tiles::slot(first_column, index);
      const Chunk<T> chunk = source(slot);
#if NK_SWAP
      if constexpr (sizeof(chunk) == 32) {
        const bool odd = threadIdx.x & 1;
        Vector<4> a, b;
        for (int i = 0; i < 4; ++i) {
          const uint32_t got = __shfl_xor_sync(~0u, odd ? chunk.words[i] : chunk.words[4 + i], 1);
          a.words[i] = odd ? got : chunk.words[i];
          b.words[i] = odd ? chunk.words[4 + i] : got;
        }
        const int even = slot.column - odd * kChunk;
        char* p = span.data + 4 * even + 16 * odd;
        if (even < span.width) *reinterpret_cast<Vector<4>*>(p) = a;
        if (even + kChunk < span.width) *reinterpret_cast<Vector<4>*>(p + 32) = b;
        continue;
      }
#endif
      if (slot.column < span.width) store_whole(span.data + bytes_before<T>(slot.column), chunk);
    }
  }
};

}  // namespace normkern
