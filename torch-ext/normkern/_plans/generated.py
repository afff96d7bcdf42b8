"""Turns lines of text into a function."""

from __future__ import annotations

import builtins
import functools
import itertools
import linecache
import re
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any, Callable

_MOST_TEXTS = 1024
_file_numbers = itertools.count()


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
        function = FunctionType(_compiled(text), {"__builtins__": builtins, **self.constants})
        function.__doc__ = text
        return function


def source_of(function: Callable[..., Any]) -> str:
    """Of a function that a `Namespace` has made."""
    return function.__doc__ or ""


def all_of(conditions: Sequence[str], result: str) -> list[str]:
    """The lines of an `if` that returns `result`."""
    first, *others = conditions or ["True"]
    return ["if (", f"    {first}", *(f"    and {c}" for c in others), "):", f"    return {result}"]


@functools.lru_cache(_MOST_TEXTS)
def _compiled(text: str) -> CodeType:
    """Sizes are constants and not text, so a new shape seldom needs the compiler."""
    filename = f"<normkern {next(_file_numbers)}>"
    module = compile(text, filename, "exec")
    code = next(value for value in module.co_consts if isinstance(value, CodeType))
    # Tracebacks read the text from there.
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    weakref.finalize(code, linecache.cache.pop, filename, None)
    return code
