// The fast way to rotate the usual 16-bit heads, of which a token has several with the same angles.
//
// A row here is all the heads of a token. A thread's slots lie a whole number of heads apart, so it
// prepares one chunk of angles for all of them. Each keeps its own columns, and gets their partners
// from another lane.
#pragma once

#include "rope/rotation.cuh"

namespace normkern {

template <class T, class Angle>
class LaneRotation {
 public:
  using Element = T;

  explicit LaneRotation(const Rotation& rotation) : rotation_(rotation) {}

  NORMKERN_DEVICE int head_lanes() const { return rotation_.head_width / kChunk; }

  // Where the thread's slots lie within their heads.
  template <class Row>
  NORMKERN_DEVICE Slot slot_in_head(const Row& row) const {
    return {0, row.slot(0).column & (rotation_.head_width - 1), 0};
  }

  // Gives a function that loads the angles, and which in turn gives one that rotates a chunk.
  template <class Row>
  NORMKERN_DEVICE auto open(const Row& row) const {
    char* const of_cos = row.span(rotation_.cos.rows).data;
    char* const of_sin = row.span(rotation_.sin.rows).data;
    if (const int column = slot_in_head(row).column;
        row.exists() && column < rotation_.rotary_width) {
      prefetch_to_l2(of_cos + first_run(cos_, column) * sizeof(Angle));
      prefetch_to_l2(of_sin + first_run(sin_, column) * sizeof(Angle));
    }
    return [this, &row, of_cos, of_sin] {
      const int column = slot_in_head(row).column;
      const bool turns = row.exists() && column < rotation_.rotary_width;
      Chunk<Angle> cosines{}, sines{};
      if (turns) {
        cosines = load(of_cos, cos_, column);
        sines = load(of_sin, sin_, column);
      }
      if (is_adjacent()) {
        cosines = interleaved(arranged(cosines, cos_));
        sines = interleaved(arranged(sines, sin_));
      }
      return [this, turns, cosines, sines = with_signs(sines, column)](const Chunk<T>& x) {
        const Chunk<T> turned = turn(x, cosines, sines);
        return turns ? turned : x;
      };
    };
  }

 private:
  NORMKERN_DEVICE bool is_adjacent() const { return rotation_.from.stride == 2; }
  NORMKERN_DEVICE int half_width() const { return rotation_.rotary_width / 2; }

  // Of the two in a table's row that hold a chunk's angles.
  NORMKERN_DEVICE unsigned first_run(const Runs& runs, int column) const {
    const int of_half =
        column < half_width() ? column + runs.starts[0] : column - half_width() + runs.starts[1];
    return is_adjacent() ? column / 2 * runs.stride + runs.starts[0] : of_half;
  }

  NORMKERN_DEVICE Chunk<Angle> load(char* table, const Runs& runs, int column) const {
    const unsigned first = first_run(runs, column);
    return load_runs(reinterpret_cast<const Angle*>(in_global_memory(table)), first,
                     first + (is_adjacent() ? runs.starts[1] - runs.starts[0] : kPairs));
  }

  // Negates those of the first members, or in the transpose those of the second ones.
  NORMKERN_DEVICE Chunk<Angle> with_signs(Chunk<Angle> sines, int column) const {
    const uint32_t lower_half = column < half_width() ? ~0u : 0u;
#pragma unroll
    for (int i = 0; i < Chunk<Angle>::kWords; ++i) {
      const uint32_t even_columns = kIs16Bit<Angle> ? 0xffffu : i % 2 ? 0u : ~0u;
      const uint32_t firsts = is_adjacent() ? even_columns : lower_half;
      sines.words[i] ^= kSignBits<Angle> & (firsts ^ rotation_.transposed);
    }
    return sines;
  }

  NORMKERN_DEVICE Chunk<T> turn(const Chunk<T>& x, const Chunk<Angle>& cosines,
                                const Chunk<Angle>& sines) const {
    // Adjacent partners are the other half of a word, in the lane itself.
    const int distance = is_adjacent() ? 0 : half_width() / kChunk;
    Chunk<T> partners;
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      const uint32_t word = __shfl_xor_sync(~0u, x.words[i], distance);
      partners.words[i] = __byte_perm(word, 0, is_adjacent() ? 0x1032 : 0x3210);
    }
    return rotation_.combine(x, cosines, partners, sines, [](int i) { return i % 2 == 0; });
  }

  Rotation rotation_;
  Runs cos_{rotation_.cos.layout}, sin_{rotation_.sin.layout};
};

// Calls `function` with the LaneRotation for these aligned rows. Returns false if there is none.
template <class Function>
bool with_lane_rotation(const RopeArgs& args, const Operand& rows, Function function) {
  constexpr int kSlotDistance = kWarp * kChunk;
  const Rotation rotation(args);
  const bool has_dense_halves = args.pairing == Pairing::kHalves && !args.contracted &&
                                is_power_of_two(args.rotary_width) && args.rotary_width > kChunk &&
                                rotation.cos.layout.stride == 1 && rotation.sin.layout.stride == 1;
  const bool fits = rotation.has_vectors() && kSlotDistance % args.head_width == 0 &&
                    rows.width >= kSlotDistance && !args.cos.head_stride && !args.sin.head_stride;
  if (!fits || !(has_dense_halves || args.pairing == Pairing::kAdjacent)) return false;
  return with_type(rows.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (kIs16Bit<T>) {
      return holds<T>(args.cos.rows) ? function(LaneRotation<T, T>(rotation))
                                     : function(LaneRotation<T, float>(rotation));
    } else {
      return false;
    }
  });
}

// A call whose rows are single heads, with all the heads of a token joined into one row.
struct JoinedHeads {
  RopeArgs args;
  Operand input, out;
  Shape shape;

  // There is none unless those heads are neighbours in memory, and have the same angles.
  static std::optional<JoinedHeads> of(RopeArgs args, Operand input, Operand out, Shape shape) {
    const int64_t heads = shape.periods[0] ? shape.periods[0] : shape.rows;
    if (input.stride != input.row_bytes() || out.stride != out.row_bytes() ||
        args.cos.rows.stride || args.sin.rows.stride || heads * shape.width > kMaxWidth) {
      return std::nullopt;
    }
    for (Operand* operand : {&input, &out, &args.cos.rows, &args.sin.rows}) {
      operand->stride = heads * operand->stride + operand->jumps[0];
      operand->jumps[0] = std::exchange(operand->jumps[1], 0);
    }
    input.width = out.width = heads * shape.width;
    const uint32_t period = shape.periods[1] / heads;
    return JoinedHeads{args, input, out, {shape.rows / heads, input.width, {period}}};
  }

  Launcher launcher(Stream stream) const {
    return {shape, {shape.rows, shape.width}, all_aligned(input, out), stream, {input}};
  }
};

}  // namespace normkern
