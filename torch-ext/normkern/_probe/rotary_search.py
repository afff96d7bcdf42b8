"""Tells, before any real call, whether a function is a rotary embedding.

It tries the usual orders of arguments and shapes of tables. A yes only makes the function's calls
worth a look: `rotary_calls` probes each kind of call when it comes.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

import torch
from torch import nn

from . import rotations
from .dependencies import Dependencies, multiplies
from .isolation import Skip, isolated
from .rotary_calls import function_of, identity_of

# All leading sizes are the same, so a table broadcasts wherever the function puts its dimensions.
_SIZE, _WIDTH = 7, 16
_RANKS = ((4, 3), (4, 2), (4, 4), (3, 2), (3, 3))  # Of the input, and of the tables.

_known: dict[Any, bool] = {}


def rotates(callee: Any) -> bool:
    if isinstance(callee, type) or (isinstance(callee, nn.Module) and _has_state(callee)):
        return False
    try:
        identity, function = identity_of(callee), function_of(callee)
    except (Skip, AttributeError):
        return False
    if not multiplies(getattr(function, "__func__", function)):
        return False
    if identity not in _known:
        _known[identity] = isolated(_search, function) is True
    return _known[identity]


def _has_state(module: nn.Module) -> bool:
    return bool(module._modules or module._parameters or module._buffers)


def _search(function: Callable[..., Any]) -> bool:
    Dependencies().add(function)  # It refuses code with effects, before that could run.
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in positional)
    for rotated, tables in itertools.product((1, 2), ("two", "pair", "complex")):
        if not required <= rotated + 1 + (tables == "two") <= len(positional):
            continue

        def call(tensors: list[Any], count: int = rotated, is_pair: bool = tables == "pair") -> Any:
            rest = [tuple(tensors[count:])] if is_pair else tensors[count:]
            return function(*tensors[:count], *rest)

        for outlines in _outlines(rotated, is_complex=tables == "complex"):
            with suppress(Skip):
                rotations.recognise(call, outlines, torch.device("cpu"), None)
                return True
    return False


def _outlines(rotated: int, is_complex: bool) -> Iterator[list[rotations.Outline]]:
    def outline(dtype: torch.dtype, rank: int, width: int) -> rotations.Outline:
        return rotations.Outline(dtype, (*[_SIZE] * (rank - 1), width), tuple(range(rank)))

    for (rank, table_rank), width in itertools.product(_RANKS, (_WIDTH, _WIDTH // 2)):
        dtypes = [torch.complex64] if is_complex else [torch.float32] * 2
        tables = [outline(dtype, table_rank, width) for dtype in dtypes]
        yield [outline(torch.float32, rank, _WIDTH)] * rotated + tables
