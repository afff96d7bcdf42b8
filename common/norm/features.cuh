// The optional parts of a norm. A kernel that is compiled with one still checks for it at run
// time; a kernel that is compiled without it is shorter and needs fewer registers.
#pragma once

#include "common/activations.cuh"
#include "common/norm/args.h"

namespace normkern {

enum Feature : unsigned {
  kBias = 1,
  kResidual = 2,
  kInputScale = 4,
  kGate = 8,
  kRmsOutput = 16,
  // A second, branch-free copy of the formula for the default options. It rules out `out_dtype`.
  kShortcut = 32,
  // In the backward pass: an earlier launch has measured the rows. It is not checked for.
  kMeasured = 64,
};

template <class Statistics>
constexpr unsigned kUsual = Statistics::kUsuallyBiased ? kBias : 0;

// The operand, or one that the compiler knows to be absent.
template <unsigned kFeatures, Feature kNeeded>
NORMKERN_DEVICE Operand only_with(const Operand& operand) {
  return kFeatures & kNeeded ? operand : Operand{};
}

NORMKERN_DEVICE Values gate_factor(const Values& gate, const NormOptions& options) {
  // SiLU is the sigmoid with the gate itself as its numerator.
  return map([&](float x) { return over_one_plus_exp(options.sigmoid_gate ? 1.0f : x, x); }, gate);
}

NORMKERN_DEVICE Values gate_slope(const Values& gate, const NormOptions& options) {
  return options.sigmoid_gate ? slope_of(Sigmoid{}, gate) : slope_of(Silu{}, gate);
}

}  // namespace normkern
