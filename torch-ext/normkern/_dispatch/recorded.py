"""A stand-in for a tensor, which lets `patch` write down the calls that are made with it."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, Callable

from torch import Tensor

# The methods that only describe a tensor. A recording is replayed on tensors that agree in these.
_QUERIES = frozenset(("dim", "is_contiguous", "numel", "size", "stride"))


class Recorded:
    """`record(function, *args)` calls `function` on the real tensors, and notes that it did.

    In place of a function it takes the name of a method.
    """

    __slots__ = ("name", "record", "tensor")

    def __init__(self, name: str, tensor: Tensor, record: Callable[..., Any]) -> None:
        self.name, self.tensor, self.record = name, tensor, record

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.tensor, name)
        is_operation = callable(value) and name not in _QUERIES
        return partial(self.record, name, self) if is_operation else value

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        return args[0].record(function, *args, **(kwargs or {}))

    def __add__(self, other: Any) -> Any:
        return self.record(operator.add, self, other)

    def __neg__(self) -> Any:
        return self.record(operator.neg, self)

    def __getitem__(self, index: Any) -> Any:
        return self.record(operator.getitem, self, index)
