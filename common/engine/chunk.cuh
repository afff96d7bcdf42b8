// A chunk as it lies in memory, and its conversions to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/engine/values.cuh"
#include "common/operand.h"

namespace normkern {

using Half = __half;
using BFloat = __nv_bfloat16;

// An element type that is read from the operand at run time. Its chunks are fp32. Rare mixtures
// of dtypes share one kernel through it.
struct Any {};

template <class T>
constexpr bool kIs16Bit = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

template <class T>
constexpr int kBitsOf = kIs16Bit<T> ? 16 : 32;

template <class T>
struct Chunk {
  static constexpr int kWords = kChunk * kBitsOf<T> / 32;
  uint32_t words[kWords];
};

// Calls `function` with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class Function>
NORMKERN_ANYWHERE auto with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kBFloat16) return function(BFloat{});
  return function(Half{});
}

// Whether a kernel compiled for `T` can take `operand`.
template <class T>
bool holds(const Operand& operand) {
  const auto same = [](auto type) { return std::is_same_v<decltype(type), T>; };
  return !operand || std::is_same_v<T, Any> || with_type(operand.dtype, same);
}

template <class To, class From>
NORMKERN_ANYWHERE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
NORMKERN_DEVICE Values unpack(const Chunk<T>& chunk) {
  Values values;
#pragma unroll
  for (int i = 0; i < Chunk<T>::kWords; ++i) {
    const uint32_t word = chunk.words[i];
    if constexpr (std::is_same_v<T, BFloat>) {
      values.at[2 * i] = __uint_as_float(word << 16);
      values.at[2 * i + 1] = __uint_as_float(word & 0xffff0000);
    } else if constexpr (std::is_same_v<T, Half>) {
      values.at[2 * i] = __low2float(bit_cast<__half2>(word));
      values.at[2 * i + 1] = __high2float(bit_cast<__half2>(word));
    } else {
      values.at[i] = __uint_as_float(word);
    }
  }
  return values;
}

// The same values, as the chunk of a kernel that was not compiled for their type.
NORMKERN_DEVICE Chunk<Any> as_any(const Values& values) { return bit_cast<Chunk<Any>>(values); }

// Rounds to `T`, or to `dtype` where `T` is Any.
template <class T>
NORMKERN_DEVICE Chunk<T> pack(const Values& values, DType dtype = DType::kFloat32) {
  if constexpr (std::is_same_v<T, Any>) {
    return with_type(dtype,
                     [&](auto type) { return as_any(unpack(pack<decltype(type)>(values))); });
  } else if constexpr (std::is_same_v<T, float>) {
    return bit_cast<Chunk<float>>(values);
  } else {
    Chunk<T> chunk;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      const float low = values.at[2 * i], high = values.at[2 * i + 1];
      chunk.words[i] = std::is_same_v<T, Half>
                           ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                           : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
    return chunk;
  }
}

// The same for a result that is packed already, which costs nothing if the type is the same.
template <class T, class From>
NORMKERN_DEVICE Chunk<T> pack(const Chunk<From>& chunk, DType dtype = DType::kFloat32) {
  if constexpr (std::is_same_v<T, From> && !std::is_same_v<T, Any>) {
    return chunk;
  } else {
    return pack<T>(unpack(chunk), dtype);
  }
}

template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;

// T(a * b). A 16-bit product is exact in fp32, so the packed instruction gives the same bits.
template <class T>
NORMKERN_DEVICE Chunk<T> operator*(Chunk<T> a, const Chunk<T>& b) {
  if constexpr (kIs16Bit<T>) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      a.words[i] = bit_cast<uint32_t>(
          __hmul2_rn(bit_cast<PairOf<T>>(a.words[i]), bit_cast<PairOf<T>>(b.words[i])));
    }
    return a;
  } else {
    return bit_cast<Chunk<T>>(unpack(a) * unpack(b));
  }
}

// T(a + b). fp32 has so many more bits than a 16-bit T that rounding to it first changes nothing.
template <class T>
NORMKERN_DEVICE Chunk<T> operator+(Chunk<T> a, const Chunk<T>& b) {
  if constexpr (kIs16Bit<T>) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      a.words[i] = bit_cast<uint32_t>(
          __hadd2_rn(bit_cast<PairOf<T>>(a.words[i]), bit_cast<PairOf<T>>(b.words[i])));
    }
    return a;
  } else {
    return bit_cast<Chunk<T>>(unpack(a) + unpack(b));
  }
}

template <class T>
NORMKERN_DEVICE Values round_to(const Values& values, DType dtype) {
  return unpack(pack<T>(values, dtype));
}

}  // namespace normkern
