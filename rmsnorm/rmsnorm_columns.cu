#include "common/norm/columns.cuh"
#include "common/norm/forward.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm_columns(const NormArgs& args, const Columns& columns, Stream stream) {
  run_on_columns(columns, stream, [&](auto type) {
    return EachPixel<Norm<RootMeanSquare, decltype(type), decltype(type), Any, kBias>>{{args}};
  });
}

}  // namespace normkern
