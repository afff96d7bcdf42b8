"""The call of a layer that quantises its input. An earlier step can write its codes."""

from __future__ import annotations

import ast
import functools
from typing import Any

from ..._plans import guards
from ...formats import Format
from ...quantization.linear import QuantizedLinear
from .site import Check, Meaning, Site, is_unary


class QuantizedCall(Site[None]):
    is_call = True
    format: Format

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        takes_codes = type(callee) is QuantizedLinear and not callee.weight_only
        return Meaning(cls, callee.input_format) if takes_codes else None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[None] | None:
        if not (isinstance(node, ast.Call) and callee and callee.kind is cls):
            return None
        if node.keywords or not is_unary(node):
            return None
        site = cls(node, [node.func, *node.args], operands=[1])
        site.format = callee.detail
        site.check = _check_for(site.format._pack()[1])
        return site


@functools.cache
def _check_for(bits: int) -> Check:
    """Whether a call would run the layer's own forward and nothing else, on codes of that kind."""
    return guards.of_bare(QuantizedLinear, "input_bits", bits)
