// A thread's view of its row. Ops and stores are written against this class alone.
//
// They describe a row as a *source*: a function from a Slot to the chunk there. `read` makes one
// from an operand, `hold` keeps one in registers, and `sum`, `largest` and `write` consume one.
// A streamed row is too wide to keep, so there `hold` does nothing and each pass reads again.
#pragma once

#include "common/engine/chunk.cuh"
#include "common/engine/reduce.cuh"

namespace normkern {

template <class Item, int kSlots>
struct Held {
  Item items[kSlots];
  NORMKERN_DEVICE Item operator()(Slot slot) const { return items[slot.index]; }
};

template <class Access, class Tiles, bool kIsStreamed = false>
class Row {
 public:
  static constexpr int kSlots = Tiles::kSlots;
  static constexpr Team kTeam = Tiles::kTeam;
  static constexpr bool kStreamed = kIsStreamed;

  explicit NORMKERN_DEVICE Row(const Grid& grid)
      : grid_(grid),
        group_(kTeam == Team::kLanes ? blockIdx.x : grid.by_blocks_per_row.divide(blockIdx.x)),
        part_(kTeam == Team::kLanes ? 0 : blockIdx.x - group_ * grid.blocks_per_row),
        first_column_(((part_ * blockDim.x + threadIdx.x - team_lane()) * kSlots + team_lane()) *
                      kChunk),
        exchange_(grid, part_) {
    move_to(int64_t{group_} * blockDim.y + threadIdx.y);
  }

  NORMKERN_DEVICE int64_t index() const { return index_; }
  NORMKERN_DEVICE int width() const { return grid_.width; }
  NORMKERN_DEVICE float inverse_width() const { return grid_.inverse_width; }

  // False past the last row. Such a team reads zeros, and stays for its block's barriers.
  NORMKERN_DEVICE bool exists() const { return index_ < grid_.rows; }

  // True in one thread of the team.
  NORMKERN_DEVICE bool is_leader() const { return first_column_ == 0; }

  // Which set of rows the block works on, in a persistent launch.
  NORMKERN_DEVICE int group() const { return group_; }

  // Moves on to the team's next row in a persistent launch. False when the whole block is done.
  NORMKERN_DEVICE bool advance() {
    move_to(index_ + grid_.rows_per_pass);
    return index_ - threadIdx.y < grid_.rows;
  }

  NORMKERN_DEVICE Span span(const Operand& operand) const {
    const int64_t offset =
        index_ * operand.stride + periods_[0] * operand.jumps[0] + periods_[1] * operand.jumps[1];
    return {computed_now(operand.data + offset), exists() ? operand.width : 0};
  }

  // Columns past the end read as zero.
  template <class T>
  NORMKERN_DEVICE auto read(const Operand& operand, bool once = false) const {
    Span where = span(operand); where.once = once;
    return [where, dtype = operand.dtype](Slot slot) {
      if constexpr (std::is_same_v<T, Any>) {
        return with_type(dtype, [&](auto type) {
          return as_any(unpack(Access::template load<decltype(type)>(where, slot)));
        });
      } else {
        return Access::template load<T>(where, slot);
      }
    };
  }

  NORMKERN_DEVICE void prefetch(const Operand& operand) const {
    const Span where = span(operand);
    const int bytes = operand.dtype == DType::kFloat32 ? 4 : 2;
    each([&](Slot slot) {
      if (slot.column < where.width) prefetch_to_l2(where.data + slot.column * bytes);
    });
  }

  template <class Source>
  NORMKERN_DEVICE auto hold(Source source) const {
    if constexpr (kStreamed) {
      return source;
    } else {
      Held<decltype(source(Slot{})), kSlots> held;
      each([&](Slot slot) { held.items[slot.index] = source(slot); });
      return held;
    }
  }

  template <class T>
  NORMKERN_DEVICE auto load(const Operand& operand) const {
    return hold(read<T>(operand, true));
  }

  // Zeroes the columns past the end.
  template <class T>
  NORMKERN_DEVICE Chunk<T> trim(const Chunk<T>& chunk, Slot slot) const {
    return Access::trim(chunk, slot, live_width());
  }

  NORMKERN_DEVICE Values trim(const Values& values, Slot slot) const {
    return unpack(trim(pack<float>(values), slot));
  }

