"""Turns lines of text into a function."""

from __future__ import annotations

import builtins
import functools
import linecache
import re
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any, Callable


class Namespace:
    """The objects to which generated code refers, each under a name that says what it is."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        """A name that nothing has yet: `hint` itself, or that with a number."""
        name = hint = re.sub(r"\W", "", hint)
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def name(self, value: Any, hint: str | None = None) -> str:
        if id(value) not in self._names:
            hint = hint or getattr(value, "__name__", None) or type(value).__name__.upper()
            name = self._names[id(value)] = self.fresh(hint.replace("lambda", "function"))
            self.constants[name] = value
        return self._names[id(value)]

    def function(
        self, name: str, parameters: Sequence[str], lines: Iterable[str]
    ) -> Callable[..., Any]:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
        return FunctionType(_compiled(text), {"__builtins__": builtins, **self.constants})


def source_of(function: Callable[..., Any]) -> str:
    """Of a function that a `Namespace` has made."""
    return "".join(linecache.getlines(function.__code__.co_filename))


def all_of(conditions: Sequence[str], result: str) -> list[str]:
    """The lines of an `if` that returns `result`."""
    first, *others = conditions or ["True"]
    return ["if (", f"    {first}", *(f"    and {c}" for c in others), "):", f"    return {result}"]


@functools.cache
def _compiled(text: str) -> CodeType:
    """Sizes are constants and not text, so a new shape seldom needs the compiler."""
    filename = f"<normkern {hash(text):x}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    module = compile(text, filename, "exec")
    return next(value for value in module.co_consts if isinstance(value, CodeType))
