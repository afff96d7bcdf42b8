// Stores: the epilogues that write an op's rows, as a tensor or in a quantised format.
//
// A kernel may start while the previous one is still running, so a store works in three steps:
//
//   auto start = store.open(row);   // Computes addresses. It must not read global memory yet.
//   auto write = start();           // After the previous kernel has finished: loads a given scale.
//   write(values);                  // Takes the op's result as a source (see engine/row.cuh).
#pragma once

#include "common/destination.h"
#include "common/engine/launch.cuh"
#include "common/formats/fp8.cuh"
#include "common/formats/mx.cuh"
#include "common/formats/nvfp4.cuh"
#include "common/formats/padding.cuh"

namespace normkern {

template <class T>
struct PlainStore {
  static constexpr bool kPads = false;
  static constexpr bool kReadsArgumentsLate = false;

  Operand out;

  PlainStore(const Destination& to, DType) : out(to.plain) {}

  static bool accepts(const Destination& to) { return !to.encoding && holds<T>(to.plain); }

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [&row, write = row.template writer<T>(out)] {
      return [&](auto values) { row.sweep([&] { write(values); }); };
    };
  }
};

// Rounds to the input's type `T` first, which is what makes fused equal unfused. One kernel
// serves every format, so a format adds no kernels to the build.
template <class T>
struct QuantizingStore {
  static constexpr bool kPads = true;
  static constexpr bool kReadsArgumentsLate = true;  // Opening it has no registers to spare.

  Encoding to;
  Operand unquantized;
  DType dtype;

  QuantizingStore(const Destination& destination, DType dtype)
      : to(*destination.encoding), unquantized(destination.plain), dtype(dtype) {}

  static bool accepts(const Destination& to) { return to.encoding.has_value(); }

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row] {
      const float given_scale = to.given_scale ? *to.given_scale : 1.0f;
      return [this, &row, given_scale](auto values) { store(row, values, given_scale); };
    };
  }

  template <class Row>
  NORMKERN_DEVICE void pad(Row& row) const {
    zero_padding_row(row, to);
  }

 private:
  template <class Row, class Source>
  NORMKERN_DEVICE void store(Row& row, Source values, float scale) const {
    const auto y = row.hold([&](Slot slot) { return pack<T>(values(slot), dtype); });
    if (to.scales_by_row()) {
      const float amax = row_amax(row, y);
      scale = to.four_bits() ? nvfp4_scale(amax, to.divisor) : fp8_scale(amax, to.power_of_two);
      if (row.is_leader() && row.exists()) to.scale[row.index()] = scale;
    }
    row.sweep([&] {
      const auto tile = row.this_tile(y);
      if (unquantized) row.template writer<T>(unquantized)(tile);
      encode_tile(row, tile, scale);
    });
  }

  template <class Row, class Source>
  NORMKERN_DEVICE void encode_tile(const Row& row, Source y, float scale) const {
    // A switch would become a jump table, which is slower.
    if (to.group_width == 1) return store_fp8(row, to, y, scale);
    if (to.scheme == Scheme::kFp8Groups) return store_fp8_groups(row, to, y);
    if (to.scheme == Scheme::kNvfp4) return store_nvfp4(row, to, y, scale);
    if (to.scheme == Scheme::kMxfp8) return store_mx<E4M3>(row, to, y);
    store_mx<E2M1>(row, to, y);
  }
};

// FP8 under a given scale, for ops that have already rounded their results to the input's type. It
// is faster than QuantizingStore because it has no branches that choose a format.
struct StaticFp8Store {
  static constexpr bool kPads = false;
  static constexpr bool kReadsArgumentsLate = true;

  Encoding to;

  static bool accepts(const Destination& to, const Shape& shape) {
    return to.encoding->scheme == Scheme::kFp8Static && to.encoding->padded_rows == shape.rows &&
           !to.plain;
  }

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row] {
      const float scale = *to.given_scale;
      return [this, &row, scale](auto values) { store_fp8(row, to, values, scale); };
    };
  }
};

// The launch of an op that writes to `to`, which adds its padding and its own needs.
inline Launcher launcher_for(const Destination& to, const Shape& shape, int op_reductions,
                             const LargeInputs& inputs, bool inputs_aligned, Stream stream) {
  Workload work{shape.rows, shape.width, op_reductions};
  work.writes_fp32 = to.plain && to.plain.dtype == DType::kFloat32;
  bool aligned = inputs_aligned && to.plain.aligned();
  if (const auto& encoding = to.encoding) {
    work.rows = encoding->padded_rows;
    if (encoding->swizzled) work.width = round_up(shape.width, kTileScales * encoding->group_width);
    work.reductions += encoding->scales_by_row();
    work.group_width = encoding->group_width;
    aligned &= reinterpret_cast<uintptr_t>(encoding->data) % sizeof(Chunk<E4M3>) == 0;
  }
  const bool four_bits = to.encoding && to.encoding->four_bits();
  Launcher launch{shape, work, aligned, stream, inputs};
  launch.work.saturates_dram = work.reductions == 0 && !four_bits && launch.is_aligned();
  return launch;
}

// Quantises the result of Op<T>, for an op whose inputs all have one type.
template <template <class> class Op, class Args>
void run_producer(const Args& args, DType dtype, const Destination& to, const Launcher& launch) {
  const auto pipeline = [&](auto type) {
    using T = decltype(type);
    return Pipeline(Op<T>{args}, QuantizingStore<T>(to, dtype));
  };
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    if constexpr (kIs16Bit<T>) {
      const Pipeline static_fp8(Op<T>{args}, StaticFp8Store{*to.encoding});
      if (StaticFp8Store::accepts(to, launch.shape) &&
          launch.aligned_rows<Flexible<1>, Flexible<2>>(static_fp8)) {
        return true;
      }
    }
    return launch.aligned_rows<Flexible<1>, Bulk<T>, Lanes<kFullSlots<T>>>(pipeline(type)) ||
           launch.ragged_rows<Flexible<2>>(pipeline(type));
  };
  with_type(dtype, try_typed) || launch.streamed_rows(pipeline(Any{}));
}

}  // namespace normkern
