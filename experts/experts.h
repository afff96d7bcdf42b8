// A mixture of experts. A slot is one token's choice of one expert.
#pragma once

#include "linear/linear.h"

namespace normkern {

// One projection of all the experts. Strides count bytes, but the scale's and the bias's elements.
struct Stack {
  Weight first;  // The first expert's. If it is plain, it has only its shape, data and stride.
  bool is_plain = false;
  int64_t column_stride = 0;  // Of a plain one.
  int64_t expert_stride = 0;
  int64_t scale_expert_stride = 0;

  const char* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  int64_t bias_expert_stride = 0;
  int64_t bias_row_stride = 0;

  NORMKERN_ANYWHERE Weight weight_of(int expert) const {
    Weight weight = first;
    weight.data += expert * expert_stride;
    weight.scale += expert * scale_expert_stride;
    weight.rows_before = expert * first.rows;
    return weight;
  }
};

// The [T, k] choices. Each row is dense, and strides count elements.
struct Routing {
  int experts = 0;
  int tokens = 0;
  int choices = 0;
  const char* index = nullptr;
  int index_bytes = 8;
  int64_t index_stride = 0;
  const char* weights = nullptr;
  DType weights_dtype = DType::kFloat32;
  int64_t weights_stride = 0;

  NORMKERN_ANYWHERE int slots() const { return tokens * choices; }

  // It is -1 for an index that names none.
  NORMKERN_ANYWHERE int expert_of(int token, int choice) const {
    const int64_t place = token * index_stride + choice;
    const int64_t given = index_bytes == 8 ? reinterpret_cast<const int64_t*>(index)[place]
                                           : reinterpret_cast<const int32_t*>(index)[place];
    return given >= 0 && given < experts ? given : -1;
  }
  NORMKERN_ANYWHERE int expert_of(int slot) const {
    return index_stride == choices ? expert_of(0, slot) : expert_of(slot / choices, slot % choices);
  }
};

// Multiplies each slot's row by its expert, and writes one dense row for each slot.
struct Projection {
  Stack stack;
  Routing routing;
  Tokens input;
  char* output = nullptr;

  // The first of the two has an input row for each token, and applies the gate.
  bool is_gated = false;
  bool up_comes_first = false;
  Gating gating;

  NORMKERN_ANYWHERE DType dtype() const { return static_cast<DType>(input.type); }
  NORMKERN_ANYWHERE int output_width() const { return stack.first.rows / (is_gated ? 2 : 1); }
  NORMKERN_ANYWHERE int64_t input_row(int slot) const {
    return is_gated ? slot / routing.choices : slot;
  }
};

// Up to kTileSlots neighbours in the order by expert, all of one expert.
constexpr int kTileSlots = 128;
struct SlotTile {
  int expert, first, count;
};

// The slots in the order of their experts, without those that name none.
struct SortedSlots {
  int* slots = nullptr;
  int* places = nullptr;  // Of each slot among those.
  int* ends = nullptr;    // Of each expert's.
  SlotTile* tiles = nullptr;
  int tile_count = 0;  // Some of them are empty.

  // They all lie in one buffer, which starts with `ends`.
  static int64_t integers_for(const Routing& routing) {
    return routing.experts + 2 * int64_t{routing.slots()} + 3 * tiles_for(routing);
  }
  static int tiles_for(const Routing& routing) {
    return routing.slots() / kTileSlots + routing.experts;
  }
};

SortedSlots sort_by_expert(const Routing&, int* buffer, Stream);

// Whether there are so many slots that it pays to sort them, and a kernel that needs that.
bool suits_sorting(const Projection&, Stream);

// For `down` this has to follow the launch for `gate_up` directly.
void project(const Projection&, Stream);
void project(const Projection&, const SortedSlots&, Stream);

// Adds up each token's weighted slots, in their order.
void combine(const Projection& down, char* out, int64_t stride, Stream);

// PyTorch's grouped_mm takes the place of `project` where it has a fast path. It needs its rows in
// the sorted order, and leaves the bias and the gate to these.
bool suits_grouped_mm(const Projection&, Stream);
void gather(const Projection& gate_up, const SortedSlots&, char* to, Stream);
void gate(const Projection& gate_up, const SortedSlots&, const char* products, Stream);
void combine(const Projection& down, const SortedSlots&, char* out, int64_t stride, Stream);

}  // namespace normkern
