"""The cases of the ops that work along the last dimension."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch

from ops.reference import bounds, formulas

from .backward import gradients
from .case import OpCase, Promise
from .checklist import Checklist
from .compare import named
from .formats import format_on, widths_for
from .shapes import ROW_SHAPES, WIDTHS
from .tensors import randn


class Operand(NamedTuple):
    """A random tensor whose shape follows the result's. Its dtype defaults to the input's."""

    shape: Callable
    mean: float = 0.0
    spread: float = 1.0
    dtype: torch.dtype | None = None

    def of(self, dtype):
        return self._replace(dtype=dtype)


class ByShape(NamedTuple):
    """An option whose value follows the result's shape."""

    of: Callable


ROWS = Operand(lambda shape: shape)
OFF_CENTRE_ROWS = ROWS._replace(mean=0.5)  # So that a LayerNorm is unlike an RMSNorm.
GATE_AND_UP = Operand(lambda shape: (*shape[:-1], 2 * shape[-1]))
SHARED = Operand(lambda shape: shape[-1:], 1.0, 0.5)
PER_HEAD = Operand(lambda shape: shape[-2:], 1.0, 0.5)
PER_SAMPLE = Operand(lambda shape: (shape[0], *[1] * (len(shape) - 2), shape[-1]), 0.5, 0.5)
PER_TOKEN = Operand(lambda shape: shape, 1.0, 0.5)

ROUNDINGS = ("once", "stepwise")


def over_heads(columns=lambda width: width):
    """A row for each token. As angles they give the members of a pair different ones."""
    return Operand(lambda shape: (*shape[:-2], 1, columns(shape[-1])), spread=0.7)


class RowCase(OpCase):
    """A public op and its keyword arguments, with `Operand`s standing for the tensors."""

    def __init__(
        self,
        op,
        dtype,
        input=OFF_CENTRE_ROWS,
        *,
        shapes=ROW_SHAPES,
        exemptions=Promise.NONE,
        **keywords,
    ):
        self.op, self.dtype, self.keywords = op, dtype, {"input": input, **keywords}
        self.shapes, self.exemptions = shapes, exemptions
        self.formula = getattr(formulas, op.__name__, None)

    def but(self, dtype=None, **changes):
        kept = {"shapes": self.shapes, "exemptions": self.exemptions, **self.keywords}
        return RowCase(self.op, dtype or self.dtype, **{**kept, **changes})

    def arguments(self, shape, device):
        if "format" in self.keywords:
            shape = (*shape[:-1], *self.widths(shape[-1:]))

        def make(value):
            if isinstance(value, ByShape):
                return value.of(shape)
            if not isinstance(value, Operand):
                return format_on(device, value)
            dtype = value.dtype or self.dtype
            return randn(value.shape(shape), dtype, device, value.mean, value.spread)

        return {name: make(value) for name, value in self.keywords.items()}

    def widths(self, widths=WIDTHS):
        return widths_for(self.keywords["format"], widths) if "format" in self.keywords else widths

    def row_operands(self):
        return self._shaped_like(ROWS, GATE_AND_UP)

    def on_rows(self, arguments, index):
        """The arguments for `result[index]` alone, if the parameters are shared."""
        return {**arguments, **{name: arguments[name][index] for name in self.row_operands()}}

    def shares_parameters(self):
        operands = [name for name, value in self.keywords.items() if isinstance(value, Operand)]
        return operands == self._shaped_like(ROWS, GATE_AND_UP, SHARED)

    def stable_gradients(self):
        return self._shaped_like(ROWS, GATE_AND_UP, PER_TOKEN) if self.formula else []

    def targets(self):
        if not self.formula:
            return ["buffer"]
        if self.takes("inplace"):
            return ["inplace"]
        if not self.takes("out"):
            return []
        return ["buffer", *([] if "out_dtype" in self.keywords else self._shaped_like(ROWS))]

    def assert_within_bounds(self, arguments, names=None, where=""):
        __tracebackhide__ = True
        assert_within_bounds(self.op, arguments, names, where)

    def _shaped_like(self, *operands):
        shapes = [operand.shape for operand in operands]
        return [
            name
            for name, value in self.keywords.items()
            if isinstance(value, Operand) and value.shape in shapes
        ]


def assert_within_bounds(op, arguments, names=None, where=""):
    """Each element of the result, and of the gradients of `names`, lies in its interval."""
    __tracebackhide__ = True
    result, checklist = named(op(**arguments)), Checklist()
    incoming = {"out": torch.randn(result["out"].shape).to(result["out"])}
    model = bounds.model(op, arguments, result)
    checklist.within(result, model.results(), where)
    checklist.within(gradients(op, arguments, incoming, names), model.gradients(incoming), where)
    checklist.assert_passed()
