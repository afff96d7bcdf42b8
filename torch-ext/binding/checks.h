// Argument checks, which raise ValueError. An absent argument passes each of them.
// normkern/_dispatch/checks.py has the same rules for tensors that are not on a GPU.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>

#include "torch-ext/binding/view.h"

namespace normkern {

[[noreturn]] void refuse(const char* name, const std::string& problem);

enum class Dtypes {
  kSame,        // The input's.
  kSameOrFp32,  // As for a residual.
  kParameter,   // That, or 16 bits under an fp32 input.
  kAnyFloat,
};

std::string shape_of(const View& view);

// Whether `view`, without its last `row_rank` dimensions, broadcasts to the input's leading ones.
bool broadcasts_over_rows(const View& view, const View& input, int row_rank = 1);

void check_rows(const View& input);
void check_dtype(const View& view, const View& input, Dtypes allowed);
void check_device(const View& view, const View& input);
void check_like(const View& view, const View& input, Dtypes allowed);
void check_parameter(const View& view, const View& input);

// A contiguous tensor of `count` elements of one byte each, or of fp32.
void check_bytes(const View& view, const View& input, int64_t count);
void check_floats(const View& view, const View& input, int64_t count);

using Views = std::initializer_list<std::reference_wrapper<const View>>;

// Each output is exactly one of `replaceable`, or shares no byte with any other tensor.
void check_writes(Views outputs, Views replaceable, Views others);

}  // namespace normkern
