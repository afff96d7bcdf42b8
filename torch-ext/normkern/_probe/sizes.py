"""What code under probe gets for a batch size or a sequence length."""

from __future__ import annotations

import operator
from typing import Any, Callable, NoReturn

from .isolation import Unrelated


class LeadingSize:
    """Code may make shapes from it, but neither branch on it nor let it into its arithmetic.

    It is not an `int`, because `math.log` and the like would read one without asking.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def __index__(self) -> int:
        return self.size

    def __neg__(self) -> LeadingSize:
        return type(self)(-self.size)

    def refuse(self, *_: object) -> NoReturn:
        raise Unrelated("it depends on the input's leading sizes")


class ComparableSize(LeadingSize):
    """For a verdict that holds only where the same sizes are equal, and the same ones are 1."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LeadingSize) and other != 1:
            self.refuse()
        return self.size == getattr(other, "size", other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Count(int):
    """A leading size for code that has to give it to `arange`, which takes only an `int`."""

    def refuse(self, *_: object) -> NoReturn:
        raise Unrelated("it depends on the number of tokens")


def _staying_a_count(name: str) -> Callable[..., Any]:
    def method(self: Count, other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        return Count(getattr(int, name)(self, other)) if isinstance(other, int) else NotImplemented

    return method


def _staying_leading(function: Callable[[int, int], int]) -> Callable[..., LeadingSize]:
    def method(self: LeadingSize, other: Any) -> LeadingSize:
        if not isinstance(other, (int, LeadingSize)):
            self.refuse()
        return type(self)(function(self.size, operator.index(other)))

    return method


for _name in ("add", "sub", "mul", "floordiv"):
    setattr(LeadingSize, f"__{_name}__", _staying_leading(getattr(operator, _name)))
for _name in ("add", "mul"):
    setattr(LeadingSize, f"__r{_name}__", getattr(LeadingSize, f"__{_name}__"))
# Whatever else it lacks raises a TypeError, which also ends the probe.
for _name in ("eq", "ne", "hash", "bool", "int", "float"):
    setattr(LeadingSize, f"__{_name}__", LeadingSize.refuse)

for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Count, _method, _staying_a_count(_method))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "truediv", "rtruediv"):
    setattr(Count, f"__{_name}__", Count.refuse)
