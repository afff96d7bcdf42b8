"""Multiplies a few rows by several layers in one launch, as the layers' own calls would.

Its products return None where the layers have to be called one by one.

PyTorch's private names: it reads the layers' buffers and parameters as `linear.py` does.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from .._dispatch.private import is_any_autocast_enabled
from ..ops.activation.options import Packed
from ..ops.linear.joined import gated_linear, joined_linear
from ..ops.linear.weights import DTYPES
from .linear import MOST_ROWS_FOR_OUR_KERNEL, QuantizedLinear
from .sharing import codes_of

MOST_LAYERS = 3
_NO_LAYER = (None,) * 4


def kind_of(layer: QuantizedLinear) -> tuple[Any, ...] | None:
    """Layers of one kind can share a launch."""
    runs_our_kernel = layer.weight_only or layer._has_row_scales
    return (layer._bits, layer.weight_only, layer.in_features) if runs_our_kernel else None


def has_few_rows(x: Any) -> bool:
    """With more, a launch takes little of a product's time, and one layer has a faster kernel."""
    is_dense = type(x) is Tensor and not x.is_nested and x.dim() > 0
    return is_dense and x.numel() <= MOST_ROWS_FOR_OUR_KERNEL * x.shape[-1]


def side_by_side(x: Tensor, layers: tuple[QuantizedLinear, ...]) -> tuple[Any, ...] | None:
    """The result of each layer."""
    first, operands = layers[0], _operands(x, layers)
    if operands is None:
        return None
    operands += _NO_LAYER * (MOST_LAYERS - len(layers))
    if first.weight_only:
        return joined_linear(x, None, *operands, first._bits, DTYPES[None])
    if not first._has_row_scales:
        return None
    data, scale, _, dtype, _ = codes_of(x, first._bits, first._divisor)
    return joined_linear(data, scale, *operands, first._bits, DTYPES[dtype])


def gated(x: Tensor, gate: QuantizedLinear, up: QuantizedLinear, gating: Packed) -> Tensor | None:
    """`act_and_mul(gate(x), up(x))`, for weight-only layers of one size."""
    operands = _operands(x, (gate, up))
    return None if operands is None else gated_linear(x, *operands, gate._bits, *gating)


def _operands(x: Tensor, layers: tuple[QuantizedLinear, ...]) -> list[Any] | None:
    first = layers[0]
    operands: list[Any] = []
    if is_any_autocast_enabled():
        return None
    has_gradient = x.requires_grad
    for layer in layers:
        if layer._bits != first._bits or layer.weight_only != first.weight_only:
            return None
        held, bias = layer._buffers, layer._parameters["bias"]
        if not held["weight"] is held.get("weight_scale") is held.get("weight_block_scale") is None:
            return None  # `functional_call` has put another weight there.
        if bias is not None and bias.requires_grad:
            has_gradient = True
        operands += held["codes"], held["scale"], held["block_scale"], bias
    return None if has_gradient and is_grad_enabled() else operands
