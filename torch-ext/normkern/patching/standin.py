"""Runs a module's forward without the module, on tensors of our own."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import Any, Callable, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from .report import Skip, Unrelated
from .sandbox import Sandbox

Verdict = TypeVar("Verdict")
Settings = tuple[tuple[str, Any], ...]

_BOOKKEEPING = frozenset(vars(nn.Module()))
_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)


class Raised(Unrelated):
    """The forward itself refused the probe, as it would a real call of that kind."""


class StandIn:
    """A module's class and plain attributes, with none of its tensors, hooks or children.

    It notes which attributes the forward reads. What a probe finds holds for any module that
    agrees on those, and only while it does.
    """

    def __init__(self, module: nn.Module) -> None:
        attributes = _attributes(module)
        self.shapes = _shapes(attributes)
        self._plain = {name: value for name, value in attributes.items() if _is_plain(value)}
        self._hidden = (attributes.keys() | _BOOKKEEPING) - {*self._plain, *self.shapes, "training"}
        self._read: dict[str, Any] = {}
        self._forward = type(module).forward
        self._class = self._watched(type(module))

    def __call__(
        self, tensors: Mapping[str, Tensor], *inputs: Tensor, row_rank: int, training: bool = False
    ) -> Tensor:
        instance: Any = object.__new__(self._class)
        vars(instance).update(self._plain, **tensors, training=training)
        given = [*inputs, *tensors.values()]
        versions = [tensor._version for tensor in given]
        try:
            with Sandbox(row_rank) as sandbox:
                result = self._forward(instance, *inputs)
        except Skip:
            raise
        except Exception as error:
            raise Raised("it does not take rows of its width in the last dimension") from error
        if versions != [tensor._version for tensor in given]:
            raise Unrelated("it works in place")
        if type(result) is not Tensor:
            raise Unrelated("it does not return one tensor")
        sandbox.check_gradients(result)
        return result

    def numbers(self) -> list[float]:
        """Its plain numeric attributes, among which are usually its width and eps."""
        values = [v for x in self._plain.values() for v in (x if isinstance(x, tuple) else [x])]
        return [value for value in values if type(value) in (int, float)]

    def settle(self) -> Settings:
        """The values that the probes so far depended on. Later ones may depend on no others."""
        self._hidden |= self._plain.keys() - self._read.keys()
        return tuple((name, value) for name, value in self._read.items() if not callable(value))

    def stands_for(self, attributes: Mapping[str, Any]) -> bool:
        return all(_same(attributes[name], value) for name, value in self._read.items())

    def _watched(self, cls: type) -> type:
        def read(instance: Any, name: str) -> Any:
            if name in self._hidden:
                raise Unrelated(f"its forward reads self.{name}, which a probe cannot vouch for")
            if name in self._plain:
                self._read[name] = self._plain[name]
            return object.__getattribute__(instance, name)

        def write(instance: Any, name: str, value: Any) -> NoReturn:
            raise Unrelated(f"its forward writes self.{name}")

        try:
            return type(cls.__name__, (cls,), {"__getattribute__": read, "__setattr__": write})
        except Exception as error:
            raise Unrelated("its class cannot be subclassed for a probe") from error


class Verdicts(Generic[Verdict]):
    """Probes each kind of module once, however many layers repeat it."""

    def __init__(self, probe: Callable[[nn.Module, StandIn], Verdict]) -> None:
        self._probe = probe
        self._known: dict[object, list[tuple[StandIn, Verdict | Skip]]] = {}

    def __call__(self, module: nn.Module) -> Verdict:
        attributes = _attributes(module)
        kind = (type(module), frozenset(attributes), *_shapes(attributes).items())
        known = self._known.setdefault(kind, [])
        verdict = next((v for standin, v in known if standin.stands_for(attributes)), None)
        if verdict is None:
            standin = StandIn(module)
            try:
                verdict = self._probe(module, standin)
            except Skip as skip:
                verdict = skip
            known.append((standin, verdict))
        if isinstance(verdict, Skip):
            raise type(verdict)(*verdict.args)
        return verdict


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    own.pop("forward", None)
    return {**own, **module._parameters, **module._buffers, **module._modules}


def _shapes(attributes: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Of the tensors that could be a weight or a bias."""
    return {
        name: tuple(value.shape)
        for name, value in attributes.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and value.is_floating_point()
        and value.dim() > 0
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, _SCALARS + _FUNCTIONS)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, functools.partial) and isinstance(b, functools.partial):
        return a.func is b.func and all(
            _is_plain(ours) and _is_plain(theirs) and ours == theirs
            for ours, theirs in zip(_bound(a), _bound(b))
        )
    return type(a) is type(b) and _is_plain(a) and a == b


def _bound(function: functools.partial[Any]) -> tuple[tuple[Any, ...], ...]:
    return function.args, tuple(function.keywords), tuple(function.keywords.values())
