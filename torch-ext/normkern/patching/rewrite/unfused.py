"""Generates the forward for a small input, which runs PyTorch's own ops.

It calls Linears and patched norms without Python's layers, which wins back the host time that the
look at the input's size has cost.
"""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any

from ..fusing import effects
from ..steps import ChannelNormCall, NormCall
from ..steps.site import is_unary
from . import source
from .names import Names, Other
from .writer import Writer

# Each does what `module(x)` does, whatever the module has become.
_CALLERS = {
    Other.LINEAR: effects.call_linear,
    NormCall: effects.call_small_norm,
    ChannelNormCall: effects.call_small_norm,
}


def build(names: Names) -> FunctionType | None:
    """None if the function has no such call."""
    tree = source.parse(names.function)
    writer = Writer(tree)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    for call in [each for each in calls if is_unary(each) and not each.keywords]:
        caller: Any = names.path(call.func) and _CALLERS.get(names.meaning(call.func).kind)
        if caller:
            with writer.at(call):
                call.func, call.args = writer.expression("$f", f=caller), [call.func, *call.args]
    constants = writer.names.constants
    return source.build(tree, names.function, constants) if constants else None
