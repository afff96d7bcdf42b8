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
    """The bits of a quantised weight's tensors, by name."""
    weight = arguments.get("weight")
    parts = named(weight) if isinstance(weight, nk.Quantized) else {}
    return {f"weight.{name}": bits(part) for name, part in parts.items()}


def with_options_on(device, arguments):
    """Moves the tensors that a format or a quantised weight holds."""
    moved = dict(arguments)
    if "format" in arguments:
        moved["format"] = format_on(device, arguments["format"])
    if weight_parts(arguments):
        moved["weight"] = quantized_on(device, arguments["weight"])
    return moved
