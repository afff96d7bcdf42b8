"""The interval in which each element of a product, and of its gradients, must lie."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import normkern as nk
from ops.reference import codes
from ops.reference.intervals import FLOOR, UNIT, Interval
from ops.support.backward import gradients
from ops.support.compare import assert_same_kind
from ops.support.tensors import BF16, FP16, FP32, tensors_of

from .paths import describe

# Tensor cores truncate, so each addend may cost a whole last place of the sum.
TRUNCATION = 2 * UNIT
# The roundings of the scales, of the bias and of the sum over the warps that share a row.
OTHER_STEPS = 24
# The kernel splits an input into this many bf16 addends.
TERMS = {BF16: 1, torch.float8_e4m3fn: 1, FP16: 2, FP32: 3}


def exact(operand):
    """A tensor or a `Quantized` in fp64."""
    if isinstance(operand, nk.Quantized):
        return codes.values(operand).to(operand.data.device)
    return operand.detach().double()


def in_eager(input, weight, bias=None, out_dtype=None):
    """The op in PyTorch. It is the exact formula for an input in fp64."""
    wide = torch.promote_types(input.dtype, FP32)
    sums = F.linear(input.to(wide), exact(weight).to(wide), None if bias is None else bias.to(wide))
    return sums.to(out_dtype or input.dtype)


def result_interval(input, weight, bias=None, **_):
    """It holds for any order of the sum, so it grows with the width."""
    x, w = exact(input), exact(weight)
    value, magnitude = x @ w.T, x.abs() @ w.abs().T
    if bias is not None:
        value, magnitude = value + exact(bias), magnitude + exact(bias).abs()
    addends = x.shape[-1] * TERMS[input.data.dtype]
    return Interval(value, (addends + OTHER_STEPS) * (TRUNCATION * magnitude + FLOOR))


def gradient_intervals(incoming, weight):
    """The weight is rounded to the gradient's dtype, and cuBLAS may round partial sums to it."""
    grad, w, limits = exact(incoming), exact(weight), torch.finfo(incoming.dtype)
    relative = limits.eps + (len(w) + OTHER_STEPS) * TRUNCATION
    subnormal = limits.tiny * limits.eps * (grad.abs().sum(-1, keepdim=True) + len(w))
    rows = grad.unsqueeze(0).flatten(0, -2)
    return {
        "input": Interval(grad @ w, relative * (grad.abs() @ w.abs()) + subnormal),
        "bias": Interval(rows.sum(0), len(rows) * UNIT * rows.abs().sum(0)),
    }


def assert_within(found, interval, where):
    """A failure says where the wrong elements lie, since their pattern points to the fault."""
    __tracebackhide__ = True
    assert found.shape == interval.value.shape, f"{where}: the shape is {list(found.shape)}"
    wrong = interval.excludes(found.detach())
    if not wrong.any():
        return
    wrong, found, value, error = (
        tensor.detach().reshape(-1, wrong.shape[-1]).cpu()
        for tensor in (wrong, found, interval.value, interval.error)
    )
    distance = (found.double() - value).abs().nan_to_num(torch.inf).where(wrong, -1.0)
    worst = divmod(int(distance.argmax()), wrong.shape[-1])
    rows, columns = (wrong.any(dim).nonzero().flatten().tolist() for dim in (1, 0))
    raise AssertionError(
        f"{where}: {int(wrong.sum())} of {wrong.numel()} elements are wrong, "
        f"{int(found[wrong].isnan().sum())} of them NaN, in {len(rows)} rows {rows[:12]} and "
        f"{len(columns)} columns {columns[:12]}. The worst, at {worst}, is {found[worst]:.9g} "
        f"and not {value[worst]:.9g} ± {error[worst]:.3g}"
    )


def assert_result_within_bounds(arguments, where=""):
    __tracebackhide__ = True
    found = nk.quantized_linear(**arguments)
    assert_within(found, result_interval(**arguments), f"{describe(arguments)} {where}")
    return found


def assert_exact(arguments, where=""):
    """For operands whose sums fp32 holds exactly: the result is their one rounding."""
    __tracebackhide__ = True
    found, value = nk.quantized_linear(**arguments), result_interval(**arguments).value
    assert_within(found, Interval(value, torch.zeros_like(value)), f"{describe(arguments)} {where}")
    return found


def assert_gradients_within_bounds(arguments, incoming, names=None, where=""):
    __tracebackhide__ = True
    names = list(tensors_of(arguments)) if names is None else names
    found = gradients(nk.quantized_linear, arguments, {"out": incoming}, names)
    assert_same_kind(found, {name: arguments[name] for name in names}, where)
    intervals = gradient_intervals(incoming, arguments["weight"])
    for name, gradient in found.items():
        assert_within(gradient, intervals[name], f"{describe(arguments)} {where}, {name}.grad")
