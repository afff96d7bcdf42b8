"""`torch.cat` of two tensors."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .site import (
    Facts,
    Meaning,
    Node,
    Planning,
    Site,
    call_parts,
    keyword_names,
    outline,
    positional,
    preview,
)

_CAT, _CONCAT = torch.cat, torch.concat


class Join(NamedTuple):
    """Along a leading dimension."""

    dim: int

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((first, second), self.dim)

    def allocate(self, first: Tensor, second: Tensor) -> Tensor | None:
        """The result, still empty. None unless the two fit, and would give a contiguous one."""
        shape, other = list(first.shape), list(second.shape)
        if len(shape) != len(other) or not -len(shape) <= self.dim < len(shape):
            return None
        shape[self.dim] = other[self.dim] = shape[self.dim] + other[self.dim]
        is_leading = self.dim % len(shape) != len(shape) - 1
        has_dense_rows = shape[-1] > 1 and first.stride(-1) == second.stride(-1) == 1
        return first.new_empty(shape) if shape == other and is_leading and has_dense_rows else None


class JoinCall(Site[Join]):
    is_call = True

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        return as_cat(None, callee) and Meaning(cls)

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Join] | None:
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls and node.args):
            return None
        pair = getattr(node.args[0], "elts", [])
        if not (len(pair) == len(positional(pair)) == 2 and keyword_names(node) <= {"dim"}):
            return None
        site = cls(node, [node.func, *pair, *call_parts(node.func, node)[2:]], operands=[1, 2])
        site.check = as_cat
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[Join] | None:
        (_, _, *args), kwargs = self.arguments(node.parts)
        dim = (*args, kwargs.get("dim", 0))[0]
        a, b = (outline(x, plan) for x in node.operands)
        if a is None or a != b or type(dim) is not int:
            return None
        return Facts(node.operands, Join(dim), a.dtype, Join(dim))

    def preview(self, facts: Facts[Join], plan: Planning) -> Tensor | None:
        return facts.role.allocate(*(preview(x, plan) for x in facts.operands))


def as_cat(owner: Any, callee: Any) -> Any:
    return (None,) if callee is _CAT or callee is _CONCAT else None
