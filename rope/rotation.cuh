// The rotation of a row that lies in global or shared memory, in vectors or element by element.
//
// Both kinds have three steps. `angles` and `read` give sources, which the caller may hold while it
// does other work, and `write` turns and stores them. A thread writes the columns that it has read,
// unless the pairing moves them.
#pragma once

#include <utility>

#include "common/engine/launch.cuh"
#include "rope/pairs.cuh"
#include "rope/rope.h"

namespace normkern {

struct AngleTable {
  Operand rows;
  int64_t head_stride;
  PairLayout layout;

  // A full table is laid out like the rotation's result.
  AngleTable(const Table& table, const RopeArgs& args)
      : rows(table.rows), head_stride(table.head_stride) {
    const int64_t step = table.column_stride;
    layout = rows.width != args.rotary_width      ? PairLayout::one_for_both(step)
             : args.pairing == Pairing::kAdjacent ? PairLayout::adjacent(step)
                                                  : PairLayout::halves(args.rotary_width, step);
    // The odd columns of a tensor, such as the imaginary parts of a complex one, are loaded in
    // vectors that start one element earlier.
    const int misalignment = reinterpret_cast<uintptr_t>(rows.data) % 16;
    if (layout.stride == 2 && layout.second == 0 && misalignment == rows.element_bytes()) {
      rows.data -= misalignment;
      layout.first = layout.second = 1;
    }
  }

  bool has_vectors() const {
    return layout.has_runs() && rows.aligned() && head_stride * rows.element_bytes() % 16 == 0;
  }

  NORMKERN_DEVICE float element(const char* row, int64_t index) const {
    return with_type(rows.dtype, [&](auto type) {
      return static_cast<float>(reinterpret_cast<const decltype(type)*>(row)[index]);
    });
  }
};

template <class T>
constexpr uint32_t kSignBits = kIs16Bit<T> ? 0x80008000 : 0x80000000;

struct Rotation {
  AngleTable cos, sin;
  PairLayout from, to;
  Divisor by_head_width;
  int head_width, rotary_width;
  uint32_t transposed;  // Every bit, or none.
  bool stepwise, contracted;

  explicit Rotation(const RopeArgs& args)
      : cos(args.cos, args),
        sin(args.sin, args),
        from(PairLayout::halves(args.rotary_width)),
        to(from),
        by_head_width(args.head_width),
        head_width(args.head_width),
        rotary_width(args.rotary_width),
        transposed(args.transposed ? ~0u : 0u),
        stepwise(args.stepwise && cos.rows.dtype != DType::kFloat32),
        contracted(args.contracted) {
    if (args.pairing != Pairing::kHalves) from = PairLayout::adjacent();
    if (args.pairing == Pairing::kAdjacent) to = PairLayout::adjacent();
    // The transpose takes (g, h) to (g * cos₁ + h * sin₂, h * cos₂ - g * sin₁).
    if (args.transposed) {
      std::swap(from, to);
      std::swap(sin.layout.first, sin.layout.second);
    }
  }

  // Whether `VectorRotation` applies, given aligned rows.
  bool has_vectors() const {
    return (head_width | rotary_width) % kChunk == 0 && cos.has_vectors() && sin.has_vectors();
  }

  // Each argument has the first members of four pairs, and then the second ones.
  template <class T, class Angle>
  NORMKERN_DEVICE Chunk<T> turn(const Chunk<T>& x, const Chunk<Angle>& cosines,
                                const Chunk<Angle>& sines) const {
    constexpr int kHalf = Chunk<T>::kWords / 2;
    Chunk<T> partners;  // (-b, a) for each pair (a, b), or (b, -a) in the transpose.
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      partners.words[i] = x.words[kHalf + i] ^ (kSignBits<T> & ~transposed);
      partners.words[kHalf + i] = x.words[i] ^ (kSignBits<T> & transposed);
    }
    return combine(x, cosines, partners, sines, [](int i) { return i < kPairs; });
  }

  // x * cosines + partners * sines. `is_first` tells which elements of x are first members.
  template <class T, class Angle, class IsFirst>
  NORMKERN_DEVICE Chunk<T> combine(const Chunk<T>& x, const Chunk<Angle>& cosines,
                                   const Chunk<T>& partners, const Chunk<Angle>& sines,
                                   IsFirst is_first) const {
    if constexpr (kIs16Bit<T>) {
      if (stepwise) return x * pack<T>(cosines) + partners * pack<T>(sines);
    }
    const Values along = unpack(x) * unpack(cosines), across = unpack(partners) * unpack(sines);
    if (__builtin_expect(!contracted, true)) return pack<T>(along + across);
    Values turned = multiply_add(unpack(x), unpack(cosines), across);
    const Values seconds = multiply_add(unpack(partners), unpack(sines), along);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) turned.at[i] = is_first(i) ? turned.at[i] : seconds.at[i];
    return pack<T>(turned);
  }
};

// A slot is four pairs. T is the type of the rows, and Angle that of the tables.
template <class T, class Angle>
struct VectorRotation {
  using Element = T;
  Rotation rotation;
  Runs from{rotation.from}, to{rotation.to}, cos{rotation.cos.layout}, sin{rotation.sin.layout};

  struct Angles {
    Chunk<Angle> cos, sin;
  };

