"""The Python state that a step can read. A replay is right only while none of it changes.

PyTorch's private names: a tensor's version counter, and the tables of an `nn.Module`.
"""

from __future__ import annotations

import dis
import inspect
import logging
import sys
from array import array
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from copy import copy
from functools import lru_cache, partial
from itertools import chain
from operator import attrgetter, itemgetter
from random import Random
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...patching.handle import MARK
from .obstacles import GLOBAL_HOOKS, HOOKS, Obstacle

_PACKAGE = __name__.partition(".")[0]
# Their functions and classes keep no state of a model's, so only their instances are followed.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", "peft", _PACKAGE}
_LIBRARIES.update(getattr(sys, "stdlib_module_names", ["builtins"]))
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_tables_of = itemgetter("_parameters", "_buffers", "_modules", *HOOKS)
_second, _version_of = itemgetter(1), attrgetter("_version")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
# A model may hold a tokenizer, or a trainer. These bound the cost of each comparison.
_MOST_ITEMS, _MOST_BYTES, _MOST_DEPTH = 4096, 2**18, 6


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


_ANYTHING = _Anything()


class Snapshot:
    """Of all that can be reached from `root`, through attributes, containers and users' code."""

    def __init__(
        self, name: str, root: Any, device: torch.device, watches_writes: bool = True
    ) -> None:
        self._device, self._watches_writes = device, watches_writes
        self.has_foreign_code = False  # A user's, or another library's.
        self._names: list[str] = []  # Of the containers.
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._tensors: list[tuple[str, Tensor]] = []
        self._versioned: list[tuple[str, Tensor]] = []
        self._modules: list[tuple[str, nn.Module]] = []
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        self._scalars: list[Any] = []
        # These keep objects alive, so that no other gets the same id or the same memory.
        self._seen: dict[int, Any] = {}
        self._aliases: list[Tensor] = []
        self._visit("the hooks of all modules", GLOBAL_HOOKS, 0)
        self._visit(name, root, 0)
        self._readings = self._read()
        small = (each for each in self._tensors if self.has_foreign_code and _is_small(each[1]))
        self._values = [(name, tensor, _bits(tensor).clone()) for name, tensor in small]

    @property
    def outline(self) -> int:
        """It stays the same while the classes and the settings do, whatever the weights."""
        return hash((*self._scalars, *map(type, self._seen.values())))

    def change(self) -> str | None:
        """The name of something that has changed. It runs at every step, so its loops are C's."""
        if (readings := self._read()) != self._readings:
            named = chain(self._tensors, self._versioned, self._modules, self._readers)
            return next(n for (n, _), a, b in zip(named, readings, self._readings) if a != b)
        if _are_equal(self._containers, self._copies):
            return None
        for name, now, then in zip(self._names, self._containers, self._copies):
            if not _are_equal(now, then):
                keys = {**now, **then} if isinstance(now, Mapping) else {}
                changed = (k for k in keys if not _are_equal([now.get(k, ...)], [then.get(k, ...)]))
                return _joined(name, next(changed, ""))
        return "something that another thread uses"

    def hidden_write(self) -> str | None:
        """One through `.data`, or in inference mode, leaves no version. This waits for the GPU."""
        changed = (name for name, now, then in self._values if not torch.equal(_bits(now), then))
        return next(changed, None)

    def _read(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, map(_second, self._tensors)),
            *map(_version_of, map(_second, self._versioned)),
            *map(type, map(_second, self._modules)),
            *(read() for _, read in self._readers),
        ]

    def _visit(self, name: str, item: Any, depth: int) -> None:
        if type(item) in _SCALARS:
            self._scalars.append(item)
            return
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            self._visit_module(name, item)
        elif isinstance(item, Tensor):
            self._visit_tensor(name, item, depth)
        elif depth > _MOST_DEPTH or isinstance(item, (ModuleType, logging.Logger)):
            return
        elif isinstance(item, (dict, list, tuple, set, deque)):
            self._visit_container(name, item, depth)
            if _is_foreign(type(item)):
                self._visit_object(name, item, depth)
        elif isinstance(item, (bytearray, array)) or type(item).__name__ == "ndarray":
            if memoryview(item).nbytes <= _MOST_BYTES:
                self._readers.append((name, lambda: memoryview(item).tobytes()))
        elif isinstance(item, ContextVar):
            self._watch(name, partial(item.get, None), depth)
        elif isinstance(item, FunctionType):
            self._visit_function(name, item, depth)
        elif isinstance(item, (MethodType, BuiltinMethodType)):
            self._visit(name, getattr(item, "__func__", None), depth)
            if _package_of(type(item.__self__)) != _PACKAGE:  # It may be a user's list.
                self._visit(name, item.__self__, depth)
        elif isinstance(item, (staticmethod, classmethod, property)):
            self._visit(name, item.fget if isinstance(item, property) else item.__func__, depth)
        elif isinstance(item, partial):
            self._visit(name, (item.func, item.args, item.keywords), depth)
        elif isinstance(item, type):
            for cls in filter(_is_foreign, item.__mro__):
                self._visit_container(cls.__name__, vars(cls), depth)
        elif isinstance(item, (Iterator, Random)) or hasattr(type(item), "bit_generator"):
            raise Obstacle(f"{name} is a {type(item).__name__}, whose state cannot be watched")
        else:
            self._visit_object(name, item, depth)

    def _watch(self, name: str, read: Callable[[], Any], depth: int) -> None:
        """For a variable that lies in no container of ours."""
        self._readers.append((name, lambda: id(read())))
        self._visit(name, read(), depth + 1)

    def _visit_object(self, name: str, item: Any, depth: int) -> None:
        if isinstance(getattr(item, "__dict__", None), dict):
            self._visit(name, vars(item), depth)
        self._visit(name, type(item), depth)
        for cls in filter(_is_foreign, type(item).__mro__):
            for key, member in vars(cls).items() if "__slots__" in vars(cls) else ():
                if inspect.ismemberdescriptor(member):
                    self._watch(f"{name}.{key}", partial(getattr, item, key, None), depth)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        """There are hundreds, and this runs in every call, so it takes the usual cases itself."""
        state, cls = vars(module), type(module)
        tables = [state, *_tables_of(state)]
        copies = list(map(dict, tables))
        if MARK in state:  # `patch` counts the references to it.
            copies[0][MARK] = _ANYTHING
        self._modules.append((name, module))
        self._names += [name] * len(tables)
        self._containers += tables
        self._copies += copies
        if id(cls) not in self._seen:
            self._visit(name, cls, 0)
            self._watch(f"{name}.forward", partial(_forward_of, cls), 0)
        # The notes that `patch` keeps in a module change no result.
        keys = [key for key in state.keys() - _BOOKKEEPING if not key.startswith("_normkern_")]
        members = (table.items() for table in copies[1:4] if table)
        for key, value in chain([(key, state.get(key)) for key in keys], *members):
            if type(value) in _SCALARS:
                self._scalars.append(value)
            else:
                self._visit(f"{name}.{key}", value, 0)

    def _visit_tensor(self, name: str, tensor: Tensor, depth: int) -> None:
        if type(tensor) not in (Tensor, nn.Parameter):
            self._visit(name, vars(tensor), depth)
        elif tensor.device != self._device:
            if tensor.is_cpu and tensor.numel() <= _MOST_ITEMS:
                self._readers.append((name, lambda: repr(tensor.tolist())))
        elif tensor.layout == torch.strided:
            self._aliases.append(tensor.detach())
            self._tensors.append((name, tensor))
            if self._watches_writes and not tensor.is_inference():
                self._versioned.append((name, tensor))

    def _visit_container(self, name: str, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            self._readers.append((name, partial(len, container)))
            return
        is_mapping = isinstance(container, Mapping)
        contents = dict(container) if is_mapping else container
        if not isinstance(container, tuple):
            self._names.append(name)
            self._containers.append(container)
            self._copies.append(copy(contents))
        for key, value in contents.items() if is_mapping else enumerate(list(contents)):
            self._visit(_joined(name, key), value, depth + 1)

    def _visit_function(self, name: str, function: FunctionType, depth: int) -> None:
        self._visit(name, getattr(function, "__wrapped__", None), depth)
        if not _is_foreign(function):
            return
        self.has_foreign_code = True
        code, scope = function.__code__, function.__globals__
        names = _global_names(code)
        if "random" in (*names, *code.co_names):
            raise Obstacle(f"{function.__qualname__} draws random numbers in Python")
        variables: dict[str, Callable[[], Any]] = {
            **{key: partial(scope.get, key) for key in names if key in scope},
            **{
                key: partial(_contents, cell)
                for key, cell in zip(code.co_freevars, function.__closure__ or ())
            },
        }
        for key, read in variables.items():
            self._watch(key, read, depth)
            if isinstance(module := read(), ModuleType) and _is_foreign(module):
                for member in vars(module).keys() & code.co_names:
                    self._watch(f"{key}.{member}", partial(vars(module).get, member), depth)
        self._visit(name, (function.__defaults__, function.__kwdefaults__, vars(function)), depth)


def _are_equal(first: Any, second: Any) -> bool:
    """Containers compare their items by identity first, and only then by value."""
    try:
        return bool(first == second)
    except Exception:  # Two tensors or arrays cannot say.
        return False


def _is_foreign(code: Any) -> bool:
    return _package_of(code) not in _LIBRARIES


def _package_of(code: Any) -> str:
    """Of a class, a function or a Python module. `wraps` gives a function a wrong `__module__`."""
    if isinstance(code, ModuleType):
        return code.__name__.partition(".")[0]
    module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
    return str(module).partition(".")[0]


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> list[str]:
    """Those that it or one of its inner functions uses."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*own, *chain.from_iterable(inner)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _forward_of(cls: type) -> Any:
    """As the class holds it. A descriptor may give a new object at each look."""
    return next(vars(each)["forward"] for each in cls.__mro__ if "forward" in vars(each))


def _is_small(tensor: Tensor) -> bool:
    return 0 < tensor.nbytes <= _MOST_BYTES and tensor.is_contiguous()


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}" if isinstance(key, str) and key else name
