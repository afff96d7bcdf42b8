"""The op in eager PyTorch, and the interval in which each element of its result must lie."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

import normkern as nk
from ops.families.linear.bounds import OTHER_STEPS, TERMS, TRUNCATION, assert_within, exact
from ops.reference import formulas
from ops.reference.bounds import activate, sigmoid
from ops.reference.intervals import FLOOR, Interval
from ops.support.tensors import FP32

from .paths import describe


def in_eager(input, index, routing_weights, gate_up, down, **options):
    """Every expert runs on every token. It is the exact formula for tensors in fp64."""
    biases = [options.pop(name, None) for name in ("gate_up_bias", "down_bias")]

    def project(rows, stack, bias):
        stack = exact(stack).to(input.dtype) if isinstance(stack, nk.Quantized) else stack
        product = rows @ stack.mT
        return product if bias is None else (product + bias[:, None]).to(input.dtype)

    gated = formulas.act_and_mul(project(input, gate_up, biases[0]), **options)
    results = project(gated, down, biases[1])
    is_chosen = (index >= 0) & (index < len(results))
    token = torch.arange(len(input), device=input.device)[:, None]
    weighted = results[index.where(is_chosen, 0), token] * routing_weights[..., None]
    wide = torch.promote_types(input.dtype, FP32)
    return weighted.where(is_chosen[..., None], 0).sum(1, dtype=wide).to(input.dtype)


def result_interval(input, index, routing_weights, gate_up, down, *, is_exact=False, **options):
    """It rounds where the op does, and holds for any order of each sum.

    `is_exact` says that the first product's sums have no error, which narrows the interval of a
    16-bit result to about one rounding.
    """
    dtype, (tokens, top) = input.dtype, index.shape
    options.pop("out", None)
    first, second = (options.pop(name, None) for name in ("gate_up_bias", "down_bias"))
    experts = index.flatten().long()
    rows = Interval.of(input.repeat_interleave(top, 0))
    both = _project(rows, experts, gate_up, first, dtype, is_exact)
    results = _project(_gate(both, dtype, **options), experts, down, second, dtype, False)

    weighted = results * Interval.of(routing_weights.reshape(-1, 1))
    weighted = weighted.rounded(torch.promote_types(dtype, routing_weights.dtype))
    is_chosen = ((experts >= 0) & (experts < len(down.data)))[:, None]
    slots = Interval.moved(
        lambda part: part.where(is_chosen, 0).view(tokens, top, input.shape[1]), weighted
    )
    total = slots.sum_to_size((tokens, 1, input.shape[1]))
    return Interval.moved(lambda part: part.squeeze(1), total)


def decoded(weights):
    """In fp64. The reference's decoder is slow, so a test of many calls runs it once."""
    return {name: exact(weights[name]) for name in ("gate_up", "down")}


def assert_result_within_bounds(arguments, where="", is_exact=False, stacks=None):
    """`stacks` are the `decoded` ones of `arguments`."""
    __tracebackhide__ = True
    found, interval = (
        nk.routed_experts(**arguments),
        result_interval(**arguments | (stacks or {}), is_exact=is_exact),
    )
    assert found.dtype == arguments["input"].dtype
    assert_within(found, interval, f"{describe(arguments)} {where}")
    return found


def _project(rows, experts, stack, bias, dtype, is_exact):
    weights = exact(stack)
    value, carried, magnitude = rows.value.new_zeros(3, len(experts), weights.shape[1])
    for expert in experts.unique().tolist():
        if 0 <= expert < len(weights):
            slots, weight = (experts == expert).nonzero()[:, 0], weights[expert]
            value[slots] = F.linear(rows.value[slots], weight)
            carried[slots] = F.linear(rows.error[slots], weight.abs())
            magnitude[slots] = F.linear(rows.value[slots].abs() + rows.error[slots], weight.abs())
    steps = 0 if is_exact else weights.shape[2] * TERMS[dtype] + OTHER_STEPS
    product = Interval(value, carried + steps * (TRUNCATION * magnitude + FLOOR))
    if bias is None:
        return _rising(lambda end: end, product, dtype)
    biases = bias.detach()[experts.clamp(0, len(bias) - 1)]
    return _rising(lambda end: end + biases, product, dtype)


def _gate(both, dtype, activation="silu", gate="first", limit=None, alpha=1.0, up_offset=0.0):
    g, u = map(Interval, *(formulas.split_gate(t, None, gate) for t in (both.value, both.error)))
    limit = torch.tensor(limit or math.inf).to(dtype).item()
    g = _rising(lambda end: end.clamp(max=limit), g, dtype)
    u = _rising(lambda end: end.clamp(-limit, limit).float() + up_offset, u, dtype)
    if alpha == 1:
        activated, _ = activate(activation, g)
    else:
        activated = g * sigmoid((g * alpha).rounded(dtype)).rounded(dtype)
    return (activated.rounded(dtype) * u).rounded(dtype)


def _rising(step, x, dtype):
    """Rounds `x`, and takes a step of eager code that keeps its order, so that no tie is open."""
    low, high = (step(end).to(dtype).double() for end in x.ends(dtype))
    error = (high - low) / 2
    return Interval((low + error).where(error.isfinite(), x.value), error)
