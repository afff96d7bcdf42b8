#include "common/norm/columns.cuh"
#include "common/norm/forward.cuh"
#include "layernorm/layernorm.h"
#include "layernorm/statistics.cuh"

namespace normkern {

void layernorm_columns(const NormArgs& args, const Columns& columns, Stream stream) {
  run_on_columns(columns, stream, [&](auto type) {
    return EachPixel<Norm<MeanAndVariance, decltype(type), decltype(type), Any, kBias>>{{args}};
  });
}

}  // namespace normkern
