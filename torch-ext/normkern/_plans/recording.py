"""Runs calls on real tensors, and writes them down as a function."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from .._dispatch.checks import PLAIN_TENSORS
from .._dispatch.recorded import Recorded
from .._probe.samples import is_addressable
from ..quantized import Quantized
from .generated import Namespace
from .step import Step

_SMALL = 8  # Integers from here on may be sizes or positions, and get names in place of digits.


class Opaque:
    """A value that a plan passes on, and about which it may decide nothing."""

    __slots__ = ("name", "value")

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    @property
    def is_predictable(self) -> bool:
        """Whether the signature fixes the shape, dtype and layout of what is computed from it."""
        return type(self.value) in (int, float, bool, *PLAIN_TENSORS)


class Items(list[Any]):
    """The stand-ins for a list's items. A call gets the list itself, which it may write to."""

    whole: Opaque


class _Line(NamedTuple):
    targets: list[str]
    expression: str
    reads: set[str]
    # Any other call stays even if nothing needs its result. It may write, or save tensors for
    # autograd, and a checkpoint's two passes must save the same ones.
    is_optional: bool


class Recording:
    def __init__(self, owner: nn.Module) -> None:
        self._names = Namespace(["owner"])
        self.owner = Opaque("owner", owner)
        self._parameters = ["owner"]
        self._lines: list[_Line] = []
        self._conditions: list[Callable[[], bool]] = []
        self._unpredictable: set[str] = set()

    def input(self, hint: str, value: Any) -> Any:
        """The next parameter of the function."""
        self._parameters.append(self._names.fresh(hint))
        return self._standin(self._parameters[-1], value)

    def passed(self, value: Any) -> Opaque:
        """The same, for a value of which the signature says nothing."""
        self._parameters.append(self._names.fresh("passed"))
        return Opaque(self._parameters[-1], value)

    def require(self, condition: Callable[[], bool]) -> None:
        """The function returns None, before it does anything, once `condition` is false."""
        self._conditions.append(condition)

    def call(self, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        """Of a function, or of a method of the first argument. It returns tensors or nothing."""
        # A method's integers may be sizes, which must not make the text differ between shapes.
        limit = _SMALL if isinstance(function, str) else math.inf
        result, line = self._run(function, args, kwargs, limit)
        is_many = type(result) in (tuple, list)
        values = result if is_many else [] if result is None else [result]
        names = ["_" if value is None else self._names.fresh("y") for value in values]
        self._lines.append(
            line._replace(targets=[*names, ""] if is_many and len(names) == 1 else names)
        )
        found = [v if v is None else Recorded(n, v, self.call) for n, v in zip(names, values)]
        return tuple(found) if is_many else found[0] if found else None

    def call_model(self, function: Callable[..., Any], *args: Any, is_predictable: bool) -> Any:
        """Of the model's own code, which may return anything."""
        result, line = self._run(function, args, {}, _SMALL)
        name = self._names.fresh("y")
        self._lines.append(line._replace(targets=[name]))
        if is_predictable and self._unpredictable.isdisjoint(line.reads):
            return self._standin(name, result)
        self._unpredictable.add(name)
        return Opaque(name, result)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A kernel declines a call with a `ValueError`, which drops what was recorded in here."""
        length = len(self._lines)
        try:
            yield
        except ValueError as error:
            error.__traceback__ = None  # In Python 3.12 it would close a cycle around the tensors.
            del self._lines[length:]

    def function(self, results: Sequence[Any]) -> Callable[..., Any]:
        """It leaves out what no result needs, and frees each tensor after its last use."""
        needed: set[str] = set()
        lines = [f"return {self._text(tuple(results), needed)}"]
        for targets, expression, reads, is_optional in reversed(self._lines):
            if is_optional and needed.isdisjoint(targets):
                continue
            if done := sorted({*reads, *targets} - {*needed, *self._parameters, "", "_"}):
                lines.append(f"del {', '.join(done)}")
            lines.append(f"{', '.join(targets).strip()} = {expression}" if targets else expression)
            needed |= reads
        if len(lines) > 1 and lines[1].startswith("del "):
            del lines[1]
        lines += [f"if not {self._names.name(each)}(): return None" for each in self._conditions]
        return self._names.function("plan", self._parameters, reversed(lines))

    def _standin(self, name: str, value: Any) -> Recorded | Opaque:
        if is_addressable(value):
            return Recorded(name, value, self.call)
        opaque = Opaque(name, value)
        if not opaque.is_predictable:
            self._unpredictable.add(name)
        return opaque

    def _run(
        self, function: Any, args: Any, kwargs: dict[str, Any], limit: float
    ) -> tuple[Any, _Line]:
        reads: set[str] = set()
        texts = [self._text(value, reads, limit) for value in args]
        texts += [f"{name}={self._text(value, reads)}" for name, value in kwargs.items()]
        args, kwargs = real(args), {name: real(value) for name, value in kwargs.items()}
        if isinstance(function, str):
            callee, result = (
                f"{texts.pop(0)}.{function}",
                getattr(args[0], function)(*args[1:], **kwargs),
            )
        else:
            callee, result = self._names.name(function), function(*args, **kwargs)
        is_optional = isinstance(function, str) or function is torch.view_as_real
        return result, _Line([], f"{callee}({', '.join(texts)})", reads, is_optional)

    def _text(self, value: Any, reads: set[str], limit: float = _SMALL) -> str:
        value = value.whole if type(value) is Items else value
        if type(value) in (Recorded, Opaque):
            reads.add(value.name)
            return value.name
        if type(value) in (int, float):
            is_literal = abs(value) < (limit if type(value) is int else math.inf)
            return repr(value) if is_literal else self._names.name(value, _hint(value))
        if value is None or type(value) in (bool, str):
            return repr(value)
        if type(value) is Quantized:
            fields = ", ".join(self._text(field, reads) for field in vars(value).values())
            return f"{self._names.name(Quantized)}({fields})"
        if _has_parts(value):
            items = ", ".join(self._text(item, reads) for item in value) + "," * (len(value) == 1)
            if type(value) in (tuple, list):
                return f"({items})" if type(value) is tuple else f"[{items}]"
            return f"{self._names.name(type(value))}(({items}))"
        assert not isinstance(value, Tensor), "a plan must not keep a tensor"
        return self._names.name(value, _hint(value))


def real(value: Any) -> Any:
    """With its real value in place of each stand-in."""
    if type(value) is Recorded:
        return value.tensor
    if type(value) in (Opaque, Items):
        return getattr(value, "whole", value).value
    if type(value) is Quantized:
        return Quantized(*map(real, vars(value).values()))
    return type(value)(map(real, value)) if _has_parts(value) else value


def _has_parts(value: Any) -> bool:
    return type(value) in (tuple, list) or isinstance(value, Step)


def _hint(constant: Any) -> str | None:
    if type(constant) in (float, torch.dtype):
        return str(constant).removeprefix("torch.").replace("-", "minus_").upper()
    return "SIZE" if type(constant) is int else None
