"""The interval in which each element of a result must lie, from the formulas in docs/numerics.md.

Unlike the promises about L2 errors, these hold for any input, however small or ill-conditioned.
They round where the op rounds, so most 16-bit elements have only one value that passes.
"""

from __future__ import annotations

import math

import torch

import normkern as nk
from ops.support.tensors import FP32, map_tensors

from .formulas import split_gate
from .intervals import FLOOR, UNIT, Interval, sum_error

ACTIVATIONS = (nk.silu_and_mul, nk.gelu_and_mul, nk.act_and_mul)
CENTERED = (nk.layernorm, nk.add_layernorm)
# CUDA's expf, erff and tanhf are within two last places. As much again covers the steps around.
FUNCTION_ERROR = 8 * UNIT


def model(op, arguments, result):
    """The bounds of a call. A norm's are for the sum in `result`, which has bounds of its own."""
    if op is nk.gelu_and_mul:
        activation = "gelu_tanh" if arguments.get("approximate") == "tanh" else "gelu"
        return ActivationBounds(arguments["input"], arguments.get("up"), activation)
    if op in ACTIVATIONS:
        return ActivationBounds(**arguments)
    if op is nk.rope:
        return RotationBounds(**arguments)
    if op is nk.rmsnorm_rope:
        return NormThenRotationBounds(**arguments)
    if op is nk.modulate:
        return ModulationBounds(arguments, ("input", "scale", "shift"), offset=1.0)
    if op is nk.scaled_add:
        return ModulationBounds(arguments, ("input", "input_scale", "residual"), offset=0.0)
    return NormBounds(op in CENTERED, arguments, result.get("summed"))


def sigmoid(x):
    value = x.value.sigmoid()
    return Interval(value, value * FUNCTION_ERROR + FLOOR + x.error)


def activate(name, x):
    """The activation, and a function that gives its slope."""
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


class ActivationBounds:
    def __init__(
        self, input, up=None, activation="silu", gate="first", limit=None, alpha=1.0, up_offset=0.0
    ):
        self.dtype, self.position = input.dtype, gate if up is None else None
        g, u = split_gate(input.detach(), up, gate)
        limit = torch.tensor(limit or math.inf).to(self.dtype).item()
        self.limited = g > limit, u.abs() > limit
        self.gate, self.up = Interval.of(g.clamp(max=limit)), Interval.of(u.clamp(-limit, limit))
        if up_offset:
            self.up = self.up + up_offset
        self.scaled = None if alpha == 1 else self.gate * alpha
        self.activated, self.slope = activate(activation, self.scaled or self.gate)
        if self.scaled:
            self.activated = self.gate * sigmoid(self.scaled)

    def results(self):
        activated = self.activated
        if self.scaled:
            activated = self.gate * sigmoid(self.scaled.rounded(self.dtype)).rounded(self.dtype)
        return {"out": activated.rounded(self.dtype) * self.up.rounded(self.dtype)}

    def gradients(self, incoming):
        grad = Interval.of(incoming["out"])
        gate, up = (
            Interval.moved(lambda t, mask=mask: t.masked_fill(mask, 0), term)
            for term, mask in zip(
                (grad * self.up * self.slope(), grad * self.activated), self.limited
            )
        )
        if self.position is None:
            return {"input": gate, "up": up}
        return {"input": Interval.moved(self._packed, gate, up)}

    def _packed(self, gate, up):
        whole = torch.cat([gate, up], -1)
        for part, values in zip(split_gate(whole, None, self.position), (gate, up)):
            part.copy_(values)
        return whole


