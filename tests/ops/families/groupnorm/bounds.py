"""How far each element of a norm over channels may lie from its value in fp64."""

from __future__ import annotations

import torch

from ops.reference import formulas
from ops.reference.formulas import along_channels, in_fp64
from ops.support.backward import training_step
from ops.support.placement import place
from ops.support.tensors import randn, tensors_of

FP32_ROUNDING = 2.0**-24
# A few dozen steps in fp32: the sums, an approximate root, and an approximate exponential.
ARITHMETIC = 64 * FP32_ROUNDING
LARGEST_SLOPE, LARGEST_CURVATURE = 1.1, 0.5  # Of SiLU.


def incoming_like(x):
    """A gradient that follows the input, so that neither of its sums over a group cancels."""
    noise = randn(x.shape, torch.float32, x.device, mean=0.5)
    return (noise + x.detach().float().nan_to_num().clamp(-2, 2)).to(x.dtype)


def slacks(arguments, incoming):
    """The error that each result may have before its last rounding."""
    exact, groups = in_fp64(arguments), arguments.get("num_groups")
    x, eps, rounding = exact["input"], exact["eps"], torch.finfo(incoming.dtype).eps / 2

    def average(values):
        if not groups:
            return values.mean(1, keepdim=True)
        grouped = values.reshape(len(x), groups, -1)
        return grouped.mean(-1, keepdim=True).expand_as(grouped).reshape(x.shape)

    mean = average(x) if groups else torch.zeros_like(x)
    variance = average((x - mean).square())
    if exact.get("eps_on") == "length":
        rstd = variance.clamp_min(eps**2 / x.shape[1]).rsqrt()
    else:
        rstd = (variance + eps).rsqrt()
    n = (x - mean).abs() * rstd
    w = along_channels(exact["weight"], x).abs() if "weight" in exact else 1.0
    b = along_channels(exact["bias"], x).abs() if "bias" in exact else 0.0

    of_n = ARITHMETIC * (n + 1) + 2 * FP32_ROUNDING * mean.abs() * rstd
    steps = {"once": 0, "stepwise": 3, "narrow": 4}[exact.get("rounding", "once")]
    of_y = w * (of_n + n * ((1 + rounding) ** steps - 1)) + ARITHMETIC * b
    g = incoming.double().abs()
    of_g = ARITHMETIC * g
    if exact["activation"]:
        of_y = of_y + rounding * (w * n + b + of_y) + ARITHMETIC
        of_g = of_g + g * LARGEST_CURVATURE * of_y
        of_y, g = LARGEST_SLOPE * of_y, LARGEST_SLOPE * g
    of_gn, others = of_g * n + g * of_n, [0, *range(2, x.dim())]
    along_n = n * average(w * of_gn) + of_n * average(w * g * n)
    return {
        "out": of_y,
        "input": rstd * (w * of_g + average(w * of_g) + along_n),
        "weight": of_gn.sum(others),
        "bias": of_g.sum(others),
    }


def assert_near_reference(found, arguments, incoming, where):
    """`found` has the result as "out", and any of the gradients."""
    __tracebackhide__ = True
    exact = training_step(formulas.over_channels, in_fp64(arguments), incoming.double())
    slack, like = slacks(arguments, incoming), {"out": incoming, **tensors_of(arguments)}
    failures = []
    for name, actual in found.items():
        assert (actual.dtype, actual.shape) == (like[name].dtype, like[name].shape), where
        kind = torch.finfo(actual.dtype)
        bound = slack[name] + kind.eps / 2 * (exact[name].abs() + slack[name] + 2 * kind.tiny)
        # A long sum may overflow fp16, and rightly so.
        ours, theirs = (t.clamp(-kind.max, kind.max) for t in (actual, exact[name]))
        wrong = ~((ours - theirs).abs() <= bound)
        if wrong.any():
            first, last = (tuple(index) for index in wrong.nonzero()[[0, -1]].tolist())
            failures.append(
                f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} elements, from {first} "
                f"to {last}; the first is {actual[first].item():.9g}, not "
                f"{exact[name][first].item():.9g} ± {bound[first].item():.3g}"
            )
    assert not failures, "\n".join([str(where), *failures])


def check_bounds(case, device, gradient_memory=None, **values):
    """The result and all gradients of one case."""
    __tracebackhide__ = True
    arguments = case.example(device, **values)
    incoming = place(incoming_like(arguments["input"]), gradient_memory or case.memory)
    where = f"{case}, {values}, gradient in {gradient_memory or 'the same layout'}"
    assert_near_reference(training_step(case.op, arguments, incoming), arguments, incoming, where)
