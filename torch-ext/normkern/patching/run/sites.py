"""What takes the place of an expression. Each site checks anew, in each call, what it was given."""

from __future__ import annotations

import operator
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, ClassVar

import torch
from torch import Tensor, nn

from ..._dispatch.checks import FLOATS
from ..._probe.activations import activation_of
from ..._probe.dependencies import ABSENT
from ..._probe.isolation import Skip, autocast_dtype
from ..._probe.samples import is_addressable, is_row_major
from ..._probe.standin import attribute
from ...formats import Format
from ...quantization.linear import QuantizedLinear
from .. import channel_norms, norms, slots
from ..rules.roles import Join, Norm
from .effects import is_harmless
from .frame import Frame, Step

if TYPE_CHECKING:
    from .fusion import Fusion


def is_operand(x: Any) -> bool:
    """Whether a step can be made of it."""
    return type(x) is Step or (is_addressable(x) and x.dtype in FLOATS)


class Site:
    """`enter` takes the frame, and the parts of the expression in the order of their evaluation."""

    kind = ""  # What it is in a pattern: an operator, or a role in lower case.
    enter: ClassVar[Callable[..., Any]]

    def __init__(self) -> None:
        self.fusions: list[Fusion] = []  # Those that end here, the largest first.
        self.is_deferred = False  # One that ends later might absorb it.
        self.readers_format: Format | None = None  # Of the quantised layers that read its result.

    def preview(self, frame: Frame, step: Step) -> Tensor | None:
        """A tensor with the dtype, shape and order in memory that the step's value will have."""
        return None

    def note_unfused(self, frame: Frame, *operands: Any) -> None:
        """For a call in which they are not all `is_operand`."""
        if self.fusions and all(isinstance(x, (Tensor, Step)) for x in operands):
            reason = "had a dtype, device or kind of tensor that its kernel does not take"
            slots.note(frame.owner, f"{self.fusions[0].label} {reason}")


def preview(frame: Frame, x: Any) -> Any:
    """`Site.preview`, or the value itself where that is not to be had."""
    found = x.site.preview(frame, x) if type(x) is Step and x.value is None else None
    return frame.value(x) if found is None else found


class Arithmetic(Site):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self._function = kind, getattr(operator, kind)

    def enter(self, frame: Frame, a: Any, b: Any) -> Any:
        if is_operand(a) and is_operand(b):
            dtype = a.dtype if a.dtype is b.dtype else torch.float32
            return frame.add(Step(self, self._function, (a, b), dtype))
        self.note_unfused(frame, a, b)
        return self._function(frame.value(a), frame.value(b))


class PlusOne(Site):
    kind = "one"

    def __init__(self, one: float, is_first: bool) -> None:
        super().__init__()
        self._function = partial(operator.add, one) if is_first else lambda x: x + one

    def enter(self, frame: Frame, x: Any) -> Any:
        if is_operand(x):
            return frame.add(Step(self, self._function, (x,), x.dtype, 1.0))
        return self._function(x)


class Cast(Site):
    kind = "cast"
    TO: ClassVar = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}

    def __init__(self, method: str) -> None:
        super().__init__()
        self._method = method

    def enter(self, frame: Frame, x: Any, *args: Any, **kwargs: Any) -> Any:
        target: Any = self.TO.get(self._method) or (*args, *kwargs.values())[0]
        if is_operand(x):
            if self._method == "type_as" and is_operand(target) and target.device == x.device:
                target = target.dtype
            if type(target) is torch.dtype and target in FLOATS:
                return frame.add(Step(self, operator.methodcaller("to", target), (x,), target))
        return frame.call(getattr(frame.value(x), self._method), *map(frame.value, args), **kwargs)


class LinearCall(Site):
    """Steps can wait for a plain Linear. Going straight to its product pays for the check."""

    kind = "linear"

    def enter(self, frame: Frame, callee: Any, x: Any) -> Any:
        if type(callee) is nn.Linear and type(x) is Tensor and is_harmless(callee, {}):
            weight, bias = attribute(callee, "weight"), attribute(callee, "bias")
            if type(weight) is nn.Parameter and bias is not ABSENT:
                return nn.functional.linear(x, weight, bias)
        return frame.call(callee, x)


