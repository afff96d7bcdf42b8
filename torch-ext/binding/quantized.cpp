#include "torch-ext/binding/quantized.h"

#include "quantize/quantize.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/ops.h"

namespace normkern {
namespace {

int group_width_of(const FormatOptions& format) {
  switch (static_cast<Scheme>(format.scheme)) {
    case Scheme::kFp8Static:
    case Scheme::kFp8Rows:
      return 1;
    case Scheme::kFp8Groups:
      if (format.group_size == 64 || format.group_size == 128) return format.group_size;
      break;
    case Scheme::kNvfp4:
      return 16;
    case Scheme::kMxfp8:
    case Scheme::kMxfp4:
      return 32;
  }
  refuse("format", "is not one that normkern knows");
}

void check_given(const View& view, bool needed) {
  if (static_cast<bool>(view) != needed) refuse(view.name, "does not fit the format");
}

bool is_column_major(const View& scale, int64_t rows, int64_t groups) {
  if (scale.rank == 0 || scale.rows() != rows || scale.width != groups) return false;
  int64_t expected = 1;
  for (int64_t dim = scale.rank - 2; dim >= 0; expected *= scale.sizes[dim--]) {
    if (scale.sizes[dim] > 1 && scale.strides[dim] != expected) return false;
  }
  return scale.strides[scale.rank - 1] == rows && scale.dtype == aoti_torch_dtype_float32();
}

}  // namespace

Encoding QuantizedBuffers::encoding_for(const View& input, const FormatOptions& format) const {
  Encoding to{static_cast<Scheme>(format.scheme), group_width_of(format), data.data};
  to.given_scale = reinterpret_cast<const float*>(given_scale.data);
  to.scale = reinterpret_cast<float*>(scale.data);
  to.block_scale = reinterpret_cast<uint8_t*>(block_scale.data);
  to.divisor = format.divisor;
  to.power_of_two = format.power_of_two;
  to.fnuz = data.dtype == aoti_torch_dtype_float8_e4m3fnuz();

  const bool has_blocks = to.scheme >= Scheme::kNvfp4;
  to.swizzled = has_blocks && format.swizzled;
  if (input.width % to.group_width != 0)
    refuse(input.name, "has a width that the format cannot divide");
  if (to.scheme != Scheme::kNvfp4) check_given(given_scale, to.scheme == Scheme::kFp8Static);
  check_given(scale, to.scales_by_row() || to.scheme == Scheme::kFp8Groups);
  check_given(block_scale, has_blocks);
  check_floats(given_scale, input, 1);

  const int64_t rows = input.rows(), groups = input.width / to.group_width;
  const int64_t data_rows = has_blocks ? rows : std::max(rows, data.rows());
  to.padded_rows = to.swizzled ? round_up(rows, kTileRows) : data_rows;
  check_bytes(data, input, data_rows * input.width / (to.four_bits() ? 2 : 1));
  check_bytes(block_scale, input,
              to.padded_rows * (to.swizzled ? round_up(groups, kTileScales) : groups));

  if (to.scheme != Scheme::kFp8Groups) {
    check_floats(scale, input, data_rows);
  } else if (is_column_major(scale, data_rows, groups)) {
    check_device(scale, input);
    to.scale_group_stride = data_rows;
  } else {
    check_floats(scale, input, data_rows * groups);
    to.scale_row_stride = groups;
    to.scale_group_stride = 1;
  }
  // The same bytes, from kernels that need not give a group a lane for each of its chunks.
  if (to.scheme == Scheme::kFp8Groups && groups == 1) {
    to.scheme = Scheme::kFp8Rows;
    to.group_width = 1;
  }
  return to;
}

void ops::quantize(NORMKERN_BUFFERS, Tensor input_tensor, NORMKERN_ENCODING) {
  const View input("input", input_tensor);
  const QuantizedBuffers out(data, scale, block_scale, given_scale);
  check_rows(input);
  const Destination to{
      {}, out.encoding_for(input, {scheme, group_size, divisor, power_of_two, swizzled})};
  check_writes({out.data, out.scale, out.block_scale}, {}, {input, out.given_scale});

  Operand rows;
  Layout layout(input);
  layout.read(input, rows);
  layout.run(
      [&](const Shape& shape, Stream stream) { normkern::quantize(rows, to, shape, stream); });
}

}  // namespace normkern
