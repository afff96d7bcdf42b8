"""Several layers on a few rows, in one launch. `patch` calls these, and only without a gradient."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from ..._dispatch import define
from ..activation import operators as activation
from ..activation import options
from .operators import allocate, product
from .weights import DTYPES


def _layer(name: str, codes: str = "Tensor") -> str:
    return f"{codes} {name}, Tensor? {name}_scale, Tensor? {name}_block_scale, Tensor? {name}_bias"


def _each(function: Callable[..., Tensor], input: Tensor, scale: Any, *args: Any) -> list[Any]:
    *layers, bits, dtype = args
    return [
        None if codes is None else function(input, scale, codes, *scales, bits, bias, dtype)
        for codes, *scales, bias in (layers[i : i + 4] for i in range(0, len(layers), 4))
    ]


def _gated(function: Callable[..., Tensor], input: Tensor, *args: Any) -> Tensor:
    gate, up = _each(function, input, None, *args[:9], DTYPES[None])
    return activation.act_and_mul(gate, up, *args[9:])


joined_linear = define(
    "linear",
    f"joined_linear(Tensor input, Tensor? input_scale, {_layer('first')}, {_layer('second')}, "
    f"{_layer('third', 'Tensor?')}, int encoding, int dtype) -> (Tensor, Tensor, Tensor?)",
    cpu=lambda *args: tuple(_each(product, *args)),
    fake=lambda *args: tuple(_each(allocate, *args)),
    gradient=None,
)
gated_linear = define(
    "linear",
    f"gated_linear(Tensor input, {_layer('gate_weight')}, {_layer('up')}, int encoding, "
    f"{options.SCHEMA}) -> Tensor",
    cpu=lambda *args: _gated(product, *args),
    fake=lambda *args: _gated(allocate, *args),
    gradient=None,
)
