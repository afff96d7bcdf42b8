// A thread's view of its row. Ops and stores are written against this class alone.
//
// They describe a row as a *source*: a function from a Slot to what is there. `read` makes one
// from an operand, `hold` keeps one in registers, and `sum`, `largest` and `write` consume one.
//
// A streamed row is not kept. `sweep` moves the team along it one tile at a time, `hold` does
// nothing, and so each pass reads again. Any other row is a single tile. A program that may be
// streamed writes only within `sweep` or as the leader: streaming.cuh says why.
#pragma once

#include "common/engine/streaming.cuh"
#include "common/engine/untyped.cuh"

namespace normkern {

template <class Item, int kSlots>
struct Held {
  Item items[kSlots];
  NORMKERN_DEVICE Item operator()(Slot slot) const { return items[slot.index]; }
};

template <class AccessKind, class Tiles, bool kIsStreamed = false>
class Row {
 public:
  using Access = AccessKind;
  static constexpr int kSlots = Tiles::kSlots;
  static constexpr int kRegisters = Tiles::kRegisters;
  static constexpr int kSm12xRegisters = Tiles::kSm12xRegisters;
  static constexpr Team kTeam = Tiles::kTeam;
  static constexpr bool kStreamed = kIsStreamed;
  using GridType = std::conditional_t<kStreamed, StreamedGrid, Grid>;

  explicit NORMKERN_DEVICE Row(const GridType& grid)
      : grid_(grid),
        group_(kTeam == Team::kLanes ? blockIdx.x : grid.by_blocks_per_row.divide(blockIdx.x)),
        part_(kTeam == Team::kLanes ? 0 : blockIdx.x - group_ * grid.blocks_per_row),
        first_column_(
            ((first_tile() * blockDim.x + threadIdx.x - team_lane()) * kSlots + team_lane()) *
            kChunk),
        exchange_(grid, part_),
        block_index_(int64_t{group_} * blockDim.y),
        index_(block_index_ + threadIdx.y) {}

  // Must come first if the grid has periods.
  NORMKERN_DEVICE Row& with_periods() {
    move_to(block_index_);
    return *this;
  }

  NORMKERN_DEVICE int64_t index() const { return index_; }
  NORMKERN_DEVICE int width() const { return grid_.width; }
  NORMKERN_DEVICE float inverse_width() const { return grid_.inverse_width; }

  // False past the last row. Such a team reads zeros, and stays for its block's barriers.
  NORMKERN_DEVICE bool exists() const { return index_ < grid_.rows; }
  NORMKERN_DEVICE bool block_has_rows() const { return block_index_ < grid_.rows; }

  // True in one thread of the team, in the first tile.
  NORMKERN_DEVICE bool is_leader() const { return first_column_ == 0 && is_due(); }

  // In a persistent launch: which set of rows the block works on, and the step to its next ones.
  NORMKERN_DEVICE int group() const { return group_; }
  NORMKERN_DEVICE void advance() { move_to(block_index_ + grid_.rows_per_pass); }

  NORMKERN_DEVICE Span span(const Operand& operand) const {
    const int64_t offset =
        index_ * operand.stride + periods_[0] * operand.jumps[0] + periods_[1] * operand.jumps[1];
    return {computed_now(operand.data + offset), exists() ? operand.width : 0};
  }

  // Columns past the end read as zero.
  template <class T>
  NORMKERN_DEVICE auto read(const Operand& operand) const {
    return [where = span(operand), dtype = operand.dtype](Slot slot) {
      if constexpr (kStreamed) prefetch_next_tile(where, slot, dtype);
      if constexpr (std::is_same_v<T, Any>) {
        return Untyped(Access{}, where, slot, dtype);
      } else {
        return Access::template load<T>(where, slot);
      }
    };
  }

  template <class Source>
  NORMKERN_DEVICE auto hold(Source source) const {
    if constexpr (kStreamed) {
      return source;
    } else {
      return this_tile(source);
    }
  }

  template <class T>
  NORMKERN_DEVICE auto load(const Operand& operand) const {
    return hold(read<T>(operand));
  }

  // One of two sources, by a condition that all threads agree on. Unlike a branch within a source,
  // it lets the work of several slots overlap.
  template <class First, class Second>
  NORMKERN_DEVICE auto either(bool condition, First first, Second second) const {
    static_assert(!kStreamed);
    return __builtin_expect(condition, true) ? this_tile(first) : this_tile(second);
  }

  // Keeps what comes before it ahead of what comes after. Left alone, ptxas moves the weight's
  // loads below the reduction, where they cost a second trip to memory. It moves nothing past a
  // branch, so here is one that is never taken, and that no earlier fence has ruled out.
  template <int kUnique>
  NORMKERN_DEVICE void fence() const {
    __syncwarp();
    if (grid_.width == -kUnique) __trap();
  }

  // Zeroes the columns past the end.
  template <class T>
  NORMKERN_DEVICE Chunk<T> trim(const Chunk<T>& chunk, Slot slot) const {
    return Access::trim(chunk, slot, grid_.width);
  }

  NORMKERN_DEVICE Values trim(const Values& values, Slot slot) const {
    return unpack(trim(pack<float>(values), slot));
  }

  // `terms` gives a Floats<N> for each slot: N sums share their barrier.
  template <class Source>
  NORMKERN_DEVICE auto sum(Source terms) {
    // Adding zero settles the sign of a zero, which would depend on the tree's padding.
    return map([](float total) { return __fadd_rn(total, 0.0f); }, reduce<Add>(terms));
  }

