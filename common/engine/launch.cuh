// Runs a program on every row.
#pragma once

#include <algorithm>
#include <climits>
#include <stdexcept>

#include "common/engine/aligned.cuh"
#include "common/engine/device.h"
#include "common/engine/ragged.cuh"
#include "common/engine/row.cuh"

namespace normkern {

// The most threads that a block can have if each takes `registers`. Each quarter of a
// multiprocessor has 16,384 of them, for whole warps.
constexpr int threads_with(int registers) {
  return 4 * kWarp * (16384 / (kWarp * round_up(registers, 8)));
}

// It is never lower on sm_12x, so a plan for sm_12x also fits a kernel for any other GPU.
template <class RowType, class Program>
NORMKERN_ANYWHERE constexpr int register_limit(bool sm_12x) {
  const int usual = RowType::kRegisters ? RowType::kRegisters : Program::kRegisters;
  return sm_12x ? std::max({usual, RowType::kSm12xRegisters, Program::kSm12xRegisters}) : usual;
}

template <class RowType, class Program>
__global__ void __maxnreg__((register_limit<RowType, Program>(kIsSm12x)))
    row_kernel(const __grid_constant__ typename RowType::GridType grid,
               const __grid_constant__ Program program) {
  RowType row(grid);
  row.look_ahead();
  // Opening finds addresses and reads no memory, so it overlaps the previous kernel. Most tensors
  // have evenly spaced rows, and for those the compiler makes a shorter copy of it.
  const auto run = __builtin_expect(grid.has_periods, false) ? program.open(row.with_periods())
                                                             : program.open(row);
  row.template fence<0>();
  wait_for_previous_kernel();
  let_next_kernel_start();
  run();
}

// Slots that give a thread 64 bytes of type T to load at once, which keeps DRAM busy even under
// heavy arithmetic.
template <class T>
constexpr int kFullSlots = 64 / sizeof(Chunk<T>);

template <class T>
using Bulk = Warps<kFullSlots<T>>;

// What a program may leave unsaid.
struct ProgramDefaults {
  static constexpr int kRegisters = 64;  // The most for one thread.
  // The same code can take more on sm_12x. scripts/compile_all.py names each kernel that does.
  static constexpr int kSm12xRegisters = 0;

  void prepare(const Plan&) {}  // Runs on the host, just before the launch.

  // Of shared memory, for each thread. Ragged stores use the same.
  template <class RowType>
  static constexpr int kStagingBytes = 0;
};

// One call's launch. Each method that returns a bool declines work that it cannot do, so an op
// lists its kernels with ||, fastest first.
struct Launcher {
  Shape shape;
  Workload work;
  bool aligned;  // Whether all rows of all operands start on 16-byte boundaries.
  Stream stream;
  LargeInputs inputs = {};
  DeviceLimits device = device_limits(stream.device);

  // For kernels whose work is not made of rows.
  static Launcher on(Stream stream) { return {{}, {}, false, stream}; }

  bool is_aligned() const { return aligned && shape.width % kChunk == 0; }

  template <class Access>
  bool allows() const {
    return std::is_same_v<Access, Ragged> || is_aligned();
  }

  // Each row stays in registers.
  template <class Access, class... Choices, class Program>
  bool resident(Program program) const {
    if (!allows<Access>()) return false;
    const std::optional<Plan> plan =
        plan_resident(work, {tiling_of<Row<Access, Choices>, Program>()...}, device);
    int index = 0;
    return plan && ((plan->choice == index++ && run<Row<Access, Choices>>(program, *plan)) || ...);
  }

  // Each row is read once for each pass, and so may have any width.
  template <class Access, class Tiles, class Program>
  bool streamed(Program program) const {
    using Streamed = Row<Access, Tiles, true>;
    return allows<Access>() &&
           run<Streamed>(program, plan_streamed(work, tiling_of<Streamed, Program>(), device));
  }

  template <class... Choices, class Program>
  bool aligned_rows(const Program& program) const {
    return resident<Aligned, Choices...>(program);
  }

  template <class... Choices, class Program>
  bool ragged_rows(const Program& program) const {
    return resident<Ragged, Choices...>(program);
  }

  // The last resort. It holds little, and needs many warps to cover its waits.
  template <class Program>
  bool streamed_rows(const Program& program) const {
    return streamed<Ragged, Flexible<1, Program::kRegisters, 128>>(program);
  }

  // Whether the work is better suited to one of `Choices` than to `Rival`.
  template <class Rival, class... Choices>
  bool prefers_to() const {
    const std::optional<Plan> plan =
        plan_resident(work,
                      {tiling_of<Row<Aligned, Rival>, ProgramDefaults>(),
                       tiling_of<Row<Aligned, Choices>, ProgramDefaults>()...},
                      device);
    return plan && plan->choice > 0;
  }

  template <class... Parameters, class... Arguments>
  void kernel(void (*function)(Parameters...), dim3 blocks, dim3 threads, unsigned cluster_blocks,
              size_t shared_bytes, const Arguments&... arguments) const {
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (device.dependent_launch) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_blocks > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {cluster_blocks, 1, 1};
    }
    const auto handle = static_cast<cudaStream_t>(stream.handle);
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, handle, attributes, count};
    check_cuda(cudaLaunchKernelEx(&config, function, arguments...));
  }

 private:
  template <class RowType, class Program>
  Tiling tiling_of() const {
    const int threads = threads_with(register_limit<RowType, Program>(device.sm_12x));
    return {RowType::kTeam, RowType::kSlots, std::min(threads, RowType::Access::kThreads), threads};
  }

  template <class RowType, class Program>
  bool run(Program& program, const Plan& plan) const {
    const int64_t blocks = plan.row_groups * plan.blocks_per_row;
    if (blocks > INT_MAX) throw std::invalid_argument("input has too many rows for one launch");
    program.prepare(plan);
    const int shared_bytes = plan.threads * plan.rows_per_block *
                             std::max(RowType::Access::template kStagingBytes<RowType::kSlots>,
                                      Program::template kStagingBytes<RowType>);
    const auto launch = [&](const typename RowType::GridType& grid) {
      kernel(row_kernel<RowType, Program>, dim3(blocks), dim3(plan.threads, plan.rows_per_block),
             plan.clustered ? plan.blocks_per_row : 1, shared_bytes, grid, program);
    };
    const Grid grid(shape, work, plan, Lookahead(inputs, shape.rows, work, plan, device));
    if constexpr (RowType::kStreamed) {
      const int relays = plan.blocks_per_row > 1 ? work.reductions : 0;
      StreamedGrid streamed(grid, plan);
      if (relays > 0) streamed.posts = stream.borrow<Post>(relays * blocks);
      for (; streamed.launch <= relays; ++streamed.launch) launch(streamed);
    } else {
      launch(grid);
    }
    return true;
  }
};

// The usual program: an op computes a row's values, and a store writes them.
template <class Op, class Store>
struct Pipeline : ProgramDefaults {
  Store store;
  Op op;

  Pipeline(const Op& op, const Store& store) : store(store), op(op) {}

  template <class RowType>
  NORMKERN_DEVICE auto open(RowType& row) const {
    if constexpr (Store::kReadsArgumentsLate) row.warm_up(*this);
    return [this, &row, compute = op.open(row), write = store.open(row)] {
      if (!Store::kPads || row.block_has_rows()) compute(write());
      // Last, because ptxas guards every shuffle that follows a branch that splits a warp.
      if constexpr (Store::kPads) {
        if (__builtin_expect(!row.exists(), false)) store.pad(row);
      }
    };
  }
};

}  // namespace normkern