  // Every lane of a warp evaluates every slot, so a source may shuffle.
  template <class Source>
  NORMKERN_DEVICE void write(Span where, Source source) const {
    each_tile([&](int first) { store(where, first, source, decltype(source(Slot{})){}); });
  }

  // A function that writes a source to `operand`. Making it early takes the address arithmetic
  // off the path from the last reduction to the store.
  template <class T>
  NORMKERN_DEVICE auto writer(const Operand& operand) const {
    return [this, where = span(operand), dtype = operand.dtype](auto source) {
      if constexpr (std::is_same_v<T, Any>) {
        const auto held = hold(source);
        with_type(dtype, [&](auto type) {
          write(where, [&](Slot slot) { return pack<decltype(type)>(unpack(held(slot))); });
        });
      } else {
        write(where, source);
      }
    };
  }

  template <class T, class Source>
  NORMKERN_DEVICE void write(const Operand& operand, Source source) const {
    writer<T>(operand)(source);
  }

  template <class Function>
  NORMKERN_DEVICE void each(Function function) const {
    each_tile([&](int first) {
#pragma unroll
      for (int index = 0; index < kSlots; ++index) function(Tiles::slot(first, index));
    });
  }

  // `terms` gives a Floats<N> for each slot: N sums share their barrier.
  template <class Source>
  NORMKERN_DEVICE auto sum(Source terms) {
    // Adding zero settles the sign of a zero, which would depend on the tree's padding.
    return map([](float total) { return __fadd_rn(total, 0.0f); },
               reduce<Add>(terms, decltype(terms(Slot{})){}));
  }

  template <class Source>
  NORMKERN_DEVICE float largest(Source magnitudes) {
    return reduce<Largest>([&](Slot slot) { return Floats<1>{magnitudes(slot)}; }, Floats<1>{}).at[0];
  }

 private:
  NORMKERN_DEVICE int live_width() const { return exists() ? grid_.width : 0; }

  NORMKERN_DEVICE void move_to(int64_t index) {
    index_ = index;
    periods_[0] = grid_.by_period[0].divide(index);
    periods_[1] = grid_.by_period[1].divide(index);
  }

  // Calls `function` with the thread's first column in each stretch that the team covers at once.
  template <class Function>
  NORMKERN_DEVICE void each_tile(Function function) const {
    if constexpr (kStreamed) {
#pragma unroll 1
      for (int start = 0; start < grid_.covered_width; start += blockDim.x * kSlots * kChunk) {
        function(start + first_column_);
      }
    } else {
      function(first_column_);
    }
  }

  template <class Source, class T>
  static NORMKERN_DEVICE void store(Span where, int first, Source source, Chunk<T>) {
    Access::template store<T, Tiles>(where, first, source);
  }

  template <class Combine, class Source, int kTotals>
  NORMKERN_DEVICE Floats<kTotals> reduce_tile(int first, Source terms, Floats<kTotals>) {
    const auto over_lanes = [](float value) {
      return across_lanes<kWarp>(value, Combine{}, Tiles::lanes());
    };
    // Only a sum depends on its order. A maximum takes the cheaper one, slots before lanes.
    constexpr bool kLanesFirst = std::is_same_v<Combine, Add>;
    Floats<kTotals> of_slots[kSlots];
#pragma unroll
    for (int index = 0; index < kSlots; ++index) {
      of_slots[index] = terms(Tiles::slot(first, index));
      if (kLanesFirst) of_slots[index] = map(over_lanes, of_slots[index]);
    }
    const Floats<kTotals> totals = in_pairs<kSlots>(of_slots, Combine{});
    return exchange_.join(kLanesFirst ? totals : map(over_lanes, totals), Combine{});
  }

  template <class Combine, class Source, int kTotals>
  NORMKERN_DEVICE Floats<kTotals> reduce(Source terms, Floats<kTotals> zero) {
    if constexpr (kStreamed) {
      TileTree<kTotals, Combine> tree;
      each_tile([&](int first) { tree.add(reduce_tile<Combine>(first, terms, zero)); });
      return tree.total();
    } else {
      return reduce_tile<Combine>(first_column_, terms, zero);
    }
  }

  const Grid& grid_;
  const unsigned group_;
  const unsigned part_;
  const int first_column_;
  Exchange<kTeam> exchange_;
  int64_t index_;
  uint32_t periods_[kLeadingDims - 1];  // How many of each lie before this row.
};

}  // namespace normkern
