"""Rows times a quantised weight."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.accuracy import Accuracy, compare
from benchmarks.case import Call, Case, Checker
from benchmarks.formats import Format, Packed
from benchmarks.inputs import Draw

# The weights of Llama-8B's MLP, which are large enough to be bound by memory.
LARGE_WEIGHTS = ((14336, 4096), (4096, 14336))
FEW_ROWS = 16  # The peers for small batches are timed up to here.
MOST_ROWS_BESIDE_A_COPY = 8

# Four bits leave a relative error of about 0.12.
OWN_FORMAT_L2_LIMIT = 0.2
TINYGEMM_GROUP, TINYGEMM_INNER_TILES = 128, 8
HUMMING_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}
GEMLITE_FORMATS = {"fp8": "A16W8_FP8", "nvfp4": "A16W4_NVFP"}


class InOwnFormat(NamedTuple):
    """The result of a peer, which quantises the weight in its own way or not at all."""

    product: Tensor


@dataclass(frozen=True, kw_only=True)
class Linear(Case):
    """The inputs are the rows and the 16-bit weight. Quantising either is not timed."""

    name = "quantized_linear"

    k: int
    format: Format
    fp8_input: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw.rows((self.rows, self.k), self.dtype), draw.bias(self.weight_shape, self.dtype)

    @property
    def formula(self) -> Callable[..., Tensor]:
        return F.linear

    @property
    def weight_shape(self) -> tuple[int, int]:
        return self.width, self.k

    @property
    def bytes_read(self) -> int:
        row_bytes = self.k + 4 if self.fp8_input else self.k * self.dtype.itemsize
        return self.rows * row_bytes + self.width * self.format.row_bytes(self.k)

    @property
    def compiled_for(self) -> Hashable:
        return self.weight_shape, self.format

    def offers(self, implementation: str) -> bool:
        # Each shape costs these two a compilation of about a minute.
        is_worth_compiling = (
            self.weight_shape in LARGE_WEIGHTS and self.rows <= FEW_ROWS and not self.fp8_input
        )
        return {
            "normkern": True,
            "copy": self.rows <= MOST_ROWS_BESIDE_A_COPY,
            "pytorch": True,
            "scaled_mm": self.format.bits == 8 or self.rows <= FEW_ROWS,
            "tinygemm": self.format.bits == 4 and self.rows <= FEW_ROWS,
            "humming": is_worth_compiling and self.format.kind in HUMMING_FORMATS,
            "gemlite": is_worth_compiling and self.format.kind in GEMLITE_FORMATS,
        }.get(implementation, False)

    def quantized(self, x: Tensor, matrix: Tensor) -> tuple[Tensor | nk.Quantized, nk.Quantized]:
        # No value of the weight comes near one.
        scale = matrix.new_full((1,), 1 / self.format.largest, dtype=torch.float32)
        weight = nk.quantize(matrix, self.format.for_normkern(scale))
        return nk.quantize(x, nk.FP8()) if self.fp8_input else x, weight

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        def exact(x: Tensor, matrix: Tensor) -> Tensor:
            return F.linear(self.rows_of(x).double(), matrix.double())

        def check(result: Tensor | InOwnFormat) -> Accuracy:
            if isinstance(result, InOwnFormat):
                expected = exact(*inputs)
                error = float((self.rows_of(result.product) - expected).norm() / expected.norm())
                return Accuracy(error <= OWN_FORMAT_L2_LIMIT, error)
            x, weight = self.quantized(*inputs)
            rows = x if isinstance(x, Tensor) else Format("fp8").decode(_packed(x), x.data.shape)
            matrix = self.format.decode(_packed(weight), self.weight_shape)
            return compare([self.rows_of(result)], [exact(rows, matrix)])

        return check

    def bind(self, implementation: str, inputs: tuple[Tensor, ...]) -> Call:
        call = super().bind(implementation, inputs)
        return call if implementation == "normkern" else lambda: InOwnFormat(call())

    def normkern(self, x: Tensor, matrix: Tensor) -> Call:
        return partial(nk.quantized_linear, *self.quantized(x, matrix))

    def pytorch(self, x: Tensor, matrix: Tensor) -> Call:
        return partial(F.linear, x, matrix)

    def scaled_mm(self, x: Tensor, matrix: Tensor) -> Call:
        rows, weight = nk.quantize(x, nk.FP8()), nk.quantize(matrix, nk.FP8())
        assert rows.scale is not None and weight.scale is not None
        operands = rows.data, weight.data.T, rows.scale, weight.scale.view(1, -1)
        return partial(torch._scaled_mm, *operands, out_dtype=self.dtype, use_fast_accum=True)

    def tinygemm(self, x: Tensor, matrix: Tensor) -> Call:
        codes, scales_and_zeros = to_int4(matrix)
        pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
        packed = torch._convert_weight_to_int4pack(pairs, TINYGEMM_INNER_TILES)
        return partial(torch._weight_int4pack_mm, x, packed, TINYGEMM_GROUP, scales_and_zeros)

    def humming(self, x: Tensor, matrix: Tensor) -> Call:
        config = dict(HUMMING_FORMATS[self.format.kind])  # The layer adds to it.
        make = import_module("humming.layer").HummingLayer
        layer = make(*self.weight_shape, weight_config=config, torch_dtype=self.dtype).to(x.device)
        layer.load_from_unquantized(matrix)
        layer.transform()
        return partial(layer, x)

    def gemlite(self, x: Tensor, matrix: Tensor) -> Call:
        stock = torch.nn.Linear(self.k, self.width, bias=False, device="meta")
        stock.weight = torch.nn.Parameter(matrix, requires_grad=False)
        make = getattr(import_module("gemlite.helper"), GEMLITE_FORMATS[self.format.kind])
        return partial(make(device=x.device, dtype=self.dtype).from_linear(stock), x)


def to_int4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """tinygemm's codes, each worth `(code - 8) * scale + zero`, and `[groups, N, 2]` of those."""
    groups = matrix.unflatten(-1, (-1, TINYGEMM_GROUP))
    scales = groups.abs().amax(-1) / 7
    codes = (groups / scales[..., None]).round().add(8).to(torch.uint8).flatten(-2)
    return codes, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()


def _packed(quantized: nk.Quantized) -> Packed:
    return Packed(quantized.data, quantized.scale, quantized.block_scale)
