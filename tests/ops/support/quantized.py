"""The tensors inside a `Quantized` argument, which `tensors_of` does not see."""

from __future__ import annotations

import dataclasses

import normkern as nk

from .compare import bits, named
from .formats import format_on


def map_parts(function, quantized):
    """`function` gets a float8 tensor as its bytes, since few of PyTorch's ops take float8."""
    parts = {
        name: function(bits(part)).view(part.dtype) if part.element_size() == 1 else function(part)
        for name, part in named(quantized).items()
    }
    return dataclasses.replace(quantized, **parts)


def quantized_on(device, quantized):
    """A copy, also on its own device."""
    moved = map_parts(lambda part: part.to(device, copy=True), quantized)
    return dataclasses.replace(moved, format=format_on(device, quantized.format))


def weight_parts(arguments):
    """The bits of the quantised weights' tensors, by name."""
    weights = _quantized_weights(arguments).items()
    return {
        f"{key}.{name}": bits(t) for key, weight in weights for name, t in named(weight).items()
    }


def with_options_on(device, arguments):
    """Moves the tensors that a format or a quantised weight holds."""
    moved = dict(arguments)
    if "format" in arguments:
        moved["format"] = format_on(device, arguments["format"])
    for name, weight in _quantized_weights(arguments).items():
        moved[name] = quantized_on(device, weight)
    return moved


def _quantized_weights(arguments):
    names = ("weight", "gate_up", "down")
    return {n: arguments[n] for n in names if isinstance(arguments.get(n), nk.Quantized)}
