"""The Python state that a step can read. A replay is right only while none of it changes.

PyTorch's private names: a tensor's version counter, and the tables of an `nn.Module`.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from random import Random
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .obstacles import GLOBAL_HOOKS, HOOKS, Obstacle

# Their functions and classes keep no state of a model's, so only their instances are followed.
_LIBRARIES = {"builtins", "torch", "transformers", "peft", __name__.partition(".")[0]}
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_TABLES = ("_parameters", "_buffers", "_modules", *HOOKS)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_TABLES}
# A model may hold a tokenizer, or a trainer. These bound the cost of each comparison.
_MOST_ITEMS, _MOST_DEPTH = 4096, 6


class Snapshot:
    """Of all that can be reached from `root`, through attributes, containers and users' code."""

    def __init__(
        self, name: str, root: Any, device: torch.device, watches_writes: bool = True
    ) -> None:
        self._device, self._watches_writes = device, watches_writes
        self._containers: list[tuple[str, Any]] = []
        self._views: list[Collection[Any]] = []  # The live values of each container.
        self._readers: list[tuple[str, Callable[[], Any]]] = []
        self._scalars: list[Any] = []
        # These keep objects alive, so that no other gets the same id or the same memory.
        self._seen: dict[int, Any] = {}
        self._aliases: list[Tensor] = []
        self._visit("the hooks of all modules", GLOBAL_HOOKS, 0)
        self._visit(name, root, 0)
        self._lengths = list(map(len, self._views))
        self._ids, self._readings = self._read()

    @property
    def outline(self) -> int:
        """It stays the same while the classes and the settings do, whatever the weights."""
        return hash((*self._scalars, *map(type, self._seen.values())))

    def change(self) -> str | None:
        """The name of something that has changed."""
        ids, readings = self._read()
        if readings != self._readings:
            pairs = zip(self._readers, readings, self._readings)
            return next(name for (name, _), now, then in pairs if now != then)
        if ids == self._ids:
            return None
        old = iter(self._ids)
        for (name, container), view, length in zip(self._containers, self._views, self._lengths):
            then, now = list(islice(old, length)), list(map(id, view))
            if now != then:
                keys = container if isinstance(container, Mapping) else ()
                changed = (key for key, a, b in zip(keys, now, [*then, None]) if a != b)
                return _joined(name, next(changed, ""))
        return "something that another thread uses"

    def _read(self) -> tuple[list[int], list[Any]]:
        ids = list(map(id, chain.from_iterable(self._views)))
        return ids, [read() for _, read in self._readers]

    def _visit(self, name: str, item: Any, depth: int) -> None:
        if type(item) in _SCALARS:
            self._scalars.append(item)
            return
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            self._visit_module(name, item)
        elif depth > _MOST_DEPTH or isinstance(item, (ModuleType, logging.Logger)):
            return
        elif isinstance(item, Tensor):
            self._visit_tensor(name, item, depth)
        elif isinstance(item, (dict, list, tuple, set, deque)):
            self._visit_container(name, item, depth)
        elif isinstance(item, (Iterator, Random)) or hasattr(type(item), "bit_generator"):
            raise Obstacle(f"{name} is a {type(item).__name__}, whose state cannot be watched")
        elif isinstance(item, FunctionType):
            self._visit_function(name, item, depth)
        elif isinstance(item, MethodType):
            if _is_foreign(item.__func__):
                self._visit(name, (item.__func__, item.__self__), depth)
        elif isinstance(item, partial):
            self._visit(name, (item.func, item.args, item.keywords), depth)
        elif isinstance(item, type):
            for cls in filter(_is_foreign, item.__mro__):
                self._visit_container(cls.__name__, vars(cls), depth)
        elif isinstance(getattr(item, "__dict__", None), dict):
            self._visit(name, vars(item), depth)
            self._visit(name, type(item), depth)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        self._watch(name, vars(module))
        self._visit(name, type(module), 0)
        self._visit(f"{name}.forward", type(module).forward, 0)
        for key, value in list(vars(module).items()):
            # `patch` counts the references to one of its attributes, and keeps notes in another.
            if key not in _BOOKKEEPING and not key.startswith("_normkern_"):
                self._visit(name if key in _TABLES else f"{name}.{key}", value, 0)

    def _visit_tensor(self, name: str, tensor: Tensor, depth: int) -> None:
        if type(tensor) not in (Tensor, nn.Parameter):
            self._visit(name, vars(tensor), depth)
        elif tensor.device != self._device:
            if tensor.is_cpu and tensor.numel() <= _MOST_ITEMS:
                self._readers.append((name, lambda: repr(tensor.tolist())))
        elif tensor.layout == torch.strided:
            self._aliases.append(tensor.detach())
            self._readers.append((name, tensor.data_ptr))
            if self._watches_writes and not tensor.is_inference():
                self._readers.append((name, partial(getattr, tensor, "_version")))

    def _visit_container(self, name: str, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            self._readers.append((name, partial(len, container)))
            return
        self._watch(name, container)
        if container:
            is_mapping = isinstance(container, Mapping)
            for key, value in list(container.items() if is_mapping else enumerate(container)):
                self._visit(_joined(name, key), value, depth + 1)

    def _visit_function(self, name: str, function: FunctionType, depth: int) -> None:
        self._visit(name, getattr(function, "__wrapped__", None), depth)
        if not _is_foreign(function):
            return
        code, scope = function.__code__, function.__globals__
        names = _global_names(code)
        if "random" in names:
            raise Obstacle(f"{function.__qualname__} draws random numbers in Python")
        variables: dict[str, Callable[[], Any]] = {
            **{key: partial(scope.get, key) for key in names if key in scope},
            **{
                key: partial(_contents, cell)
                for key, cell in zip(code.co_freevars, function.__closure__ or ())
            },
        }
        for key, read in variables.items():
            self._readers.append((key, partial(_id_of, read)))
            self._visit(key, read(), depth + 1)
        self._visit(name, (function.__defaults__, function.__kwdefaults__, vars(function)), depth)

    def _watch(self, name: str, container: Any) -> None:
        self._containers.append((name, container))
        self._views.append(container.values() if isinstance(container, Mapping) else container)


def _is_foreign(code: Any) -> bool:
    """Of a class or a function. `functools.wraps` gives a function another's `__module__`."""
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(module).partition(".")[0] not in _LIBRARIES


def _global_names(code: CodeType) -> list[str]:
    """It and its inner functions may read these. The names of attributes are among them."""
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *chain.from_iterable(inner)]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _id_of(read: Callable[[], Any]) -> int:
    return id(read())


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}" if isinstance(key, str) and key else name
