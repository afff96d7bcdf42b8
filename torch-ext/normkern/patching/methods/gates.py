"""Replaces the methods that gate a packed input, through which experts take every path."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._probe.dependencies import is_from_torch, multiplies
from ..._probe.gates import KnownGate, gate_of
from ..._probe.isolation import Skip
from ..._probe.samples import is_addressable, is_row_major
from ...ops.activation.operators import act_and_mul
from .replacement import Replacement

# A name only decides whether a reader would look for the method in the report.
GATE_NAME = re.compile(r"(^|_)(gate|\w*glu)$")


class _GateMethod(Replacement[KnownGate]):
    verdicts = gate_of

    def launch(self, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        (gate,) = found
        if len(args) != 1 or kwargs or not _has_pairs(x := args[0]):
            raise Skip("its gate's input is not one plain tensor with dense rows")
        if not gate.agrees(x):
            raise Skip("its gate rounds at steps where the kernels do not")
        return act_and_mul(x, None, *gate.packed)


replacement = functools.cache(_GateMethod)


def candidates(cls: type) -> list[str]:
    """The names of the methods that take one argument, and could compute a product of it."""
    members = {name: f for base in reversed(cls.__mro__) for name, f in vars(base).items()}
    return [
        name
        for name, function in members.items()
        if inspect.isfunction(function)
        and function.__code__.co_argcount == 2
        and not (name == "forward" or name.startswith("__") or is_from_torch(function))
        and (GATE_NAME.search(name) or multiplies(function))
    ]


def _has_pairs(x: Any) -> bool:
    return is_addressable(x) and is_row_major(x) and x.shape[-1] > 0 and x.shape[-1] % 2 == 0
