"""What a plan may depend on.

The structure of a call is which steps wait in it, and the type of each value. Its key is the
dtype, shape, strides and device of each tensor, the arguments that are plain constants, and the
modes of autograd and autocast. Calls that agree in both can share a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch

from .._dispatch.checks import PLAIN_TENSORS
from .._dispatch.private import is_any_autocast_enabled
from .._probe.dependencies import SCALARS
from .generated import Namespace
from .recording import Items, Opaque, Recording
from .step import Part, Step

_CONSTANTS = (*SCALARS, torch.Size, torch.device)


class Signature:
    """Takes the values of one call apart. `values` has them again, made of stand-ins."""

    def __init__(self, recording: Recording, values: Sequence[Any]) -> None:
        self._recording = recording
        self._parameters = [f"value_{index}" for index in range(len(values))]
        self._names = Namespace(["owner", "key", "plan", "results", *self._parameters])
        self._tests: list[str] = []
        self._key: list[str] = []
        self._inputs: list[str] = []
        self._steps: dict[type, Step] = {}
        self.tensors: list[torch.Tensor] = []
        self.values = list(map(self._variable, self._parameters, values))

    def dispatcher(self, plans: dict[Any, Any], learn: Any, older: Any) -> Callable[..., Any]:
        """It serves calls of this structure, and passes others on to `older`."""
        name, given = self._names.name, ", ".join(["owner", *self._parameters])
        autocast = f"{name(is_any_autocast_enabled)}() and {name(_autocast_dtypes)}()"
        key = ", ".join([f"{name(torch.is_grad_enabled)}()", autocast, *self._key])
        lines = [
            "if not (",
            *(f"    {'and ' * bool(i)}{test}" for i, test in enumerate(self._tests)),
            "):",
            f"    return {name(older, 'older')}({given})",
            "try:",
            f"    key = ({key})",
            "except RuntimeError:  # A nested or sparse tensor has no shape or strides.",
            "    key = None",
            f"plan = {name(plans, 'plans')}.get(key)",
            f"results = plan and plan({', '.join(['owner', *self._inputs])})",
            f"return results or {name(learn, 'learn')}(key, {given})",
        ]
        return self._names.function("find_plan", ["owner", *self._parameters], lines)

    def _variable(self, source: str, value: Any) -> Any:
        if isinstance(value, Step):
            return self._step(source, value)
        self._tests.append(f"not isinstance({source}, {self._names.name(Step)})")
        return self._passed(source, value)

    def _part(self, source: str, value: Any, part: Part) -> Any:
        if part is Part.PASSED:
            return self._passed(source, value)
        if part is Part.FINDING:
            self._key.append(f"{source}[0]")
            others = enumerate(value[1:], 1)
            return value[0], *(self._part(f"{source}[{i}]", x, Part.ARGUMENT) for i, x in others)
        if isinstance(value, Step):
            return self._step(source, value)
        if value is None:
            self._tests.append(f"{source} is None")
            return None
        kind, name = type(value), self._typed(source, value, "x")
        if part is Part.ARGUMENT and kind in _CONSTANTS:
            self._key.append(name)
            return value
        if part is Part.ARGUMENT and kind in (tuple, list):
            self._tests.append(f"len({name}) == {len(value)}")
            items = Items(self._part(f"{name}[{i}]", item, part) for i, item in enumerate(value))
            if kind is tuple:
                return tuple(items)
            items.whole = self._passed(name, value)
            return items
        if kind in PLAIN_TENSORS:
            facts = ("dtype", "shape", "stride()", "device", "requires_grad")
            self._key += [f"{name}.{fact}" for fact in facts]
            self.tensors.append(value)
        self._inputs.append(name)
        return self._recording.input("x", value)

    def _step(self, source: str, step: Step) -> Step:
        """A forward computes its steps before it repeats an expression, so a type has only one."""
        kind, name = type(step), self._typed(source, step, "step")
        if kind not in self._steps:
            sources = (f"{name}[{index}]" for index in range(len(step)))
            self._steps[kind] = kind(map(self._part, sources, step, kind.parts))
        return self._steps[kind]

    def _typed(self, source: str, value: Any, hint: str) -> str:
        name = self._names.fresh(hint)
        self._tests.append(f"type({name} := {source}) is {self._names.name(type(value))}")
        return name

    def _passed(self, source: str, value: Any) -> Opaque:
        self._inputs.append(source)
        return self._recording.passed(value)


def _autocast_dtypes() -> tuple[Any, Any]:
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )
