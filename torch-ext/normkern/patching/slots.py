"""Swaps a method of one module, and leaves its class as it is."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator
from types import MethodType
from typing import Any, Callable

from torch import nn

from .._probe.dependencies import is_from_torch
from .._probe.isolation import Skip, constant_in_traces, is_traced, never_compiled_alone
from .._probe.standin import Finding, Verdicts
from .handle import Handle, module_of

Method = Callable[..., Any]

_PREFIX = "_normkern_"  # Of the attributes that a patched module gains.
# The attribute that holds a patched module's `Notes`. Without it our methods run the stock code,
# which is how `unpatch` reaches those that another library has wrapped.
NOTES = "_normkern_active"
# A function attribute, which `functools.update_wrapper` also copies to such wrappers.
_RUNS = "_normkern_runs"


class Notes:
    """What a patched module learns while it runs. A copy starts afresh."""

    def __init__(self) -> None:
        self.fallbacks: set[str] = set()
        self.norm: Any = None  # What a probe last found it to be.
        self.processors: dict[Any, Method | None] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Notes:
        return Notes()

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def notes(module: nn.Module) -> Notes:
    found = module.__dict__.get(NOTES)
    return found if type(found) is Notes else Notes()


def note(module: nn.Module, reason: object) -> None:
    """Tells the report why a call ran as it is written."""
    notes(module).fallbacks.add(str(reason))


def recall(module: nn.Module, verdicts: Verdicts[Finding]) -> Finding | Skip:
    """The verdict on a patched norm, without a search while the module stays as it was."""
    own = notes(module)
    if own.norm is not None and own.norm.standin.stands_for(module):
        return own.norm
    found = verdicts(module)
    own.norm = None if isinstance(found, Skip) else found
    return found


def install(module: nn.Module, name: str, replacement: Method) -> None:
    """`replacement` takes the module and the arguments of its method `name`."""
    cls: type = type(module)
    stock, state = inspect.getattr_static(cls, name), vars(module)
    if not inspect.isfunction(stock):
        raise Skip(f"its {name} is not an ordinary method")
    slot = next((s for s in _slots(module, name) if _is_replaceable(module, stock, *s)), None)
    if slot is not None:
        holder, key = slot
        holder[key] = MethodType(_guarded(cls, name, stock, replacement), Handle(module))
    elif getattr(state[name], _RUNS, None) is not replacement:
        raise Skip(f"something else has replaced its {name}")
    state[NOTES] = notes(module)
    state[NOTES].norm = None
    for copier in (__getstate__, _replicate_for_data_parallel):
        state[copier.__name__] = MethodType(copier, Handle(module))


def remove(module: nn.Module) -> None:
    state = vars(module)
    for key in _our_keys(state):
        del state[key]
    for holder, key in _slots(module, "forward"):
        if _is_ours(holder.get(key)):
            holder[key] = MethodType(type(module).forward, module)


def runs(module: nn.Module, replacement: Method) -> bool:
    """Whether its forward is `replacement`, with no other library's wrapper around it."""
    forward: Any = module.__dict__.get("forward")
    return _is_ours(forward) and forward.__func__.__dict__[_RUNS] is replacement


def _is_ours(method: Any) -> bool:
    return type(method) is MethodType and type(method.__self__) is Handle


def _slots(module: nn.Module, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the method may be: in the module, or where a library's hook has moved it."""
    state = vars(module)
    yield state, name
    if name == "forward":
        if "_old_forward" in state:  # accelerate
            yield state, "_old_forward"
        for reference in getattr(state.get("_diffusers_hook"), "_fn_refs", ()):
            for key in ("forward", "original_forward"):
                yield vars(reference), key


def _is_replaceable(module: nn.Module, stock: Method, holder: dict[str, Any], key: str) -> bool:
    return key not in holder or _is_ours(holder[key]) or holder[key] == stock.__get__(module)


@functools.cache
def _guarded(cls: type, name: str, stock: Any, replacement: Method) -> Method:
    """One function for all the layers of a kind, so that they can share a compiled graph."""
    innermost = inspect.unwrap(stock)
    code = getattr(innermost, "__code__", None)
    is_torchs = is_from_torch(stock)

    # Dynamo cannot look into the classes that diffusers marks with `allow_in_graph`.
    @constant_in_traces
    @never_compiled_alone
    def is_current() -> bool:
        return getattr(cls, name) is stock

    @never_compiled_alone
    @functools.wraps(stock)
    def method(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = module_of(holder)
        if is_traced():
            if type(module) is cls and is_current():
                if is_torchs:
                    return _compiled_alone(stock, module, *args, **kwargs)
                return stock(module, *args, **kwargs)
        elif (
            getattr(type(module), name) is not stock
            or getattr(innermost, "__code__", None) is not code
        ):
            note(module, f"its class's {name} has changed")
        elif NOTES in module.__dict__:
            return replacement(module, *args, **kwargs)
        return getattr(type(module), name)(module, *args, **kwargs)

    method.__name__ = name  # By which a method is pickled.
    setattr(method, _RUNS, replacement)
    return method


def _compiled_alone(function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile` starts no graph inside PyTorch's own modules, so it starts one here."""
    return function(*args, **kwargs)


def _our_keys(state: dict[str, Any]) -> list[str]:
    ours = (key for key, value in state.items() if _is_ours(value) or key.startswith(_PREFIX))
    return [key for key in ours if key != "_old_forward"]


def __getstate__(holder: Handle) -> Any:
    module = module_of(holder)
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
    for key, value in vars(module).items():
        if _is_ours(value):
            vars(replica)[key] = MethodType(value.__func__, Handle(replica))
    return replica
