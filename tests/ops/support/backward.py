"""Runs backward passes, for an op and for its formula alike."""

from __future__ import annotations

import torch

from ops.reference.formulas import in_fp64

from .compare import assert_accurate, assert_near, named
from .tensors import floats_of, randn


def with_leaves(arguments, names=None):
    """The arguments, with those in `names` (by default all floats) requiring a gradient."""
    names = floats_of(arguments) if names is None else names
    return {**arguments, **{name: arguments[name].detach().requires_grad_() for name in names}}


def incoming_for(result):
    """A random gradient for each tensor of a result."""
    return {name: randn(t.shape, t.dtype, t.device) for name, t in named(result).items()}


def gradients(function, arguments, incoming, names=None, **options):
    """The gradient of each argument, for a loss on the results that `incoming` names."""
    names = list(floats_of(arguments) if names is None else names)
    arguments = with_leaves(arguments, names)
    result = named(function(**arguments))
    found = torch.autograd.grad(
        [result[name] for name in incoming],
        [arguments[name] for name in names],
        list(incoming.values()),
        allow_unused=True,
        **options,
    )
    return {name: gradient for name, gradient in zip(names, found) if gradient is not None}


def expected_gradients(formula, arguments, incoming, names=None):
    """Eager PyTorch's gradients and the exact ones, as `assert_accurate` takes them."""
    return (
        gradients(formula, arguments, incoming, names),
        gradients(formula, in_fp64(arguments), in_fp64(incoming), names),
    )


def both_ways(function, arguments, names=None, incoming=None):
    """The result of inference, and the gradients of `names`. The incoming one defaults to it."""
    result = named(function(**arguments))
    if names is not None and not names:
        return result
    return {**result, **gradients(function, arguments, incoming or result, names)}


def training_step(function, arguments, incoming=None):
    """The result and every gradient, from one forward pass. `incoming` defaults to the result."""
    leaves = with_leaves(arguments)
    out, tensors = function(**leaves), floats_of(leaves)
    incoming = out.detach() if incoming is None else incoming
    found = torch.autograd.grad(out, list(tensors.values()), incoming)
    return {"out": out.detach(), **dict(zip(tensors, found))}


def with_incoming(case, shape, device):
    """Arguments for a case, and a random gradient for each tensor of its result, if it has any."""
    arguments = case.arguments(shape, device)
    return arguments, incoming_for(case.op(**arguments)) if case.formula else {}


def stable_part(case, found):
    """Of these gradients, all but the sums over rows, whose order follows the launch."""
    return {name: found[name] for name in case.stable_gradients()}


def reached_from(names, incoming):
    """The incoming gradients with a path to `names`. A norm's parameters come after its sum."""
    return {"out": incoming["out"]} if {*names} <= {"weight", "bias"} else incoming


def assert_accurate_gradients(case, arguments, incoming, where="", names=None):
    __tracebackhide__ = True
    found = gradients(case.op, arguments, incoming, names)
    assert_accurate(found, *expected_gradients(case.formula, arguments, incoming, names), where)


def assert_accurate_penalty(case, arguments):
    """The gradients of a penalty on the gradients of an fp32 call."""
    __tracebackhide__ = True

    def of_a_penalty(function, arguments, names):
        arguments = with_leaves(arguments, names)
        leaves = [arguments[name] for name in names]
        # The cube gives a linear op a second derivative too.
        loss = named(function(**arguments))["out"].pow(3).sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        return dict(zip(names, torch.autograd.grad(penalty, leaves)))

    for names in case.subsets(arguments):
        exact = of_a_penalty(case.formula, in_fp64(arguments), names)
        assert_near(of_a_penalty(case.op, arguments, names), exact)
