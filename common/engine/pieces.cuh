// Access to chunks that lie apart, for the kernels whose work is not made of rows.
#pragma once

#include "common/engine/aligned.cuh"

namespace normkern {

// Up to a chunk of neighbouring elements. There are none if `count` is not positive.
template <class T>
struct Piece {
  T* data;
  int count;
};

template <class T, int kCount>
struct Chunks {
  Chunk<T> at[kCount];
};

template <class T>
struct Elements {
  T at[kChunk];
};

// `piece(i)` locates each. With `has_vectors` each is a whole aligned chunk, or empty.
template <class T, int kCount, class Locate>
NORMKERN_DEVICE Chunks<T, kCount> load_pieces(bool has_vectors, Locate piece) {
  Chunks<T, kCount> chunks;
  if (__builtin_expect(has_vectors, true)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Vectors<T> vectors{};
      if (piece(i).count > 0) vectors = *reinterpret_cast<const Vectors<T>*>(piece(i).data);
      chunks.at[i] = bit_cast<Chunk<T>>(vectors);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Elements<T> elements;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        elements.at[j] = j < piece(i).count ? piece(i).data[j] : T(0.0f);
      }
      chunks.at[i] = bit_cast<Chunk<T>>(elements);
    }
  }
  return chunks;
}

// The compiler may split an assignment into stores of one word, and partly filled sectors are slow.
template <class T>
NORMKERN_DEVICE void store_vectors(T* to, const Chunk<T>& chunk) {
#pragma unroll
  for (int i = 0; i < Chunk<T>::kWords; i += 4) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + 4 * i / sizeof(T)),
                 "r"(chunk.words[i]), "r"(chunk.words[i + 1]), "r"(chunk.words[i + 2]),
                 "r"(chunk.words[i + 3])
                 : "memory");
  }
}

template <class T>
NORMKERN_DEVICE void store_piece(bool has_vectors, Piece<T> piece, const Chunk<T>& chunk) {
  if (__builtin_expect(has_vectors, true)) {
    if (piece.count > 0) store_vectors(piece.data, chunk);
    return;
  }
  const auto elements = bit_cast<Elements<T>>(chunk);
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    if (j < piece.count) piece.data[j] = elements.at[j];
  }
}

// Element `index(i)` of a dense parameter, or `absent` if it has none there.
template <int kCount, class Index>
NORMKERN_DEVICE Floats<kCount> gather(const Operand& parameter, float absent, Index index) {
  return with_type(parameter.dtype, [&](auto type) {
    const auto* const elements = reinterpret_cast<const decltype(type)*>(parameter.data);
    Floats<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.at[i] = index(i) < parameter.width ? static_cast<float>(elements[index(i)]) : absent;
    }
    return values;
  });
}

// A value for each element of a chunk, from one for all of them or for each.
NORMKERN_DEVICE Values spread(const Values& values) { return values; }
NORMKERN_DEVICE Values spread(const Floats<1>& value) {
  return map([&](float) { return value.at[0]; }, Values{});
}

// Zeroes the values from `count` on.
NORMKERN_DEVICE Values first_of(Values values, int count) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values.at[i] = i < count ? values.at[i] : 0.0f;
  return values;
}

}  // namespace normkern
