// A chunk whose type is known only at run time. It is converted when it is first used, so that
// nothing waits for one load before the next is issued.
#pragma once

#include "common/engine/ragged.cuh"

namespace normkern {

class Untyped {
 public:
  Untyped() = default;

  template <class Access>
  NORMKERN_DEVICE Untyped(Access, Span span, Slot slot, DType dtype) : raw_{}, dtype_(dtype) {
    if (dtype == DType::kFloat32) {
      keep(Access::template load<float>(span, slot));
    } else {
      keep(Access::template load<Half>(span, slot));
    }
  }

  NORMKERN_DEVICE operator Chunk<Any>() const {
    return with_type(dtype_, [&](auto type) {
      Skewed<decltype(type)> typed;
      memcpy(typed.words, raw_.words, sizeof(typed.words));
      typed.bits = raw_.bits;
      return as_any(unpack(typed));
    });
  }

 private:
  template <template <class> class Loaded, class T>
  NORMKERN_DEVICE void keep(const Loaded<T>& chunk) {
    memcpy(raw_.words, chunk.words, sizeof(chunk.words));
    if constexpr (std::is_same_v<Loaded<T>, Skewed<T>>) raw_.bits = chunk.bits;
  }

  Skewed<float> raw_;
  DType dtype_;
};

NORMKERN_DEVICE Values unpack(const Untyped& chunk) { return unpack(Chunk<Any>(chunk)); }

template <class T>
NORMKERN_DEVICE Chunk<T> pack(const Untyped& chunk, DType dtype = DType::kFloat32) {
  return pack<T>(Chunk<Any>(chunk), dtype);
}

}  // namespace normkern
