"""Matches the expressions that a kernel can replace, in a forward's syntax tree."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import NamedTuple


class Site(NamedTuple):
    """`node` multiplies `operand`, which has yet to prove an activation's or a norm's result."""

    node: ast.BinOp
    operand: ast.expr
    # The other factor, or a modulation's scale and shift.
    others: tuple[ast.expr, ...]
    is_modulation: bool

    @property
    def operand_is_last(self) -> bool:
        return self.operand is self.node.right


def sites(tree: ast.AST) -> Iterator[Site]:
    """Every reading of every product, a whole modulation before the product inside it."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.BinOp):
            continue
        product, shifts = (node.left, [node.right]) if isinstance(node.op, ast.Add) else (node, [])
        if isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult):
            scale = _scale(product.right)
            if scale is not None:
                yield Site(node, product.left, (scale, *shifts), is_modulation=True)
            if product is node:
                yield Site(node, node.left, (node.right,), is_modulation=False)
                yield Site(node, node.right, (node.left,), is_modulation=False)


def unary_call(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The dotted name and the argument of `a.b.c(argument)`."""
    if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
        return None
    name = dotted_name(node.func)
    return None if name is None or isinstance(node.args[0], ast.Starred) else (name, node.args[0])


def dotted_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        base = dotted_name(node.value)
        return base and f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _scale(factor: ast.expr) -> ast.expr | None:
    """`s` of `1 + s`, and `s[index]` of `(1 + s)[index]`."""
    if isinstance(factor, ast.Subscript):
        inner = _scale(factor.value)
        if inner is None:
            return None
        indexed = copy.copy(factor)
        indexed.value = inner
        return indexed
    if isinstance(factor, ast.BinOp) and isinstance(factor.op, ast.Add):
        for one, other in ((factor.left, factor.right), (factor.right, factor.left)):
            if isinstance(one, ast.Constant) and one.value == 1:
                return other
    return None
