"""The calls of quantised layers."""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._plans import guards
from ..._probe import hooks
from ..._probe.isolation import autocast_dtype
from ...formats import Format
from ...quantization import joined
from ...quantization.linear import QuantizedLinear
from .site import Check, Facts, Meaning, Node, Planning, Role, Site, outline


class LayerKind(NamedTuple):
    input_format: Format | None
    joins: Any  # Layers that agree in this can share a launch, unless it is None.


class LayerCall(Site[Role]):
    is_call = True
    kind: LayerKind

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        if type(callee) is not QuantizedLinear:
            return None
        kind = LayerKind(callee.input_format, joined.kind_of(callee))
        return Meaning(ProductCall if callee.weight_only else QuantizedCall, kind)

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Role] | None:
        site = cls.of_unary_call(node, callee)
        if site and callee:
            site.kind, site.check = callee.detail, _check_for(callee.detail.input_format)
        return site


class QuantizedCall(LayerCall[None]):
    """Of a layer that quantises its input. An earlier step can write its codes."""

    @property
    def format(self) -> Format:
        assert self.kind.input_format is not None
        return self.kind.input_format


class Product(NamedTuple):
    """A weight-only layer. On samples there is none, and the steps after it get its input."""

    layer: Any = None
    out_features: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        return x


class ProductCall(LayerCall[Product]):
    """Of a weight-only layer."""

    def describe(self, node: Node, plan: Planning) -> Facts[Product] | None:
        x = outline(node.parts[1], plan)
        if x is None or autocast_dtype(x.device):
            return None
        role = Product(node.parts[0], node.found[0])
        return Facts(node.operands, role, x.dtype, role)


@functools.cache
def _check_for(format: Format | None) -> Check:
    """Whether a call would run the layer's own forward and nothing else, on inputs of that kind."""
    if format is not None:
        return guards.of_bare(QuantizedLinear, f"module.input_bits == {format._pack()[1]}")
    return as_product


is_bare_layer = guards.of_bare(QuantizedLinear)
_FORWARD = QuantizedLinear.forward


def as_product(owner: nn.Module, layer: Any) -> tuple[int, Tensor | None] | None:
    """A plan may depend on the shape of the result, and on whether that needs a gradient."""
    # The slower test gives both passes of a checkpoint one answer, so that they fuse alike.
    is_ours = type(layer) is QuantizedLinear and QuantizedLinear.forward is _FORWARD
    if is_ours and (is_bare_layer(owner, layer) or hooks.is_bare(layer)) and layer.weight_only:
        return layer.out_features, layer._parameters["bias"]
    return None