  template <class Row>
  NORMKERN_DEVICE auto angles(const Row& row) const {
    return [this, &row, cosines = row.span(rotation.cos.rows).data,
            sines = row.span(rotation.sin.rows).data](Slot slot) {
      const Place place = locate(row, slot);
      if (!(place.exists && place.turns)) return Angles{};
      const auto load = [&](const AngleTable& table, const Runs& runs, char* start) {
        const auto* const angles = reinterpret_cast<const Angle*>(in_global_memory(start));
        return load_pairs(angles + place.head * table.head_stride, runs, place.pair);
      };
      return Angles{load(rotation.cos, cos, cosines), load(rotation.sin, sin, sines)};
    };
  }

  template <class Row>
  NORMKERN_DEVICE auto read(const Row& row, const char* start) const {
    return [this, &row, elements = reinterpret_cast<const T*>(start)](Slot slot) {
      const Place place = locate(row, slot);
      if (!place.exists) return Chunk<T>{};
      const int first = place.head * rotation.head_width + place.pair * from.stride;
      return load_runs(elements, place.turns ? first : slot.column,
                       place.turns ? first + from.starts[1] : slot.column + kPairs);
    };
  }

  template <class Row, class Pairs, class Tables>
  NORMKERN_DEVICE void write(const Row& row, char* start, const Pairs& pairs,
                             const Tables& angles) const {
    row.each([&](Slot slot) {
      const Place place = locate(row, slot);
      T* const head = reinterpret_cast<T*>(start) + place.head * rotation.head_width;
      const Chunk<T> turned =
          rotation.turn(arranged(pairs(slot), from), arranged(angles(slot).cos, cos),
                        arranged(angles(slot).sin, sin));
      if (!place.exists) return;
      if (__builtin_expect(place.turns, true)) return store_pairs(head, to, place.pair, turned);
      store_whole(reinterpret_cast<char*>(head + 2 * place.pair), pairs(slot));
    });
  }

 private:
  struct Place {
    unsigned head, pair;
    bool exists, turns;
  };

  template <class Row>
  NORMKERN_DEVICE Place locate(const Row& row, Slot slot) const {
    const unsigned head = rotation.by_head_width.divide(slot.column);
    const unsigned column = slot.column - head * rotation.head_width;
    return {head, column / 2, row.exists() && slot.lies_within(row.width()),
            static_cast<int>(column) < rotation.rotary_width};
  }
};

// For any width, address and strides. Its sources give addresses, and `write` does the loads.
template <class T>
struct ScalarRotation {
  using Element = T;
  Rotation rotation;

  struct Angles {
    const char *cos, *sin;
  };

  template <class Row>
  NORMKERN_DEVICE auto angles(const Row& row) const {
    const Angles starts{row.span(rotation.cos.rows).data, row.span(rotation.sin.rows).data};
    return [starts](Slot) { return starts; };
  }

  template <class Row>
  NORMKERN_DEVICE auto read(const Row&, const char* start) const {
    return [start](Slot) { return reinterpret_cast<const T*>(start); };
  }

  template <class Row, class Rows, class Tables>
  NORMKERN_DEVICE void write(const Row& row, char* start, const Rows& rows,
                             const Tables& angles) const {
    if (!row.exists()) return;
    row.each([&](Slot slot) {
#pragma unroll 1
      for (int column = slot.column; column < min(slot.column + kChunk, row.width()); ++column) {
        write_column(rows(slot), reinterpret_cast<T*>(start), angles(slot), column);
      }
    });
  }

 private:
  // The thread that has column 2p of a head turns the whole of pair p.
  NORMKERN_DEVICE void write_column(const T* in, T* out, const Angles& angles, int column) const {
    const int head = rotation.by_head_width.divide(column), start = head * rotation.head_width;
    const int pair = (column - start) / 2;
    if (column - start >= rotation.rotary_width) {
      out[column] = in[column];
    } else if ((column - start) % 2 == 0) {
      const auto both = [&](const PairLayout& layout, auto element) {
        Values values{{element(pair * layout.stride + layout.first)}};
        values.at[kPairs] = element(pair * layout.stride + layout.second);
        return values;
      };
      const auto of_table = [&](const AngleTable& table, const char* row) {
        return both(table.layout,
                    [&](int64_t i) { return table.element(row, head * table.head_stride + i); });
      };
      const Values turned = unpack(rotation.turn(
          pack<T>(both(rotation.from, [&](int i) { return static_cast<float>(in[start + i]); })),
          pack<float>(of_table(rotation.cos, angles.cos)),
          pack<float>(of_table(rotation.sin, angles.sin))));
      out[start + pair * rotation.to.stride] = T(turned.at[0]);
      out[start + pair * rotation.to.stride + rotation.to.second] = T(turned.at[kPairs]);
    }
  }
};

// Calls `vector` with the VectorRotation that fits, if one does. Calls `scalar` with a
// ScalarRotation if none does, or if `vector` declines.
template <class Vector, class Scalar>
void with_rotation(const RopeArgs& args, DType dtype, Vector vector, Scalar scalar) {
  const Rotation rotation(args);
  const bool launched = with_type(dtype, [&](auto type) {
    using T = decltype(type);
    const auto try_tables = [&](auto angle) {
      using Angle = decltype(angle);
      return holds<Angle>(args.cos.rows) && vector(VectorRotation<T, Angle>{rotation});
    };
    return (rotation.has_vectors() && (try_tables(T{}) || try_tables(float{}))) ||
           scalar(ScalarRotation<T>{rotation});
  });
  if (!launched) throw std::invalid_argument("input is too wide for a norm fused with a rotation");
}

}  // namespace normkern
