"""The interval in which each element of a result must lie, from the formulas in docs/numerics.md.

Unlike the promises about L2 errors, these hold for any input, however small or ill-conditioned.
They round where the op rounds, so most 16-bit elements have only one value that passes.
"""

from __future__ import annotations

import math

import torch

import normkern as nk

from .cases import FP32, map_tensors
from .intervals import FLOOR, UNIT, Interval, sum_error

ACTIVATIONS = (nk.silu_and_mul, nk.gelu_and_mul)
CENTERED = (nk.layernorm, nk.add_layernorm)
# CUDA's expf, erff and tanhf are within two last places. As much again covers the steps around.
FUNCTION_ERROR = 8 * UNIT


def model(op, arguments, result):
    """The bounds of a call. A norm's are for the sum in `result`, which has bounds of its own."""
    if op in ACTIVATIONS:
        return Activation(op, **arguments)
    return Norm(op in CENTERED, arguments, result.get("summed"))


def sigmoid(x):
    value = x.value.sigmoid()
    return Interval(value, value * FUNCTION_ERROR + FLOOR + x.error)


def activate(name, x):
    """The activation of exact values, and a function that gives its slope."""
    if name == "sigmoid":
        s = sigmoid(x)
        return s, lambda: s * (1 - s)
    if name == "silu":
        s = sigmoid(x)
        return x * s, lambda: s * (x * (1 - s) + 1)
    # The error of erf and tanh is absolute, and so is large beside a GELU's negative tail.
    absolute = x.error + FUNCTION_ERROR
    if name == "gelu":
        cdf = Interval(torch.special.erfc(x.value * -math.sqrt(0.5)) / 2, absolute)
        tilt = x.value * torch.exp(x.value.square() / -2) / math.sqrt(2 * math.pi)
        return x * cdf, lambda: cdf + Interval(tilt, absolute)
    beta, kappa = math.sqrt(2 / math.pi), 0.044715
    t = Interval(torch.tanh(beta * (x.value + kappa * x.value**3)), absolute)
    cdf = (t + 1) * 0.5
    return x * cdf, lambda: cdf + x * (1 - t * t) * (x * x * (3 * kappa) + 1) * (beta / 2)


class Activation:
    def __init__(self, op, input, up=None, approximate="none"):
        self.dtype, self.packed = input.dtype, up is None
        gate, self.up = map(Interval.of, input.chunk(2, -1) if up is None else (input, up))
        gelu = "gelu" if approximate == "none" else "gelu_tanh"
        self.activated, self.slope = activate("silu" if op is nk.silu_and_mul else gelu, gate)

    def results(self):
        return {"out": self.activated.rounded(self.dtype) * self.up}

    def gradients(self, incoming):
        grad = Interval.of(incoming["out"])
        gate, up = grad * self.up * self.slope(), grad * self.activated
        if not self.packed:
            return {"input": gate, "up": up}
        values, errors = (
            torch.cat([gate.value, up.value], -1),
            torch.cat([gate.error, up.error], -1),
        )
        return {"input": Interval(values, errors)}


class Norm:
    def __init__(self, centered, arguments, summed):
        self.centered, self.arguments = centered, arguments
        self.given = map_tensors(Interval.of, {k: v for k, v in arguments.items() if v is not None})
        self.stepwise = arguments.get("rounding") == "stepwise"
        self.gate_first = arguments.get("gate_first", False)
        self.gate_after = "gate" in self.given and not self.gate_first

        self.w = self.given.get("weight")
        if self.w is not None and arguments.get("weight_offset"):
            self.w = self.w + arguments["weight_offset"]
        if "gate" in self.given:
            name = arguments.get("activation", "silu")
            self.factor, self.slope = activate(name, self.given["gate"])

        x = self.given["input"] if summed is None else Interval.of(summed)
        x = x * self.factor if self.gate_first else x
        self.x, variance = _about_the_mean(x) if centered else (x, (x * x).mean())
        self.variance = variance + arguments.get("eps", 1e-5 if centered else 1e-6)
        self.rstd = self.variance.rsqrt()

    def results(self):
        out = self._affine_stepwise() if self.stepwise else self._affine()
        results = {"out": out * self.factor if self.gate_after else out}
        if "residual" in self.given:
            term = self.given["input"]
            if "input_scale" in self.given:
                term = term * self.given["input_scale"]
                term = term.rounded(self._promoted("input_scale") if self.stepwise else FP32)
            results["summed"] = term + self.given["residual"]
        return results

    def gradients(self, incoming):
        """Roundings count as identities."""
        given, grad, n = self.given, Interval.of(incoming["out"]), self.x * self.rstd
        of_affine = grad * self.factor if self.gate_after else grad
        of_n = of_affine if self.w is None else of_affine * self.w
        projected = of_n - n * ((of_n * self.x).mean() * self.rstd)
        of_rows = (projected - of_n.mean() if self.centered else projected) * self.rstd
        if "summed" in incoming:
            of_rows = of_rows + Interval.of(incoming["summed"])

        found = {"input": of_rows, "residual": of_rows, "bias": of_affine}
        if self.w is not None:
            found["weight"] = of_affine * n
        if self.gate_first:
            found["input"] = of_rows * self.factor
            found["gate"] = of_rows * given["input"] * self.slope()
        elif self.gate_after:
            found["gate"] = grad * self._affine() * self.slope()
        if "input_scale" in given:
            of_sum = of_rows.rounded(self.arguments["residual"].dtype)
            found["input"] = of_sum * given["input_scale"]
            found["input_scale"] = of_sum * given["input"]
        for name in given.keys() & {"weight", "bias", "input_scale"}:
            found[name] = found[name].sum_to_size(self.arguments[name].shape)
        return found

    def _affine(self):
        if self.w is None:
            y = self.x * self.rstd
        else:
            y = self.x * self.rstd * self.w if self.centered else self.x * self.w * self.rstd
        return y + self.given["bias"] if "bias" in self.given else y

    def _affine_stepwise(self):
        y = (self.x * self.rstd).rounded(self._promoted())
        if self.w is not None:
            y = y * self.w.rounded(self._promoted("weight"))
        if "bias" in self.given:
            y = y.rounded(self._promoted("weight")) + self.given["bias"]
        return y.rounded(self._promoted("weight", "bias")) if self.gate_after else y

    def _promoted(self, *names):
        """The dtype in which eager code holds a value that these parameters have entered."""
        widened = any(self.arguments[name].dtype == FP32 for name in names if name in self.given)
        return FP32 if widened else self.arguments["input"].dtype


def _about_the_mean(x):
    """Exact rows less their mean, and their variance."""
    mean = x.mean()
    # Moments about a pivot within one deviation of the mean meet its error up to three times,
    # and the variance then meets the error of a sum up to five times.
    drift = 3 * mean.error
    deviations = x - Interval(mean.value)
    variance = (deviations * deviations).mean()
    cancellation = 4 * sum_error(x.value.shape[-1]) * variance.value
    # The whole row drifts together, which reaches the variance only in the second order.
    return (
        Interval(deviations.value, deviations.error + drift),
        Interval(variance.value, variance.error + cancellation + drift.square()),
    )
