"""Takes the calls of rotary functions apart, and remembers which of them `rope` can do."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn

from ..ops.rope.operators import rope
from ..ops.rope.options import Packed
from . import rotations
from .dependencies import SCALARS, Dependencies, is_plain
from .isolation import Skip, autocast_dtype, can_probe, isolated
from .samples import is_addressable
from .standin import has_hooks, is_bare

_TENSOR = object()  # A tensor's place among the arguments.
# Every new sequence length adds an entry to the first cache. Making one again takes no probe.
_MOST_SHAPES = 4096
# For one function. Beyond it, an argument that changes at every call would be probed at each.
_MOST_PROBES = 64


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


_by_shapes: dict[tuple[Any, ...], RotaryCall | Skip] = {}
_by_outlines: dict[Any, dict[tuple[Any, ...], tuple[rotations.Rotary | Skip, Dependencies]]] = {}


def rotary_call(
    callee: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any]
) -> RotaryCall | Skip:
    """How `rope` gives `callee(*args, **kwargs)`. Appends the call's tensors to `tensors`.

    The class of a module stands for its own forward, whatever has replaced that in an instance.
    """
    try:
        identity = _identity(callee)
        form = (_form((*args, *kwargs.values()), tensors), *kwargs)
        if not tensors:
            raise Skip("it has no tensor to rotate")
    except Skip as skip:
        return Skip(*skip.args)
    device = tensors[0].device
    setting = (form, device, autocast_dtype(device))
    key = (identity, setting, *[(t.dtype, t.shape, t.stride()) for t in tensors])
    found = _by_shapes.get(key)
    if isinstance(found, Skip) or (found is not None and found.dependencies.unchanged()):
        return found
    if not can_probe(device) and found is not None:
        return Skip("it has changed, and a CUDA graph is being captured")
    if len(_by_shapes) >= _MOST_SHAPES:
        _by_shapes.clear()
    found = _learn(callee, identity, setting, key[2:])
    if can_probe(device) or not isinstance(found, Skip):
        _by_shapes[key] = found
    return found


def _identity(callee: Any) -> Any:
    """Equal for all the copies of a function that is defined inside another."""
    if type(callee) is FunctionType and callee.__kwdefaults__ is None:
        if callee.__closure__ is None and callee.__defaults__ is None:
            return callee.__code__, id(callee.__globals__)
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
        elif kind is tuple or kind is list:
            form.append((kind, *_form(value, tensors)))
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


def _function_of(cls: Any, dependencies: Dependencies) -> Callable[..., Any]:
    """What a module without state computes."""
    if getattr(cls.forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        # The Hub's wrapper first looks for a kernel that replaces it, as our callers have done.
        return inspect.getclosurevars(cls.forward).nonlocals["func"]
    dependencies.add(cls, {"forward"})
    return cls.forward.__get__(object())  # One that does read its state then fails the probe.


def _probe(
    callee: Any, dependencies: Dependencies, setting: Any, outlines: Any
) -> rotations.Rotary:
    (form, *names), device, autocast = setting
    function: Callable[..., Any] = callee
    if isinstance(callee, (nn.Module, type)):
        function = _function_of(callee if isinstance(callee, type) else type(callee), dependencies)
    dependencies.add(function)

    def call(tensors: list[Tensor]) -> Any:
        values = _filled(form, iter(tensors))
        first_named = len(values) - len(names)
        return function(*values[:first_named], **dict(zip(names, values[first_named:])))

    return rotations.recognise(call, outlines, device, autocast)
