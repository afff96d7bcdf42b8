"""A change of dtype. Patterns do not spell casts out, and match through them."""

from __future__ import annotations

import ast
import operator

import torch

from ..._dispatch.checks import FLOATS
from .site import Facts, Meaning, Node, Planning, Site, call_parts, is_unary, keyword_names, outline

_TO = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}


class Cast(Site[None]):
    method: str

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[None] | None:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return None
        method, names = node.func.attr, keyword_names(node)
        has_one = is_unary(node) and not names
        takes_dtype = method in ("to", "type") and (
            has_one or (names, node.args) == ({"dtype"}, [])
        )
        takes_nothing = method in _TO and not (node.args or names)
        if not (takes_dtype or takes_nothing or (method == "type_as" and has_one)):
            return None
        site = cls(node, call_parts(node.func.value, node), operands=[0])
        site.method, site.peeked = method, [1] if method == "type_as" else []
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[None] | None:
        x, target = outline(node.parts[0], plan), _TO.get(self.method) or node.parts[1]
        if x is None:
            return None
        if self.peeked:
            other = outline(target, plan)
            target = other.dtype if other is not None and other.device == x.device else None
        if type(target) is not torch.dtype or target not in FLOATS:
            return None
        function = operator.methodcaller("to", target)
        return Facts(node.operands, function, target, None)

    def alone(self, node: Node, plan: Planning) -> object:
        """`x.type_as(y)` must not make `y` run."""
        if facts := plan.facts(node):
            return facts.function(plan.value(node.parts[0]))
        return super().alone(node, plan)
