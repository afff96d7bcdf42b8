"""Takes the calls of rotary functions apart, and remembers which of them `rope` can do."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn

from ..ops.rope.operators import rope
from ..ops.rope.options import Packed
from . import rotations
from .dependencies import SCALARS, Dependencies, is_plain
from .hooks import has_hooks, is_bare
from .isolation import Skip, autocast_dtype, can_probe, isolated
from .samples import is_addressable

_TENSOR = object()  # A tensor's place among the arguments.
# For one function. Beyond it, an argument that changes at every call would be probed at each.
_MOST_PROBES = 64
_SCALARS = frozenset(SCALARS)


class RotaryRecipe(NamedTuple):
    """One result of a call, for tensors of given shapes."""

    turn: rotations.Turn
    table_shape: tuple[int, ...] | None  # In which the tables broadcast, if not in their own.
    packed: Packed
    repeats_tables: bool  # They are those of the result before.

    def tables(self, tensors: Sequence[Any]) -> tuple[Tensor, Tensor]:
        return self.turn.tables(tensors, self.table_shape)

    def run(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(x.float() if self.turn.widens_input else x, cos, sin, *self.packed)


class RotaryCall(NamedTuple):
    recipes: tuple[RotaryRecipe, ...]
    container: type | None
    dependencies: Dependencies


_by_outlines: dict[Any, dict[tuple[Any, ...], tuple[rotations.Rotary | Skip, Dependencies]]] = {}


def rotary_call(
    callee: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any]
) -> RotaryCall | Skip:
    """How `rope` gives `callee(*args, **kwargs)`. Appends the call's tensors to `tensors`.

    The class of a module stands for its own forward, whatever has replaced that in an instance.
    """
    try:
        identity = identity_of(callee)
        form = (_form((*args, *kwargs.values()), tensors), *kwargs)
        if not tensors:
            raise Skip("it has no tensor to rotate")
    except Skip as skip:
        return Skip(*skip.args)
    device = tensors[0].device
    setting = (form, device, autocast_dtype(device))
    return _learn(callee, identity, setting, [(t.dtype, t.shape, t.stride()) for t in tensors])


def identity_of(callee: Any) -> Any:
    """Equal for all the copies of a function that is defined inside another. Raises `Skip`."""
    if type(callee) is MethodType:
        return MethodType, identity_of(callee.__func__)
    if type(callee) is FunctionType and callee.__kwdefaults__ is None:
        defaults = callee.__defaults__ or ()
        if callee.__closure__ is None and _SCALARS.issuperset(map(type, defaults)):
            return callee.__code__, id(callee.__globals__), defaults
        if is_plain(callee):
            held = [cell.cell_contents for cell in callee.__closure__ or ()]
            return callee.__code__, id(callee.__globals__), callee.__defaults__, *held
    if type(callee) is FunctionType and "<locals>" not in callee.__qualname__:
        return callee
    # The Hub's decorator turns a function into a module without state.
    if isinstance(callee, nn.Module) and is_bare(callee):
        return type(callee)
    if isinstance(callee, type) and issubclass(callee, nn.Module):
        return callee
    raise Skip("it has hooks" if _is_hooked(callee) else "it is not a function without state")


def _is_hooked(callee: Any) -> bool:
    return isinstance(callee, nn.Module) and (has_hooks(callee) or "forward" in vars(callee))


def _form(values: Sequence[Any], tensors: list[Any]) -> tuple[Any, ...]:
    """The values with a placeholder for each tensor. A list or tuple starts with its type."""
    form: list[Any] = []
    for value in values:
        kind = type(value)
        if is_addressable(value):
            tensors.append(value)
            form.append(_TENSOR)
        elif kind is tuple or isinstance(value, list):
            form.append((tuple if kind is tuple else list, *_form(value, tensors)))
        elif kind in SCALARS:
            form.append(value)
        else:
            raise Skip(f"the kernel does not take such a {kind.__name__} as its argument")
    return tuple(form)


def _filled(form: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [
        next(tensors)
        if value is _TENSOR
        else value[0](_filled(value[1:], tensors))
        if type(value) is tuple
        else value
        for value in form
    ]


def _contents(value: Any) -> Any:
    return [*map(_contents, value)] if isinstance(value, (tuple, list)) else id(value)


def _learn(callee: Any, identity: Any, setting: Any, tensors: Sequence[Any]) -> RotaryCall | Skip:
    try:
        key = (setting, rotations.outlines(tensors))
    except Skip as skip:
        return Skip(*skip.args)
    known = _by_outlines.setdefault(identity, {})
    if key not in known or not known[key][1].unchanged():
        if len(known) >= _MOST_PROBES or not can_probe(setting[1]):
            return Skip("its calls keep changing, or came first while a graph was being captured")
        dependencies = Dependencies()
        known[key] = isolated(_probe, callee, dependencies, *key), dependencies
    rotary, dependencies = known[key]
    if isinstance(rotary, Skip):
        return rotary
    recipes: list[RotaryRecipe] = []
    for turn in rotary.turns:
        table = tuple(tensors[turn.cos.position][1])
        shape = turn.cos.shape(table)
        is_aligned = shape == (1,) * (len(shape) - len(table)) + table
        recipe = RotaryRecipe(turn, None if is_aligned else shape, turn.rotation.pack(), False)
        repeats = bool(recipes) and _table_facts(recipes[-1], tensors) == _table_facts(
            recipe, tensors
        )
        recipes.append(recipe._replace(repeats_tables=repeats))
    return RotaryCall(tuple(recipes), rotary.container, dependencies)


def _table_facts(recipe: RotaryRecipe, tensors: Sequence[Any]) -> tuple[Any, ...]:
    turn = recipe.turn
    return turn.cos, turn.sin, turn.negates_sin, turn.narrows_tables, tensors[turn.position][0]


def function_of(callee: Any) -> Callable[..., Any]:
    """What it computes without any state. One that does read its `self` then fails the probe."""
    if type(callee) is MethodType:
        return callee.__func__.__get__(object())
    if not isinstance(callee, (nn.Module, type)):
        return callee
    forward = _class_of(callee).forward
    if getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        # The Hub's wrapper first looks for a kernel that replaces it, as our callers have done.
        return inspect.getclosurevars(forward).nonlocals.get("func") or forward.__get__(object())
    return forward.__get__(object())


def _class_of(callee: Any) -> Any:
    return callee if isinstance(callee, type) else type(callee)


def _probe(
    callee: Any, dependencies: Dependencies, setting: Any, outlines: Any
) -> rotations.Rotary:
    (form, *names), device, autocast = setting
    function = function_of(callee)
    if isinstance(callee, (nn.Module, type)) and type(function) is MethodType:
        dependencies.add(_class_of(callee), {"forward"})
    dependencies.add(function)

    def call(tensors: list[Tensor]) -> Any:
        values = _filled(form, iter(tensors))
        first_named = len(values) - len(names)
        before = _contents(values)
        result = function(*values[:first_named], **dict(zip(names, values[first_named:])))
        if _contents(values) != before:
            raise Skip("it writes to a list that it is given")
        return result

    return rotations.recognise(call, outlines, device, autocast)
