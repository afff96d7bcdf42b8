"""Runs backward passes, for an op and for its formula alike."""

from __future__ import annotations

import torch

from .cases import randn, tensors_of
from .compare import named
from .formulas import in_fp64


def with_leaves(arguments, names=None):
    """The arguments, with those in `names` (by default every tensor) requiring a gradient."""
    names = tensors_of(arguments) if names is None else names
    return {**arguments, **{name: arguments[name].detach().requires_grad_() for name in names}}


def incoming_for(result):
    """A random gradient for each tensor of a result."""
    return {name: randn(t.shape, t.dtype, t.device) for name, t in named(result).items()}


def gradients(function, arguments, incoming, names=None, **options):
    """The gradient of each argument, for a loss on the results that `incoming` names."""
    names = list(tensors_of(arguments) if names is None else names)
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
