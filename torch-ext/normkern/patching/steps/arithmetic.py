"""`a + b`, `a * b` and `1 + a`."""

from __future__ import annotations

import ast
import operator
from functools import partial
from typing import Any, ClassVar

import torch

from .site import Facts, Meaning, Node, Planning, Site, outline


class _Binary(Site[None]):
    commutes = True
    spelling: ClassVar[type[ast.operator]]
    function: ClassVar[Any]

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[None] | None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, cls.spelling):
            return cls(node, [node.left, node.right], operands=[0, 1])
        return None

    def describe(self, node: Node, plan: Planning) -> Facts[None] | None:
        a, b = (outline(x, plan) for x in node.operands)
        if a is None or b is None:
            return None
        dtype = a.dtype if a.dtype is b.dtype else torch.float32
        return Facts(node.operands, self.function, dtype, None)


class Add(_Binary):
    spelling, function = ast.Add, operator.add


class Mul(_Binary):
    spelling, function = ast.Mult, operator.mul


class PlusOne(Site[float]):
    """A rule's variable holds the literal."""

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[float] | None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            for one, other in ((node.left, node.right), (node.right, node.left)):
                value = one.value if isinstance(one, ast.Constant) else None
                if type(value) in (int, float) and value == 1:
                    return cls(node, [other], operands=[0])
        return None

    def describe(self, node: Node, plan: Planning) -> Facts[float] | None:
        x = outline(node.parts[0], plan)
        return x and Facts(node.operands, partial(operator.add, 1), x.dtype, 1.0)