class RotationBounds:
    """Column j of the result is `x[own[j]] * cos[j] ± x[partner[j]] * sin[j]`."""

    def __init__(self, input, cos, sin, pairing="halves", rotary_dim=None, rounding="once", x=None):
        """`x` takes the place of the input's values, where those are not exact."""
        self.x, self.tables = x or Interval.of(input), {"cos": cos, "sin": sin}
        self.width = rotary_dim or input.shape[-1]
        stepwise = rounding == "stepwise"
        self.step_dtype = torch.promote_types(input.dtype, cos.dtype) if stepwise else FP32

        # In each of these, element [m, p] is the column of member m of pair p.
        halves = torch.arange(self.width, device=cos.device).view(2, -1)
        adjacent = halves.view(-1, 2).T
        reads = halves if pairing == "halves" else adjacent
        self.writes = adjacent if pairing == "adjacent" else halves
        order = self.writes.flatten().argsort()
        self.own, self.partner = reads.flatten()[order], reads.flip(0).flatten()[order]
        self.sign = (order >= self.width // 2) * 2 - 1
        self.cos, self.sin = (
            Interval.of(t if t.shape[-1] == self.width else t[..., order % (self.width // 2)])
            for t in (cos, sin)
        )

    def results(self):
        own = _columns(self.x, self.own) * self.cos
        across = self._signed(_columns(self.x, self.partner)) * self.sin
        turned = own.rounded(self.step_dtype) + across.rounded(self.step_dtype)
        return {"out": self._with_tail(turned, self.x)}

    def gradients(self, incoming):
        whole = Interval.of(incoming["out"])
        grad = _columns(whole, slice(self.width))
        own = _columns(grad * self.cos, self.own.argsort())
        across = _columns(self._signed(grad) * self.sin, self.partner.argsort())
        found = {
            "cos": grad * _columns(self.x, self.own),
            "sin": self._signed(grad) * _columns(self.x, self.partner),
        }
        for name, table in self.tables.items():
            terms = found[name]
            if table.shape[-1] != self.width:
                terms = _columns(terms, self.writes[0]) + _columns(terms, self.writes[1])
            found[name] = terms.sum_to_size(table.shape)
        return {**found, "input": self._with_tail(own + across, whole)}

    def _signed(self, x):
        return Interval(x.value * self.sign, x.error)

    def _with_tail(self, turned, rows):
        return Interval.moved(lambda a, b: torch.cat([a, b[..., self.width :]], -1), turned, rows)


class NormThenRotationBounds:
    def __init__(self, input, weight, eps=1e-6, across_heads=False, weight_offset=0.0, **options):
        self.input, self.weight = input, weight
        self.rows = input.flatten(-2) if across_heads else input
        arguments = {
            "input": self.rows,
            "weight": weight.flatten() if across_heads and weight is not None else weight,
            "eps": eps,
            "weight_offset": weight_offset,
            "rounding": options.pop("norm_rounding", "once"),
        }
        self.norm = NormBounds(False, arguments, None)
        normed = self.norm.results()["out"].rounded(input.dtype)
        self.rotation = RotationBounds(input, **options, x=_reshaped(normed, input))

    def results(self):
        return self.rotation.results()

    def gradients(self, incoming):
        found = self.rotation.gradients(incoming)
        of_normed = _reshaped(found["input"].rounded(self.input.dtype), self.rows)
        of_norm = self.norm.gradients({"out": of_normed})
        found["input"] = _reshaped(of_norm["input"], self.input)
        if self.weight is not None:
            found["weight"] = _reshaped(of_norm["weight"], self.weight)
        return found


class ModulationBounds:
    """`input * (scale + offset) + addend`, with the arguments under the op's own `names`."""

    def __init__(self, arguments, names, offset):
        self.names, self.tensors = names, [arguments.get(name) for name in names]
        input, scale, addend = self.tensors
        self.x, self.factor = Interval.of(input), Interval.of(scale)
        self.factor = self.factor + offset if offset else self.factor
        self.addend = None if addend is None else Interval.of(addend)
        stepwise = arguments.get("rounding") == "stepwise"
        self.factor_dtype = scale.dtype if stepwise else FP32
        self.product_dtype = torch.promote_types(input.dtype, self.factor_dtype)

    def results(self):
        product = self.x * self.factor.rounded(self.factor_dtype)
        if self.addend is None:
            return {"out": product}
        return {"out": product.rounded(self.product_dtype) + self.addend}

    def gradients(self, incoming):
        grad = Interval.of(incoming["out"])
        terms = (grad * self.factor, grad * self.x, grad)
        return {
            name: term.sum_to_size(tensor.shape)
            for name, term, tensor in zip(self.names, terms, self.tensors)
            if tensor is not None
        }


class NormBounds:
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


def _columns(x, index):
    return Interval.moved(lambda t: t[..., index], x)


def _reshaped(x, like):
    return Interval.moved(lambda t: t.reshape(like.shape), x)
