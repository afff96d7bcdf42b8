"""Runs a module's method without the module, on tensors of our own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any, Callable, NoReturn

from torch import Tensor, nn

from .dependencies import ABSENT, Dependencies, is_plain, same
from .hooks import is_bare
from .isolation import Skip, Unrelated
from .sandbox import Sandbox

Shape = tuple[int, ...]

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_OPAQUE: Any = object()  # In place of an attribute that a probe cannot vouch for.
# The width at which a parameter is probed while it is sharded away, if nothing tells its own.
_UNKNOWN_SHAPE = (88,)


class Holder:
    """What `patch` binds its methods to. Each computes what the class's method of its name does."""

    __slots__ = ("reference",)
    reference: Callable[[], nn.Module | None]


class StandIn:
    """A module's class and plain attributes, with none of its tensors or hooks.

    It notes what the method reads. What a probe finds holds for any module that agrees on that,
    and only while it does.
    """

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.cls, self.method = type(module), method
        names = {**module._modules, **module._buffers, **module._parameters, **vars(module)}
        self.shapes = parameter_shapes(module)
        self._plain = {name: _as_seen(attribute(module, name)) for name in names}
        self._plain.pop(method, None)
        self._children = {
            name: StandIn(child)
            for name, child in module._modules.items()
            if child is not None and is_bare(child) and not (child._modules or child._parameters)
        }
        # What the method has relied on.
        self.dependencies = Dependencies(self.cls)
        self.read_values: dict[str, Any] = {}
        self.read_shapes: dict[str, Shape] = {}
        self.read_children: dict[str, StandIn] = {}
        self._is_settled = False

    def run(
        self,
        sandbox: Sandbox,
        tensors: Mapping[str, Tensor],
        *inputs: Tensor,
        training: bool = False,
    ) -> Tensor:
        """`tensors` take the place of the module's parameters."""
        call = self._bind(tensors, training)
        result = sandbox.run(lambda: call(*inputs), [*inputs, *tensors.values()])
        if type(result) is not Tensor:
            raise Unrelated("it does not return one tensor")
        return result

    def run_in_both_modes(
        self, sandbox: Sandbox, tensors: Mapping[str, Tensor], *inputs: Tensor
    ) -> Tensor:
        a, b = (self.run(sandbox, tensors, *inputs, training=mode) for mode in (False, True))
        if a.dtype != b.dtype or not a.allclose(b, rtol=0, atol=0, equal_nan=True):
            raise Skip("it rounds in another way while it is trained")
        return a

    def numbers(self) -> list[float]:
        """Its plain numeric attributes, among which are usually its width and eps."""
        values = [v for x in self._plain.values() for v in (x if isinstance(x, tuple) else [x])]
        return [value for value in values if type(value) in (int, float)]

    def settle(self, among: object) -> None:
        """Later probes may depend on no attribute that those so far did not.

        `among` holds the verdicts on its class, which then live as long as this one does.
        """
        self._is_settled, self._among = True, among

    def stands_for(self, module: nn.Module) -> bool:
        if type(module) is not self.cls or not self.dependencies.unchanged():
            return False
        for name, shape in self.read_shapes.items():
            tensor = attribute(module, name)
            if not isinstance(tensor, Tensor):
                return False
            if tensor.shape != shape and _whole_shape(module, tensor) != shape:
                return False
        for name, value in self.read_values.items():
            now = attribute(module, name)
            if now is not value and not same(_as_seen(now), value):
                return False
        for name, standin in self.read_children.items():
            child = attribute(module, name)
            if not (standin.stands_for(child) and is_bare(child)):
                return False
        return True

    def _bind(self, tensors: Mapping[str, Tensor], training: bool) -> Callable[..., Any]:
        def read(instance: Any, name: str) -> Any:
            if name in ("training", "__class__"):
                return training if name == "training" else self.cls
            if name in tensors:
                self._note(self.read_shapes, name, self.shapes[name])
                return tensors[name]
            if name in self._children:
                self._note(self.read_children, name, self._children[name])
                return self._children[name]._bind({}, training)
            value = self._note(self.read_values, name, self._plain.get(name, ABSENT))
            if value is _OPAQUE or name in _BOOKKEEPING or name == "__dict__":
                raise Unrelated(f"it reads self.{name}, which a probe cannot vouch for")
            if value is ABSENT:
                return self._class_attribute(instance, name)
            self.dependencies.add(value)
            return value

        def write(instance: Any, name: str, value: Any) -> NoReturn:
            raise Unrelated(f"it writes self.{name}")

        # Not a subclass, which the module's own class would get to hear of.
        instance = type(self.cls.__name__, (), {"__getattribute__": read, "__setattr__": write})()
        return self._entry(instance)

    def _entry(self, instance: Any) -> Callable[..., Any]:
        return self._class_attribute(instance, self.method)

    def _class_attribute(self, instance: Any, name: str) -> Any:
        self.dependencies.add_attribute(name)
        value = inspect.getattr_static(self.cls, name)
        return value.__get__(instance, self.cls) if hasattr(type(value), "__get__") else value

    def _note(self, notes: dict[str, Any], name: str, value: Any) -> Any:
        if self._is_settled and name not in notes:
            raise Unrelated(f"it reads self.{name} in some calls only")
        return notes.setdefault(name, value)


def _as_seen(value: Any) -> Any:
    return value if value is ABSENT or is_plain(value) else _OPAQUE


def attribute(module: nn.Module, name: str) -> Any:
    """An instance attribute or ABSENT, in a fraction of the time that `getattr` takes.

    A method that `patch` has replaced counts as absent, so a probe runs the class's.
    """
    state = module.__dict__
    if name in state:
        value = state[name]
        if type(value) is MethodType and isinstance(holder := value.__self__, Holder):
            return ABSENT if value.__name__ == name and holder.reference() is module else value
        return value
    if name in state["_parameters"]:
        return state["_parameters"][name]
    return state["_buffers"].get(name, state["_modules"].get(name, ABSENT))


def parameter_shapes(module: nn.Module) -> dict[str, Shape]:
    """Of the tensors that could be a weight or a bias."""
    return {
        name: _whole_shape(module, value)
        for name, value in {**module._buffers, **module._parameters, **vars(module)}.items()
        if isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and value.is_floating_point()
        and value.dim() > 0
    }


def _whole_shape(module: nn.Module, tensor: Tensor) -> Shape:
    """Between calls, DeepSpeed's ZeRO-3 leaves each parameter empty."""
    if tensor.numel() > 0:
        return tuple(tensor.shape)
    return tuple(getattr(tensor, "ds_shape", vars(module).get("normalized_shape", _UNKNOWN_SHAPE)))
