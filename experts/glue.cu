// The steps around the products. In each, a thread has one chunk of one row.
#include "common/engine/launch.cuh"
#include "experts/rows.cuh"

namespace normkern {
namespace {

constexpr int kThreads = 128;
constexpr int kChoicesAtOnce = 8;

struct ChunkPlace {
  int row, column;

  NORMKERN_DEVICE explicit ChunkPlace(int width) {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x, chunks = ceil_div(width, kChunk);
    row = index / chunks, column = index % chunks * kChunk;
  }
};

template <class... Parameters, class... Arguments>
void launch_on_chunks(void (*kernel)(Parameters...), int64_t rows, int width, Stream stream,
                      const Arguments&... arguments) {
  const int64_t blocks = ceil_div(rows * ceil_div(width, kChunk), kThreads);
  Launcher::on(stream).kernel(kernel, dim3(blocks), dim3(kThreads), 1, 0, arguments...);
}

template <class T>
NORMKERN_DEVICE bool is_vector(const char* address, int count) {
  return kIs16Bit<T> && count >= kChunk && reinterpret_cast<intptr_t>(address) % 16 == 0;
}

// `count` values are left in the row.
template <class T>
NORMKERN_DEVICE Chunk<T> load_chunk(const char* data, int64_t index, int count, DType dtype) {
  if constexpr (kIs16Bit<T>) {
    const char* const address = data + 2 * index;
    if (is_vector<T>(address, count))
      return bit_cast<Chunk<T>>(uint4(*reinterpret_cast<const uint4*>(address)));
  }
  Values values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values.at[i] = i < count ? read(data, index + i, dtype) : 0.0f;
  return pack<T>(values);
}

template <class T>
NORMKERN_DEVICE void store_chunk(char* data, int64_t index, int count, DType dtype,
                                 const Values& values) {
  if constexpr (kIs16Bit<T>) {
    char* const address = data + 2 * index;
    if (is_vector<T>(address, count)) {
      *reinterpret_cast<uint4*>(address) = bit_cast<uint4>(pack<T>(values));
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) write(data, index + i, dtype, values.at[i]);
  }
}

// Of a whole chunk of grouped_mm's products.
NORMKERN_DEVICE Values with_bias(const Chunk<BFloat>& products, const Stack& stack, int expert,
                                 int row) {
  if (!stack.bias) return unpack(products);
  if (stack.bias_dtype == DType::kBFloat16 && stack.bias_row_stride == 1) {
    const int64_t place = expert * stack.bias_expert_stride + row;
    return unpack(products + load_chunk<BFloat>(stack.bias, place, kChunk, DType::kBFloat16));
  }
  Values bias;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) bias.at[i] = bias_of(stack, expert, row + i);
  return with_bias(products, bias);
}

// With `kIsSorted` the rows are grouped_mm's: they lie at `places`, and still lack their bias.
template <class T, bool kIsSorted>
__global__ void __launch_bounds__(kThreads, 4)
    combine_kernel(const __grid_constant__ Projection down, const int* places, char* out,
                   int64_t stride) {
  const Routing& routing = down.routing;
  const int width = down.output_width();
  const auto [token, column] = ChunkPlace(width);
  const DType dtype = down.dtype();
  if (token >= routing.tokens) return wait_for_previous_kernel();

  Values total = {};
  for (int first = 0; first == 0 || first < routing.choices; first += kChoicesAtOnce) {
    // An earlier launch of this call has waited for the routing, so only the rows are still due.
    int experts[kChoicesAtOnce];
    float weights[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const bool exists = first + i < routing.choices;
      const int64_t place = token * routing.weights_stride + first + i;
      experts[i] = exists ? routing.expert_of(token, first + i) : -1;
      weights[i] = exists ? read(routing.weights, place, routing.weights_dtype) : 0.0f;
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    Chunk<T> rows[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      if (experts[i] < 0) continue;
      const int slot = token * routing.choices + first + i;
      const int64_t row = kIsSorted ? places[slot] : slot;
      rows[i] = load_chunk<T>(down.output, row * width + column, width - column, dtype);
    }
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      if (experts[i] < 0) continue;
      Values weighted;
      if constexpr (kIsSorted) {
        weighted = with_bias(rows[i], down.stack, experts[i], column) * weights[i];
      } else {
        weighted = unpack(rows[i]) * weights[i];
      }
      total = total + (routing.weights_dtype == dtype ? unpack(pack<T>(weighted)) : weighted);
    }
  }
  store_chunk<T>(out, token * stride + column, width - column, dtype, total);
}

// It goes through the tokens, so that each is read once.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ Projection gate_up, const int* places, char* to) {
  const Routing& routing = gate_up.routing;
  const Tokens& input = gate_up.input;
  const auto [token, column] = ChunkPlace(input.width);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= routing.tokens) return;

  const uint4 chunk =
      *reinterpret_cast<const uint4*>(input.data + token * input.stride + 2 * column);
  for (int choice = 0; choice < routing.choices; ++choice) {
    if (routing.expert_of(token, choice) < 0) continue;
    const int64_t row = places[token * routing.choices + choice];
    *reinterpret_cast<uint4*>(to + 2 * (row * input.width + column)) = chunk;
  }
}

__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ Projection gate_up,
                                                        SortedSlots sorted, const char* products) {
  const Routing& routing = gate_up.routing;
  const int width = gate_up.output_width();
  const ChunkPlace place(width);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (place.row >= sorted.ends[routing.experts - 1]) return;

  const int expert = gate_up.stack.bias ? routing.expert_of(sorted.slots[place.row]) : 0;
  const int64_t first = int64_t{place.row} * width;
  const GateChunks parts(gate_up, place.column, width);
  const auto chunk_at = [&](int row) {
    const uint4 chunk = *reinterpret_cast<const uint4*>(products + 2 * (2 * first + row));
    return with_bias(bit_cast<Chunk<BFloat>>(chunk), gate_up.stack, expert, row);
  };
  const Chunk<BFloat> results =
      gated<BFloat>(gate_up, chunk_at(parts.first), chunk_at(parts.second));
  *reinterpret_cast<uint4*>(gate_up.output + 2 * (first + place.column)) = bit_cast<uint4>(results);
}

}  // namespace

void combine(const Projection& down, char* out, int64_t stride, Stream stream) {
  with_type(down.dtype(), [&](auto type) {
    launch_on_chunks(combine_kernel<decltype(type), false>, down.routing.tokens,
                     down.output_width(), stream, down, nullptr, out, stride);
  });
}

void combine(const Projection& down, const SortedSlots& sorted, char* out, int64_t stride,
             Stream stream) {
  launch_on_chunks(combine_kernel<BFloat, true>, down.routing.tokens, down.output_width(), stream,
                   down, sorted.places, out, stride);
}

void gather(const Projection& gate_up, const SortedSlots& sorted, char* to, Stream stream) {
  launch_on_chunks(gather_kernel, gate_up.routing.tokens, gate_up.input.width, stream, gate_up,
                   sorted.places, to);
}

void gate(const Projection& gate_up, const SortedSlots& sorted, const char* products,
          Stream stream) {
  launch_on_chunks(gate_kernel, gate_up.routing.slots(), gate_up.output_width(), stream, gate_up,
                   sorted, products);
}

}  // namespace normkern
