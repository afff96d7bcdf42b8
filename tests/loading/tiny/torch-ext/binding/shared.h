#pragma once

#include <torch/csrc/stable/library.h>

// Common code that takes one of torch's types, as the real binding's helpers do.
void add_op(torch::stable::detail::StableLibrary& library, const char* name,
            void (*boxed)(StableIValue*, uint64_t, uint64_t));