class QuantizedLinearCall(Site):
    kind = "quantized"

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format
        self.reads_alone: set[Site] = set()  # Those whose results have no other reader.

    def enter(self, frame: Frame, callee: Any, x: Any) -> Any:
        if type(callee) is not QuantizedLinear or not is_harmless(callee, {}):
            return frame.call(callee, frame.value(x))
        if type(x) is Step and x.value is None and x.site in self.reads_alone:
            return callee.forward(frame.codes(x, callee.input_format))
        return callee.forward(frame.value(x))


class ChannelNormCall(Site):
    kind = "channelnorm"

    def enter(self, frame: Frame, callee: Any, x: Any) -> Any:
        if not channel_norms.is_absorbable(callee):
            slots.note(frame.owner, "a norm has hooks or has changed, and so runs by itself")
            return frame.call(callee, frame.value(x))
        call = channel_norms.prepare(callee, x := frame.value(x))
        if isinstance(call, Skip):
            return frame.call(callee, x)
        return frame.add(Step(self, callee, (x,), call.recipe.dtype, call))


class NormCall(Site):
    kind = "norm"

    def enter(self, frame: Frame, callee: Any, x: Any) -> Any:
        norm = norms.absorbable(callee)
        if norm is None:
            slots.note(frame.owner, "a norm has hooks or has changed, and so runs by itself")
        elif is_operand(x):
            recipe, weight, bias = norm.bind(callee, x, None)
            if not isinstance(recipe, Skip):
                role = Norm(recipe, weight, bias)
                return frame.add(Step(self, callee, (x,), recipe.dtype, role))
        else:
            self.note_unfused(frame, x)
        return frame.call(callee, frame.value(x))

    def preview(self, frame: Frame, step: Step) -> Tensor | None:
        x, recipe = frame.value(step.operands[0]), step.role.recipe
        keeps_layout = recipe.options.keeps_layout or is_row_major(x)
        return x if x.dtype is step.dtype and keeps_layout and recipe.takes(x) else None


class ActivationCall(Site):
    kind = "activation"

    def enter(self, frame: Frame, callee: Any, x: Any, **kwargs: Any) -> Any:
        activation = activation_of(callee, **kwargs)
        if isinstance(activation, Skip):
            slots.note(frame.owner, activation)
        elif is_operand(x) and activation.keeps_dtype(x.device, autocast_dtype(x.device), x.dtype):
            function = partial(callee, **kwargs) if kwargs else callee
            return frame.add(Step(self, function, (x,), x.dtype, activation))
        return frame.call(callee, frame.value(x), **kwargs)


class View(Site):
    """A view of a norm's result, which the kernel can take of the norm's input instead."""

    KINDS: ClassVar = {
        **dict.fromkeys(("view", "reshape", "unflatten"), "split"),
        **dict.fromkeys(("transpose", "permute", "movedim"), "transpose"),
    }

    def __init__(self, method: str) -> None:
        super().__init__()
        self.kind, self._method = self.KINDS[method], method

    def enter(self, frame: Frame, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_waiting = type(x) is Step and x.value is None
        if is_waiting and not any(type(a) is torch.dtype for a in (*args, *kwargs.values())):
            function = operator.methodcaller(self._method, *args, **kwargs)
            return frame.add(Step(self, function, (x,), x.dtype, function))
        return frame.call(getattr(frame.value(x), self._method), *args, **kwargs)

    def preview(self, frame: Frame, step: Step) -> Tensor | None:
        x = preview(frame, step.operands[0])
        if self.kind == "transpose":
            y = step.function(x)
            return y if (y.shape[-1], y.stride(-1)) == (x.shape[-1], 1) else None
        if not is_row_major(x):
            return None
        try:
            y = step.function(x)
        except RuntimeError:  # The norm's result is contiguous, and its input may not be.
            return None
        return y if y.shape[-1:] == x.shape[-1:] or y.shape[:-2] == x.shape[:-1] else None


class JoinCall(Site):
    kind = "join"
    CALLEES: ClassVar = (torch.cat, torch.concat)

    def enter(self, frame: Frame, callee: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        dim = (*args, kwargs.get("dim", 0))[0]
        is_plain = callee in self.CALLEES and type(dim) is int
        if is_plain and type(a) is type(b) is Step and a.dtype is b.dtype:
            return frame.add(Step(self, Join(dim), (a, b), a.dtype, Join(dim)))
        return frame.call(callee, [frame.value(a), frame.value(b)], *args, **kwargs)

    def preview(self, frame: Frame, step: Step) -> Tensor | None:
        return step.role.allocate(*(preview(frame, x) for x in step.operands))
