"""Swaps a method of one module, and leaves its class as it is."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import sys
from types import MethodType
from typing import Any, Callable
from weakref import WeakValueDictionary

from torch import is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._plans import guards
from .._probe.dependencies import is_from_torch
from .._probe.isolation import Skip
from .._probe.tracers import constant_in_traces, never_compiled_alone, tracer_tests
from .dormancy import wake
from .handle import MARK, UNSHARED, Handle, meant_by, module_of
from .notes import NOTES, note, notes
from .payoff import REASON, SizeRule, share_of_large
from .places import free_place, is_ours, places

Method = Callable[..., Any]

_PREFIX = "_normkern_"  # Of the attributes that a patched module gains.
# A function attribute, which `functools.update_wrapper` also copies to other libraries' wrappers.
_RUNS = "_normkern_runs"
# One function serves all the layers of a kind, so that they can share a compiled graph.
_methods: WeakValueDictionary[tuple[Any, ...], Method] = WeakValueDictionary()


def install(module: nn.Module, name: str, replacement: Method, size: SizeRule | None) -> None:
    """`replacement` takes the module and the arguments of its method `name`.

    Without a `size`, it runs however small they are.
    """
    wake(module)
    cls: type = type(module)
    stock, state = inspect.getattr_static(cls, name), vars(module)
    if not inspect.isfunction(stock):
        raise Skip(f"its {name} is not an ordinary method")
    slot = free_place(module, name, stock)
    if slot is None and not hasattr(state[name], _RUNS):
        raise Skip(f"something else has replaced its {name}")
    state[NOTES] = notes(module)
    handle = _bind_to(module)
    if slot is not None:
        key = (id(cls), name, id(stock), id(stock.__code__), id(replacement), size)
        method = _methods[key] = _methods.get(key) or _guarded(cls, name, stock, replacement, size)
        slot[0][slot[1]] = MethodType(method, handle)


def _bind_to(module: nn.Module) -> Handle:
    """Makes our methods in its `__dict__` its own, if they were another module's."""
    state = vars(module)
    handle = getattr(state.get("__getstate__"), "__self__", None)
    if type(handle) is not Handle or handle.reference() is not module:
        handle, state[MARK] = Handle(module), object()
        ours = {key: value.__func__ for key, value in state.items() if is_ours(value)}
        ours.update((each.__name__, each) for each in (__getstate__, _replicate_for_data_parallel))
        state.update((key, MethodType(function, handle)) for key, function in ours.items())
    return handle


def remove(module: nn.Module) -> None:
    state = vars(module)
    for key in _our_keys(state):
        del state[key]
    for holder, key in places(module, "forward"):
        if is_ours(holder.get(key)):
            holder[key] = MethodType(type(module).forward, module)


def runs(module: nn.Module, replacement: Method) -> Method | None:
    """The function of its forward, if that is `replacement` with no other library's wrapper.

    The caller has a use for that forward, so a dormant one wakes. Another thread may undo that.
    """
    wake(module)
    forward: Any = module.__dict__.get("forward")
    is_so = is_ours(forward) and forward.__func__.__dict__[_RUNS] is replacement
    return forward.__func__ if is_so else None


def _guarded(
    cls: type, name: str, stock: Any, replacement: Method, size: SizeRule | None
) -> Method:
    """It runs in every call, so it makes its tests itself and calls little."""
    is_unchanged = guards.of_code({stock, inspect.unwrap(stock)})
    is_torchs, count_references = is_from_torch(stock), sys.getrefcount
    is_between_graphs, is_jit_tracing, is_transformed = tracer_tests()
    growth, only_with_gradient = size or SizeRule()
    never_compiled_alone(module_of)

    # Dynamo cannot look into the classes that diffusers marks with `allow_in_graph`.
    @constant_in_traces
    @never_compiled_alone
    def is_current() -> bool:
        return getattr(cls, name) is stock

    @never_compiled_alone
    @functools.wraps(stock)
    def method(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = is_dynamo_compiling() or is_between_graphs()
        share = math.inf
        if size is not None and not is_compiling and (not only_with_gradient or is_grad_enabled()):
            share = share_of_large(args[0] if args else next(iter(kwargs.values()), None), growth)
        # A small call runs PyTorch's own ops, which transforms know. A trace also records which
        # modules are called, and is compared with a second one that has no gradients.
        if (
            is_compiling
            or is_jit_tracing()
            or (share >= 1 and (is_transformed() or forward_ad._current_level >= 0))
        ):
            module: Any = module_of(holder)
            if type(module) is cls and is_current():
                if is_torchs:
                    return _compiled_alone(stock, module, *args, **kwargs)
                return stock(module, *args, **kwargs)
            return getattr(type(module), name)(module, *args, **kwargs)
        module = holder.reference() if type(holder) is Handle else holder
        if module is None or count_references(module.__dict__.get(MARK)) != UNSHARED:
            module = meant_by(holder)
        if getattr(type(module), name) is not stock or not is_unchanged():
            note(module, f"its class's {name} has changed")
        elif (own := module.__dict__.get(NOTES)) is not None:
            watch: Any = None if size is None else own.watch
            has_news = watch is not None and share != watch.usual_share
            if watch.runs_kernels(module, share) if has_news else share >= 1:
                return replacement(module, *args, **kwargs)
            own.fallbacks.add(REASON)
        return getattr(type(module), name)(module, *args, **kwargs)

    method.__name__ = name  # By which a method is pickled.
    vars(method)[_RUNS] = replacement
    return method


def _compiled_alone(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` starts no graph inside PyTorch's own modules, so it starts one here."""
    return function(*args, **kwargs)


def _our_keys(state: dict[str, Any]) -> list[str]:
    ours = (key for key, value in state.items() if is_ours(value) or key.startswith(_PREFIX))
    return [key for key in ours if key != "_old_forward"]


def __getstate__(holder: Handle) -> Any:
    module = module_of(holder)
    wake(module)  # Nothing would wake its copy.
    state = type(module).__getstate__(module)  # type: ignore[no-untyped-call]
    return _StockState(state) if type(state) is dict else state


class _StockState(dict[str, Any]):
    """A pickle or a shallow copy gets the stock module's state, and a deep copy gets all of it.

    The methods in a shallow copy would still be bound to the original, and use its weights.
    """

    def __init__(self, whole: dict[str, Any]) -> None:
        ours = _our_keys(whole)
        super().__init__((key, value) for key, value in whole.items() if key not in ours)
        self._whole = whole

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._whole, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _replicate_for_data_parallel(holder: Handle) -> nn.Module:
    module = module_of(holder)
    replica = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    _bind_to(replica)
    return replica
