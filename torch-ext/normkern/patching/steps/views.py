"""Views of a norm's result, which a kernel can take of the norm's input instead."""

from __future__ import annotations

import ast
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..._probe.samples import is_row_major
from .site import Facts, Meaning, Node, Planning, Site, call_parts, keyword_names, outline, preview


class View(NamedTuple):
    method: str
    args: list[Any]
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor) -> Tensor:
        return getattr(x, self.method)(*self.args, **self.kwargs)


class _ViewCall(Site[View]):
    methods: ClassVar[tuple[str, ...]]
    method: str

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[View] | None:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return None
        if node.func.attr not in cls.methods or None in keyword_names(node):
            return None
        site = cls(node, call_parts(node.func.value, node), operands=[0])
        site.method = node.func.attr
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[View] | None:
        x, (args, kwargs) = outline(node.parts[0], plan), self.arguments(node.parts)
        if x is None or not _are_sizes([*args, *kwargs.values()]):
            return None
        view = View(self.method, args, kwargs)
        return Facts(node.operands, view, x.dtype, view)

    def alone(self, node: Node, plan: Planning) -> Any:
        """A size may be given as a tensor, whose value is not in the signature."""
        values = map(plan.value, node.parts)
        is_predictable = _are_sizes(node.parts[1:])
        return plan.recording.call_model(self.as_written, *values, is_predictable=is_predictable)


class Split(_ViewCall):
    """It cuts rows into heads."""

    methods = ("view", "reshape", "unflatten")

    def preview(self, facts: Facts[View], plan: Planning) -> Tensor | None:
        x = preview(facts.operands[0], plan)
        if not is_row_major(x):
            return None
        try:
            y = facts.role(x)
        except RuntimeError:  # The norm's result is contiguous, and its input may not be.
            return None
        return y if y.shape[-1:] == x.shape[-1:] or y.shape[:-2] == x.shape[:-1] else None


class Transpose(_ViewCall):
    methods = ("transpose", "permute", "movedim")

    def preview(self, facts: Facts[View], plan: Planning) -> Tensor | None:
        x = preview(facts.operands[0], plan)
        y = facts.role(x)
        return y if (y.shape[-1], y.stride(-1)) == (x.shape[-1], 1) else None


def _are_sizes(values: Any) -> bool:
    is_many = isinstance(values, (tuple, list))
    return all(map(_are_sizes, values)) if is_many else type(values) is int
