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

struct Rotation {
  AngleTable cos, sin;
  PairLayout from, to;
  Divisor by_head_width;
  int head_width, rotary_width;
  float sign;  // Of the sine, in the second member's sum.
  bool stepwise, contracted;

  explicit Rotation(const RopeArgs& args)
      : cos(args.cos, args),
        sin(args.sin, args),
        from(PairLayout::halves(args.rotary_width)),
        to(from),
        by_head_width(args.head_width),
        head_width(args.head_width),
        rotary_width(args.rotary_width),
        sign(args.transposed ? -1.0f : 1.0f),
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
  template <class T>
  NORMKERN_DEVICE Values turn(const Values& x, const Values& cosines, const Values& sines) const {
    Values partners;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      partners.at[i] = x.at[kPairs + i] * -sign;
      partners.at[kPairs + i] = x.at[i] * sign;
    }
    const Values across = partners * sines;
    if (kIs16Bit<T> && stepwise) return unpack(pack<T>(x * cosines)) + unpack(pack<T>(across));
    return contracted ? multiply_add(x, cosines, across) : x * cosines + across;
  }
};

// A slot is four pairs. T is the type of the rows, and Angle that of the tables.
template <class T, class Angle>
struct VectorRotation {
  using Element = T;
  Rotation rotation;

  struct Angles {
    Chunk<Angle> cos, sin;
  };

  template <class Row>
  NORMKERN_DEVICE auto angles(const Row& row) const {
    return [this, &row, cos = row.span(rotation.cos.rows).data,
            sin = row.span(rotation.sin.rows).data](Slot slot) {
      const Place place = locate(row, slot);
      if (!(place.exists && place.turns)) return Angles{};
      const auto load = [&](const AngleTable& table, char* start) {
        const auto* const angles = reinterpret_cast<const Angle*>(in_global_memory(start));
        return load_pairs(angles + place.head * table.head_stride, table.layout, place.pair);
      };
      return Angles{load(rotation.cos, cos), load(rotation.sin, sin)};
    };
  }

  template <class Row>
  NORMKERN_DEVICE auto read(const Row& row, const char* start) const {
    return [this, &row, start](Slot slot) {
      const Place place = locate(row, slot);
      if (!place.exists) return Chunk<T>{};
      const T* const head = reinterpret_cast<const T*>(start) + place.head * rotation.head_width;
      return load_pairs(head, place.turns ? rotation.from : PairLayout::adjacent(), place.pair);
    };
  }

  template <class Row, class Pairs, class Tables>
  NORMKERN_DEVICE void write(const Row& row, char* start, const Pairs& pairs,
                             const Tables& angles) const {
    row.each([&](Slot slot) {
      const Place place = locate(row, slot);
      T* const head = reinterpret_cast<T*>(start) + place.head * rotation.head_width;
      const Values turned = rotation.turn<T>(arranged(pairs(slot), rotation.from),
                                             arranged(angles(slot).cos, rotation.cos.layout),
                                             arranged(angles(slot).sin, rotation.sin.layout));
      if (!place.exists) return;
      if (__builtin_expect(place.turns, true))
        return store_pairs(head, rotation.to, place.pair, turned);
      store_whole(reinterpret_cast<char*>(head + 2 * place.pair), pairs(slot));
    });
  }

 private:
  struct Place {
    int head, pair;
    bool exists, turns;
  };

  template <class Row>
  NORMKERN_DEVICE Place locate(const Row& row, Slot slot) const {
    const int head = rotation.by_head_width.divide(slot.column);
    const int column = slot.column - head * rotation.head_width;
    return {head, column >> 1, row.exists() && slot.lies_within(row.width()),
            column < rotation.rotary_width};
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
      const Values turned = rotation.turn<T>(
          both(rotation.from, [&](int i) { return static_cast<float>(in[start + i]); }),
          of_table(rotation.cos, angles.cos), of_table(rotation.sin, angles.sin));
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
