#include "common/norm/columns.cuh"
#include "common/norm/forward.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm_columns(const NormArgs& args, const Columns& columns, Stream stream) {
  with_type(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    run_on_columns<T>(columns, stream,
                      EachPixel<T, Norm<RootMeanSquare, T, T, Any, kBias>>{{args}});
  });
}

}  // namespace normkern