  // The largest magnitude in the row's columns, or a NaN.
  template <class Source>
  NORMKERN_DEVICE float largest(Source chunks) {
    const auto peaks = [&](Slot slot) { return Access::live_peak(chunks(slot), slot, width()); };
    return reduce<Largest>(peaks).at[0];
  }

  // Whether `condition`, a fact about a row, holds for any row that must reduce together with this.
  NORMKERN_DEVICE bool for_any_neighbor(bool condition) const {
    const bool has_warps =
        kTeam == Team::kWarps || (kTeam == Team::kFlexible && blockDim.x > kWarp);
    if (has_warps && blockDim.y > 1) condition = __syncthreads_or(condition);
    // Even where the lanes agree: unless ptxas knows that they do, it guards every later shuffle.
    return __any_sync(~0u, condition);
  }

  // Calls `function` once for each tile. The methods below act on the current one.
  template <class Function>
  NORMKERN_DEVICE void sweep(Function function) {
    if constexpr (kStreamed) {
      if (!is_due()) return;
      const int first = first_column_;
      const int left = grid_.covered_width - first_tile() * tile_width();
      const int length = min(grid_.tiles_per_block * tile_width(), left);
#pragma unroll 1
      for (int start = 0; start < length; start += tile_width()) {
        first_column_ = start + first;
        function();
      }
      first_column_ = first;
    } else {
      function();
    }
  }

  NORMKERN_DEVICE Slot slot(int index) const { return Tiles::slot(first_column_, index); }

  template <class Function>
  NORMKERN_DEVICE void each(Function function) const {
#pragma unroll
    for (int index = 0; index < kSlots; ++index) function(slot(index));
  }

  template <class Source>
  NORMKERN_DEVICE auto this_tile(Source source) const {
    Held<decltype(source(Slot{})), kSlots> held;
    each([&](Slot slot) { held.items[slot.index] = source(slot); });
    return held;
  }

  // Every lane of a warp evaluates every slot, so a source may shuffle.
  template <class T, class Source>
  NORMKERN_DEVICE void write(Span where, Source source) const {
    Access::template store<T, Tiles>(where, first_column_, source);
  }

  // Rounds fp32 values to the operand's type. Making the function early takes the address
  // arithmetic off the path from the last reduction to the store.
  template <class T>
  NORMKERN_DEVICE auto writer(const Operand& operand) const {
    return [this, where = span(operand), dtype = operand.dtype](auto source) {
      const auto write_as = [&](auto type, const auto& values) {
        using Out = decltype(type);
        write<Out>(where, [&](Slot slot) { return pack<Out>(values(slot)); });
      };
      if constexpr (std::is_same_v<T, Any>) {
        const auto held = this_tile(source);
        with_type(dtype, [&](auto type) { write_as(type, held); });
      } else {
        write_as(T{}, source);
      }
    };
  }

  // Starts bringing the current tile of an operand's first row into L2.
  NORMKERN_DEVICE void prefetch(const Operand& operand) const {
    each([&](Slot slot) {
      if (slot.lies_within(operand.width))
        prefetch_to_l2(operand.data + slot.column * operand.element_bytes());
    });
  }

  NORMKERN_DEVICE void look_ahead() const { grid_.lookahead.fetch(block_index_, part_); }

  // For arguments that are first read after the wait. Few rows never get more than two slots, so
  // larger kernels are spared the test.
  template <class Arguments>
  NORMKERN_DEVICE void warm_up(const Arguments& arguments) const {
    if (kSlots <= 2 && grid_.warms_up) warm_constant_caches(arguments, grid_.width);
  }

 private:
  static NORMKERN_DEVICE int tile_width() { return blockDim.x * kSlots * kChunk; }

  // Of the block, counted along the row.
  NORMKERN_DEVICE unsigned first_tile() const {
    if constexpr (kStreamed) return part_ * grid_.tiles_per_block;
    return part_;
  }

  NORMKERN_DEVICE bool is_due() const {
    if constexpr (kStreamed) return relay_.is_due(grid_);
    return true;
  }

  // A streamed row uses each chunk as soon as it is loaded, and would wait for DRAM every time.
  static NORMKERN_DEVICE void prefetch_next_tile(Span where, Slot slot, DType dtype) {
    const int column = slot.column + tile_width();
    if (column < where.width) prefetch_to_l2(where.data + column * bytes_of(dtype));
  }

  NORMKERN_DEVICE void move_to(int64_t block_index) {
    block_index_ = block_index;
    index_ = block_index + threadIdx.y;
    periods_[0] = grid_.by_period[0].divide(index_);
    periods_[1] = grid_.by_period[1].divide(index_);
  }

  template <class Combine, class Source>
  NORMKERN_DEVICE auto reduce(Source terms) {
    const auto of_tile = [&] {
      return exchange_.join(within_warp<Tiles>(this_tile(terms).items, Combine{}), Combine{});
    };
    if constexpr (kStreamed) {
      TileTree<decltype(of_tile()), Combine> tree;
      sweep([&] { tree.add(of_tile()); });
      return relay_.join(grid_, part_, tree.total(), Combine{}, exchange_);
    } else {
      return of_tile();
    }
  }

  const GridType& grid_;
  const unsigned group_;
  const unsigned part_;
  int first_column_;
  Exchange<kTeam> exchange_;
  Relay relay_;
  int64_t block_index_;  // Of its first row. Kept apart, so that ptxas sees uniform branches.
  int64_t index_;
  uint32_t periods_[kLeadingDims - 1] = {};  // How many of each lie before this row.
};

}  // namespace normkern
