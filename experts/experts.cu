// Chooses the kernel for a projection, and has the one that takes anything.
#include "experts/few.cuh"
#include "experts/kernels.h"
#include "linear/chunks.cuh"
#include "linear/plan.h"

namespace normkern {
namespace {

constexpr int kMostGroups = 1023;  // Of PyTorch's grouped_mm.

// The last resort: any dtype, width, stride and alignment, without tensor cores.
struct AnyMultiplier {
  static constexpr int kRows = 16, kMostWarps = 4, kLeastBlocks = 1;
  static constexpr float kUnit = 1.0f;

  static NORMKERN_DEVICE void run(const Projection& projection, const Weight& weight,
                                  const BlockRows<kRows>& rows, const SlotTeam& team,
                                  Posts<kRows> posts) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Tokens& input = projection.input;
    // As with tensor cores, four lanes share a row. Each has a chunk in a step.
    for (int own = threadIdx.x / 4; own < kRows; own += kWarp / 4) {
      float sums[kTeamSlots] = {};
      const int first = (threadIdx.y * 4 + threadIdx.x % 4) * kChunk;
      for (int column = first; column < input.width; column += blockDim.y * 4 * kChunk) {
        const int count = min(kChunk, input.width - column);
        const Values weights = chunk_of(projection, weight, rows.row(own), column, count);
#pragma unroll
        for (int member = 0; member < kTeamSlots; ++member) {
          if (member >= team.count) continue;
          const char* const token =
              input.data + projection.input_row(team.slots[member]) * input.stride;
          sums[member] += dot(weights, read_chunk(token, column, 1, count, projection.dtype()));
        }
      }
#pragma unroll
      for (int member = 0; member < kTeamSlots; ++member) {
        float sum = sums[member];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (threadIdx.x % 4 == 0) posts.at(threadIdx.y, member, own) = sum;
      }
    }
  }

  // Past `count` it has zeros.
  static NORMKERN_DEVICE Values chunk_of(const Projection& projection, const Weight& weight,
                                         int row, int column, int count) {
    const Stack& stack = projection.stack;
    if (stack.is_plain) {
      const DType dtype = projection.dtype();
      return read_chunk(weight.data + row * weight.stride, column,
                        stack.column_stride / bytes_of(dtype), count, dtype);
    }
    Values values;
    decode_chunk(weight, row, column, count, values.at);
    return values * block_or_group_scale(weight, row, column);
  }

  static NORMKERN_DEVICE Values read_chunk(const char* row, int column, int64_t stride, int count,
                                           DType dtype) {
    Values values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values.at[i] = i < count ? read(row, (column + i) * stride, dtype) : 0.0f;
    }
    return values;
  }
};

bool has_tiles(const Projection& projection, WeightLayout layout) {
  if (layout != WeightLayout::kCodes) return layout != WeightLayout::kOther;
  return decodes_exactly(projection.stack.first, projection.input.type);
}

}  // namespace

bool suits_sorting(const Projection& projection, Stream stream) {
  const Routing& routing = projection.routing;
  const bool are_few =
      routing.slots() <= std::min<int64_t>(kWindow, int64_t{kTeamSlots} * routing.experts);
  return !are_few && has_tiles(projection, layout_of(projection, device_limits(stream.device)));
}

bool suits_grouped_mm(const Projection& projection, Stream stream) {
  const Stack& stack = projection.stack;
  const Weight& weight = stack.first;
  const bool is_apart = stack.column_stride == 2 ? weight.stride >= 2 * weight.width
                                                 : stack.column_stride >= 2 * weight.rows;
  return stack.is_plain && projection.dtype() == DType::kBFloat16 && is_apart &&
         stack.expert_stride > 0 && projection.routing.experts <= kMostGroups &&
         device_limits(stream.device).data_centre && suits_sorting(projection, stream);
}

void project(const Projection& projection, Stream stream) {
  const Launcher launcher = Launcher::on(stream);
  const WeightLayout layout = layout_of(projection, launcher.device);
  if (layout == WeightLayout::kOther) {
    return launch_few<AnyMultiplier>(projection, AnyMultiplier::kMostWarps, launcher);
  }
  const bool is_bf16 = projection.dtype() == DType::kBFloat16;
  (is_bf16 ? project_few_bf16 : project_few_fp16)(projection, layout, launcher);
}

void project(const Projection& projection, const SortedSlots& sorted, Stream stream) {
  const Launcher launcher = Launcher::on(stream);
  const WeightLayout layout = layout_of(projection, launcher.device);
  if (!has_tiles(projection, layout)) return project(projection, stream);
  const bool is_bf16 = projection.dtype() == DType::kBFloat16;
  (is_bf16 ? project_many_bf16 : project_many_fp16)(projection, sorted, layout, launcher);
}

}  // namespace normkern
