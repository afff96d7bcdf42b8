"""What a piece of code reads besides its arguments: globals, closures and class attributes."""

from __future__ import annotations

import dis
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from logging import Logger
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .isolation import Unrelated

ABSENT: Any = object()
SCALARS = (type(None), bool, int, float, str, torch.dtype)
# No sample shows what these will give next.
_UNSTEADY = ("random", "secrets", "time", "os", "numpy.random")
_UNCHANGING = (*SCALARS, complex, Enum, Logger, BuiltinFunctionType, type(cache(int)))
# A probe would leave a trace through these instructions, builtins and methods.
_WRITES_OUTSIDE = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_EFFECTS = {"print", "open", "input", "next", "setattr", "delattr", "exec", "eval", "breakpoint"}
_WRITES_TO_CONTAINERS = {"STORE_SUBSCR", "append", "add", "extend", "pop", "setdefault", "update"}


class Dependencies:
    """Remembers the values, to tell later whether any has changed. `owner` is the class of self."""

    def __init__(self, owner: type = object) -> None:
        self._classes = [cls for cls in owner.__mro__ if cls not in (nn.Module, object)]
        self.watched: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[object] = set()

    def unchanged(self) -> bool:
        for read, value in self.watched:
            if read() is not value and not same(read(), value):
                return False
        return True

    def literals(self) -> list[float]:
        """The floats that are written in the code."""
        codes = (value for _, value in self.watched if isinstance(value, CodeType))
        return [number for code in codes for number in code.co_consts if type(number) is float]

    def add_attribute(self, name: str, names: Collection[str] = ()) -> None:
        """What the class has, or lacks, under `name`, for code that mentions `names`."""
        for cls in self._classes:
            if self._watch(cls, vars(cls), name, set(names)) and "super" not in names:
                break

    def add(self, value: Any, names: set[str] | None = None) -> None:
        """A function, or an object from which the code at hand may read any of `names`."""
        names = names or set()
        origin = _origin(value)
        if isinstance(value, Tensor) or origin.startswith("numpy.random") or origin in _UNSTEADY:
            raise Unrelated("it reads outside state, such as a tensor or a random generator")
        if isinstance(value, (staticmethod, classmethod, MethodType)):
            self.add(value.__func__)
        elif isinstance(value, (property, partial)):
            self.add(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, FunctionType):
            if not _is_torch(origin) or value.__name__ == "forward":
                self._add_function(value)
        elif isinstance(value, (tuple, list, set, frozenset, dict)):
            self._add_container(value, names)
        elif isinstance(value, (ModuleType, type, nn.Module)):
            self._add_namespace(value, names)
        elif not (isinstance(value, _UNCHANGING) or value is ABSENT or _is_torch(origin)):
            raise Unrelated(f"it reads a {type(value).__name__} from outside, which may change")

    def _add_container(self, container: Any, names: set[str]) -> None:
        items = container.values() if isinstance(container, dict) else container
        if not isinstance(container, (tuple, frozenset)):
            if names & _WRITES_TO_CONTAINERS:
                raise Unrelated("it writes to outside state")
            self.watched.append((partial(tuple, items), tuple(items)))
        if id(container) not in self._seen:
            self._seen.add(id(container))
            for item in items:
                self.add(item, names)

    def _add_namespace(self, namespace: Any, names: set[str]) -> None:
        is_torchs = is_from_torch(namespace)
        asks_for_absent = not is_torchs and not names.isdisjoint(("getattr", "hasattr"))
        for holder in namespace.__mro__[:-1] if isinstance(namespace, type) else [namespace]:
            inside = vars(holder)
            for name in names if asks_for_absent else names.intersection(inside):
                # Of torch, only the functions that are written in Python ever get replaced.
                if not is_torchs or isinstance(inside[name], (FunctionType, ModuleType)):
                    self._watch(holder, inside, name, names)

    def _add_function(self, function: FunctionType) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        steps = list(_instructions(function.__code__))
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        names |= {step.opname for step in steps} & {*_WRITES_OUTSIDE, *_WRITES_TO_CONTAINERS}
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        stored = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        if "random" in names:
            raise Unrelated("it draws random numbers")
        if (
            names & _WRITES_OUTSIDE
            or loaded & _EFFECTS
            or stored & {*function.__code__.co_freevars}
        ):
            raise Unrelated("it has effects, such as writing to an attribute")
        # Reloading a file in a notebook replaces these, and keeps the function.
        for part in filter(partial(getattr, function), ("__code__", "__defaults__")):
            self.watched.append((partial(getattr, function, part), getattr(function, part)))
        for name in loaded.intersection(function.__globals__):
            self._watch(function.__globals__, function.__globals__, name, names)
        for name in names:
            if any(name in vars(cls) for cls in self._classes):
                self.add_attribute(name, names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if cell == CellType():
                raise Unrelated(f"its variable {name} has no value yet")
            if name != "__class__":
                self.watched.append((partial(getattr, cell, "cell_contents"), cell.cell_contents))
                self.add(cell.cell_contents, names)

    def _watch(self, holder: object, values: Mapping[str, Any], name: str, names: set[str]) -> bool:
        """Returns whether there is a value."""
        value = values.get(name, ABSENT)
        if (id(holder), name) not in self._seen and not isinstance(value, ModuleType):
            self.watched.append((partial(values.get, name, ABSENT), value))
        if (visit := (id(holder), name, frozenset(names))) not in self._seen:
            self._seen.update((visit, visit[:2]))
            self.add(value, names)
        return value is not ABSENT


def is_plain(value: object, within: tuple[object, ...] = ()) -> bool:
    """Whether it is immutable and leads to no tensor, so that a verdict can keep it."""
    if isinstance(value, tuple):
        return all(is_plain(item, within) for item in value)
    if isinstance(value, partial):
        return is_plain(_parts(value), within)
    if isinstance(value, FunctionType):
        cells = value.__closure__ or ()
        held = (ABSENT if cell == CellType() else cell.cell_contents for cell in cells)
        return value in within or is_plain((*held, value.__defaults__), (*within, value))
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, (ModuleType, type))
    return isinstance(value, SCALARS)


def same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, partial):
        return same(_parts(a), _parts(b))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (isinstance(a, SCALARS) and a == b)


def _parts(function: partial[Any]) -> tuple[Any, ...]:
    return function.func, function.args, tuple(function.keywords.items())


def _origin(value: Any) -> str:
    """The name of the module that it is, or that it comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, (BuiltinFunctionType, MethodType)):
        return _origin(value.__self__)
    return (value if isinstance(value, (FunctionType, type)) else type(value)).__module__ or ""


def is_from_torch(value: Any) -> bool:
    return _is_torch(_origin(value))


def _is_torch(origin: str) -> bool:
    return origin.partition(".")[0] == "torch"


def multiplies(function: Any) -> bool:
    """Whether its own code has a product. Without one, it is no gate and no rotation."""
    return type(function) is FunctionType and _has_product(function.__code__)


@cache
def _has_product(code: CodeType) -> bool:
    steps = _instructions(code)
    return any("MULTIPLY" in s.opname or s.argrepr in ("*", "*=", "mul", "addcmul") for s in steps)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
