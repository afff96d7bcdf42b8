"""Replaces the methods that gate a packed input, through which experts take every path."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

from torch import nn

from .._probe.gates import gate_of
from .._probe.isolation import Skip
from .._probe.samples import is_addressable, is_row_major
from ..ops.activation.operators import act_and_mul
from . import slots

# The name only spares us a probe of every method.
_NAME = re.compile(r"(^|_)(gate|\w*glu)$")


@functools.cache
def methods(cls: type) -> list[str]:
    """The names of those that could be such a gate."""
    found = ((name, inspect.getattr_static(cls, name)) for name in filter(_NAME.search, dir(cls)))
    return [name for name, f in found if inspect.isfunction(f) and f.__code__.co_argcount == 2]


@functools.cache
def replacement(name: str) -> slots.Method:
    def apply_gate(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        gate = gate_of(module, name)
        if isinstance(gate, Skip):
            slots.note(module, gate)
        elif len(args) == 1 and not kwargs and _has_pairs(x := args[0]):
            if gate.agrees(x):
                return act_and_mul(x, None, *gate.packed)
            slots.note(module, "its gate rounds at steps where the kernels do not")
        else:
            slots.note(module, "its gate's input is not one plain tensor with dense rows")
        return getattr(type(module), name)(module, *args, **kwargs)

    return apply_gate


def _has_pairs(x: Any) -> bool:
    return is_addressable(x) and is_row_major(x) and x.shape[-1] > 0 and x.shape[-1] % 2 == 0
