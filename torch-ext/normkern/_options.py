"""Options in the form that operators take them. torch-ext/binding/ reads the same numbers."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

# The bits of a norm's `flags`.
CENTERED = 1
STEPWISE = 2
SIGMOID_GATE = 4
GATE_FIRST = 8

SILU, GELU, GELU_TANH = range(3)

FP8_STATIC, FP8_ROWS, FP8_GROUPS, NVFP4_BLOCKS, MXFP8_BLOCKS, MXFP4_BLOCKS = range(6)

ROUNDINGS = {"once": 0, "stepwise": STEPWISE}
GATES = {"silu": 0, "sigmoid": SIGMOID_GATE}
ACTIVATIONS = {"silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}
GELU_APPROXIMATIONS = {"none": GELU, "tanh": GELU_TANH}


class Encoding(NamedTuple):
    """A format, as the trailing arguments of a quantising operator."""

    scheme: int
    given_scale: Tensor | None = None
    group_size: int = 0
    divisor: float = 1.0
    power_of_two: bool = False
    swizzled: bool = False


def choose(name: str, value: str, choices: dict[str, int]) -> int:
    """The number for `value`, which the caller passed as the argument `name`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
    return choices[value]
