#include "torch-ext/binding/quantized.h"

#include <algorithm>

#include "torch-ext/binding/checks.h"

namespace normkern {
namespace {

enum Flag : int64_t { kPowerOfTwo = 8, kSwizzled = 16, kColumnMajor = 32 };
constexpr int kGroupShift = 8, kPaddingShift = 16;

bool is_known(const Encoding& to) {
  switch (to.scheme) {
    case Scheme::kFp8Static:
    case Scheme::kFp8Rows:
      return to.group_width == 1;
    case Scheme::kFp8Groups:
      return to.group_width == 64 || to.group_width == 128;
    case Scheme::kNvfp4:
      return to.group_width == 16;
    case Scheme::kMxfp8:
    case Scheme::kMxfp4:
      return to.group_width == 32;
  }
  return false;
}

// The last dimension is the outermost in memory.
Sizes column_major_strides(const Sizes& shape) {
  Sizes strides(shape.size());
  int64_t stride = 1;
  for (int64_t dim = shape.size() - 2; dim >= 0; stride *= shape[dim--]) strides[dim] = stride;
  strides.back() = stride;
  return strides;
}

void check_column_major(const View& scale, int64_t rows, int64_t groups) {
  bool fits = scale.rank > 0 && scale.rows() == rows && scale.width == groups &&
              scale.dtype == aoti_torch_dtype_float32();
  const Sizes expected = fits ? column_major_strides(scale.shape_with(groups)) : Sizes();
  for (int64_t dim = 0; fits && rows > 0 && dim < scale.rank; ++dim) {
    fits = scale.sizes[dim] == 1 || scale.strides[dim] == expected[dim];
  }
  if (!fits) refuse(scale.name, "must be column-major, as scale_layout says");
}

void check_given(const View& view, bool needed) {
  if (static_cast<bool>(view) != needed) refuse(view.name, "does not fit the format");
}

}  // namespace

Encoding Format::unpack(int64_t encoding) {
  Encoding options;
  options.scheme = static_cast<Scheme>(encoding & 7);
  options.group_width = std::max<int>(encoding >> kGroupShift & 255, 1);
  options.power_of_two = encoding & kPowerOfTwo;
  options.swizzled = options.scheme >= Scheme::kNvfp4 && encoding & kSwizzled;
  if (!is_known(options)) refuse("format", "is not one that normkern knows");
  return options;
}

Format::Format(const OptionalTensor& scale, int64_t encoding, double divisor)
    : given_scale("scale", scale),
      options_(unpack(encoding)),
      column_major_(encoding & kColumnMajor),
      pad_rows_to_(std::max<int64_t>(encoding >> kPaddingShift, 1)) {
  options_.given_scale = reinterpret_cast<const float*>(given_scale.data);
  options_.divisor = divisor;
  if (options_.scheme == Scheme::kFp8Static && !options_.given_scale) {
    refuse("format", "is not one that normkern knows");
  }
}

void Format::check_rows(const View& rows) const {
  check_floats(given_scale, rows, 1);
  if (rows.width % options_.group_width != 0) {
    refuse(rows.name, "has width " + std::to_string(rows.width) +
                          ", but the format needs a multiple of " +
                          std::to_string(options_.group_width));
  }
}

int64_t Format::data_rows(const View& rows) const {
  return has_blocks() ? rows.rows()
                      : (rows.rows() + pad_rows_to_ - 1) / pad_rows_to_ * pad_rows_to_;
}

QuantizedTensors Format::allocate(const View& rows) const {
  check_rows(rows);
  const auto shape_with = [&](int64_t last) {
    return pad_rows_to_ > 1 ? Sizes{data_rows(rows), last} : rows.shape_with(last);
  };
  const int32_t bytes = aoti_torch_dtype_uint8(), e4m3 = aoti_torch_dtype_float8_e4m3fn();
  const int64_t groups = rows.width / options_.group_width;
  const Tensor data = options_.four_bits() ? rows.new_tensor(shape_with(rows.width / 2), bytes)
                                           : rows.new_tensor(shape_with(rows.width), e4m3);
  OptionalTensor scale, block_scale;
  if (has_scale()) {
    const Sizes shape = shape_with(options_.scales_by_row() ? 1 : groups);
    scale = rows.new_tensor(shape, aoti_torch_dtype_float32(),
                            column_major_ ? column_major_strides(shape).data() : nullptr);
  }
  if (has_blocks()) {
    const Sizes tiles{round_up(rows.rows(), kTileRows), round_up(groups, kTileScales)};
    // Python views these bytes as e8m0, which the stable ABI cannot name.
    block_scale = rows.new_tensor(options_.swizzled ? tiles : shape_with(groups),
                                  options_.scheme == Scheme::kNvfp4 ? e4m3 : bytes);
  }
  return {data, scale, block_scale};
}

void Format::check(const View& rows, const QuantizedBuffers& out) const {
  check_rows(rows);
  check_given(out.scale, has_scale());
  check_given(out.block_scale, has_blocks());
  const int64_t count = data_rows(rows), groups = rows.width / options_.group_width;
  check_bytes(out.data, rows, count * rows.width / (options_.four_bits() ? 2 : 1));
  check_bytes(out.block_scale, rows,
              options_.swizzled ? round_up(count, kTileRows) * round_up(groups, kTileScales)
                                : count * groups);
  if (options_.scheme == Scheme::kFp8Groups && column_major_) {
    check_device(out.scale, rows);
    check_column_major(out.scale, count, groups);
  } else {
    check_floats(out.scale, rows, options_.scales_by_row() ? count : count * groups);
  }
}

Encoding Format::encoding_for(const View& rows, const QuantizedBuffers& out) const {
  Encoding to = options_;
  to.data = out.data.data;
  to.scale = reinterpret_cast<float*>(out.scale.data);
  to.block_scale = reinterpret_cast<uint8_t*>(out.block_scale.data);
  to.fnuz = out.data.dtype == aoti_torch_dtype_float8_e4m3fnuz();
  to.padded_rows = to.swizzled ? round_up(rows.rows(), kTileRows) : data_rows(rows);
  if (to.scheme != Scheme::kFp8Groups) return to;

  const int64_t groups = rows.width / to.group_width;
  if (groups == 1) {
    // A scale per row is the same bytes, and its kernels are faster for such narrow rows.
    to.scheme = Scheme::kFp8Rows;
    to.group_width = 1;
  } else {
    to.scale_row_stride = column_major_ ? 1 : groups;
    to.scale_group_stride = column_major_ ? to.padded_rows : 1;
  }
  return to;
}

}  // namespace normkern
