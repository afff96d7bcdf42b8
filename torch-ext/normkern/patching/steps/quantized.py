"""The call of a quantised layer. It is in no pattern, but an earlier step can write its codes."""

from __future__ import annotations

import ast
from typing import Any

from ..._probe.hooks import is_bare
from ...formats import Format
from ...quantization.linear import QuantizedLinear
from .site import Meaning, Site, is_unary

_FORWARD = QuantizedLinear.forward


class QuantizedCall(Site[None]):
    is_call = True
    format: Format

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        return Meaning(cls, callee.input_format) if type(callee) is QuantizedLinear else None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[None] | None:
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls):
            return None
        if node.keywords or not is_unary(node):
            return None
        site = cls(node, [node.func, *node.args], operands=[1])
        site.format, site.check = callee.detail, site.takes_codes
        return site

    def takes_codes(self, owner: Any, callee: Any) -> bool:
        """Whether a call would run the layer's own forward and nothing else."""
        return (
            type(callee) is QuantizedLinear
            and QuantizedLinear.forward is _FORWARD
            and (callee.input_format is self.format or callee.input_format == self.format)
            and is_bare(callee)
        )
