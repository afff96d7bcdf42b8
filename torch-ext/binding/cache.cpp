#include "cache/cache.h"

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/operator.h"

namespace normkern {
namespace {

HeadStates states_of(const View& view) {
  // A dimension of one element may have any stride, which must not make it look misaligned.
  const auto stride = [&](int dim) { return view.size(dim) == 1 ? 0 : view.stride_bytes(dim); };
  return {view.data, stride(0), stride(1), stride(2), view.stride_bytes(3)};
}

CacheWrite checked(const View& cache, const View& token, const View& position) {
  check_device(cache, position);
  check_device(token, position);
  check_dtype(token, token, Dtypes::kAnyFloat);
  check_dtype(cache, token, Dtypes::kSame);
  if (cache.rank != 4 || cache.size(2) == 0) {
    refuse(cache.name, "must have shape [batch, heads, capacity, width], not " + shape_of(cache));
  }
  if (token.rank != 4 || token.size(0) != cache.size(0) || token.size(1) != cache.size(1) ||
      token.size(2) != 1 || token.size(3) != cache.size(3)) {
    refuse(token.name, "must have the shape of one token of its cache, not " + shape_of(token));
  }
  return {states_of(cache),
          states_of(token),
          cache.size(0),
          cache.size(1),
          cache.size(2),
          cache.size(3),
          static_cast<int>(cache.element_bytes)};
}

void write_token(Tensor keys_tensor, Tensor values_tensor, Tensor key_tensor, Tensor value_tensor,
                 Tensor position_tensor, int64_t first) {
  const View keys("keys", keys_tensor), values("values", values_tensor);
  const View key("key", key_tensor), value("value", value_tensor);
  const View position("position", position_tensor);
  if (position.dtype != aoti_torch_dtype_int64()) refuse(position.name, "must have dtype int64");
  if (position.rank != 1 || position.width != 1) refuse(position.name, "must have shape [1]");
  const CacheWrite k = checked(keys, key, position), v = checked(values, value, position);
  check_writes({keys, values}, {}, {key, value, position});
  Layout(keys).on_device([&](Stream stream) {
    write_cache(k, v, reinterpret_cast<const int64_t*>(position.data), first, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&write_token>(library, "write_cache");
}

}  // namespace normkern
