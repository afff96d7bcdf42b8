"""A quantised weight as the operators take it."""

from __future__ import annotations

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from ..._codes import decoding, encoding
from ..._codes.encoding import Encoding
from ..._codes.swizzle import swizzled_shape
from ..._dispatch import checks
from ...formats import Format
from ...quantized import Quantized

SCHEMA = "Tensor weight, Tensor? weight_scale, Tensor? weight_block_scale, int encoding"
Packed = tuple[Tensor, Optional[Tensor], Optional[Tensor], int]

# An operator's `dtype`, as torch-ext/binding/linear.cpp reads it.
DTYPES = {dtype: code for code, dtype in enumerate((None, *checks.FLOATS))}


def packed(weight: Quantized, name: str = "weight") -> Packed:
    if not isinstance(weight, Quantized):
        raise ValueError(f"{name} must be a Quantized, not {type(weight).__name__}")
    if not isinstance(weight.format, Format):
        raise ValueError(f"{name} must have a Format, not {type(weight.format).__name__}")
    blocks = weight.block_scale
    if torch.compiler.is_compiling() and blocks is not None:
        blocks = blocks.view(torch.uint8)  # Inductor cannot pass e8m0 to an operator.
    return weight.data, weight.scale, blocks, weight.format._pack()[1]


class Matrix(NamedTuple):
    """The parts of `Packed`."""

    data: Tensor
    scale: Tensor | None
    block_scale: Tensor | None
    bits: int

    @property
    def encoding(self) -> Encoding:
        return Encoding.unpack(None, self.bits, 1.0)

    def checked_shape(self, device: torch.device, name: str = "weight") -> tuple[int, int]:
        scheme = self.encoding.scheme
        has_four_bits = scheme in (encoding.NVFP4_BLOCKS, encoding.MXFP4_BLOCKS)
        checks.has_device(name, self.data, device)
        checks.has_dtype(name, self.data, torch.uint8 if has_four_bits else torch.float8_e4m3fn)
        columns_in_byte = 2 if has_four_bits else 1
        if self.data.dim() != 2 or not 0 < self.data.shape[1] * columns_in_byte <= checks.MAX_WIDTH:
            raise ValueError(f"{name} must be a matrix, not have shape {list(self.data.shape)}")
        rows, width = self.data.shape[0], self.data.shape[1] * columns_in_byte
        if width % self.encoding.group_size != 0:
            raise ValueError(f"{name} must have whole blocks, not a width of {width}")
        groups = (rows, width // self.encoding.group_size)

        _is_given(f"{name}_scale", self.scale, device, scheme <= encoding.NVFP4_BLOCKS)
        if self.scale is not None:
            checks.has_dtype(f"{name}_scale", self.scale, torch.float32)
            if scheme == encoding.FP8_GROUPS or self.scale.numel() != 1:
                shape = groups if scheme == encoding.FP8_GROUPS else (rows, 1)
                checks.has_shape(f"{name}_scale", self.scale, shape)
        _is_given(f"{name}_block_scale", self.block_scale, device, scheme >= encoding.NVFP4_BLOCKS)
        if self.block_scale is not None:
            self._check_block_dtype(name, self.block_scale.dtype)
            shape = swizzled_shape(*groups) if self.encoding.swizzled else groups
            checks.has_shape(f"{name}_block_scale", self.block_scale, shape)
        return rows, width

    def decode(self, first: int, count: int) -> Tensor:
        """Those of its rows in fp32, as `Quantized.dequantize` gives them."""
        return decoding.dequantize(*self[:3], self.encoding, slice(first, first + count))

    def _check_block_dtype(self, name: str, dtype: torch.dtype) -> None:
        """The binding cannot name e8m0, so both take any other byte but NVFP4's for it."""
        agrees = (dtype == torch.float8_e4m3fn) == (self._block_dtype == torch.float8_e4m3fn)
        if dtype != torch.uint8 and not (agrees and dtype.itemsize == 1):
            raise ValueError(f"{name}_block_scale must have dtype {self._block_dtype}, not {dtype}")

    @property
    def _block_dtype(self) -> torch.dtype:
        is_nvfp4 = self.encoding.scheme == encoding.NVFP4_BLOCKS
        return torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu


def _is_given(name: str, tensor: Tensor | None, device: torch.device, is_needed: bool) -> None:
    if (tensor is not None) != is_needed:
        raise ValueError(f"{name} must be {'a tensor' if is_needed else 'None'} in this format")
    checks.has_device(name, tensor, device)
