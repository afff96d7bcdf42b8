"""The formats that producers quantise to. docs/numerics.md has their formulas.

Every scale, given or returned, multiplies on the way back.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _options
from ._options import Encoding
from ._reference.swizzle import round_up, swizzled_shape


class Buffer(NamedTuple):
    """One tensor of a result, before it is allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    column_major: bool = False


class Format:
    """An immutable value, built with keyword arguments."""

    def __new__(cls, *positional: object, **options: object) -> Any:
        if positional:
            raise TypeError(f"{cls.__name__} takes keyword arguments only")
        return object.__new__(cls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and all(map(_same, _values(self), _values(other)))

    def __hash__(self) -> int:
        return hash((type(self), *_values(self)))

    def _encoding(self) -> Encoding:
        raise NotImplementedError

    def _buffers(self, leading: tuple[int, ...], width: int) -> dict[str, Buffer]:
        """What a producer writes for rows of `width`, by the name of its field in `Quantized`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FP8(Format):
    """e4m3fn under fp32 scales: the given `scale`, one per `group_size` columns, or one per row.

    `power_of_two` rounds computed scales up to powers of two. Group scales lie in "column" order,
    as `torch._scaled_mm` wants them, or in "row" order. A `pad_rows_to` above 1 flattens the result
    to two dimensions and appends zeroed rows up to a multiple of it.
    """

    scale: Tensor | None = None
    group_size: int | None = None
    power_of_two: bool = False
    scale_layout: str = "column"
    pad_rows_to: int = 1

    def __post_init__(self) -> None:
        _check_given_scale(self.scale)
        if self.group_size not in (None, 64, 128):
            raise ValueError(f"group_size must be 64 or 128, not {self.group_size!r}")
        if self.scale is not None and (self.group_size is not None or self.power_of_two):
            raise ValueError("group_size and power_of_two do not apply to a given scale")
        if self.scale_layout not in ("column", "row"):
            raise ValueError(f"scale_layout must be 'column' or 'row', not {self.scale_layout!r}")
        if not isinstance(self.pad_rows_to, int) or self.pad_rows_to < 1:
            raise ValueError(f"pad_rows_to must be a positive integer, not {self.pad_rows_to!r}")

    def _encoding(self) -> Encoding:
        if self.scale is not None:
            return Encoding(_options.FP8_STATIC, given_scale=self.scale)
        scheme = _options.FP8_GROUPS if self.group_size else _options.FP8_ROWS
        return Encoding(scheme, group_size=self.group_size or 0, power_of_two=self.power_of_two)

    def _buffers(self, leading: tuple[int, ...], width: int) -> dict[str, Buffer]:
        if self.pad_rows_to > 1:
            leading = (round_up(math.prod(leading), self.pad_rows_to),)
        buffers = {"data": Buffer((*leading, width), torch.float8_e4m3fn)}
        if self.group_size:
            shape = (*leading, _count_blocks(width, self.group_size))
            buffers["scale"] = Buffer(shape, torch.float32, self.scale_layout == "column")
        elif self.scale is None:
            buffers["scale"] = Buffer((*leading, 1), torch.float32)
        return buffers


@dataclass(frozen=True, eq=False)
class NVFP4(Format):
    """E2M1 with an e4m3fn scale per 16 columns, under `scale` or each row's `amax / divisor`.

    `scale` is the reciprocal of what vLLM and FlashInfer call the global scale. `swizzled` lays
    the block scales out in the 128 x 4 tiles that Blackwell's GEMMs read.
    """

    scale: Tensor | None = None
    divisor: float = 2688.0
    swizzled: bool = False

    def __post_init__(self) -> None:
        _check_given_scale(self.scale)
        if not 1.0 <= self.divisor < 1e38:
            raise ValueError(f"divisor must be finite and at least 1, not {self.divisor!r}")

    def _encoding(self) -> Encoding:
        return Encoding(
            _options.NVFP4_BLOCKS, self.scale, divisor=float(self.divisor), swizzled=self.swizzled
        )

    def _buffers(self, leading: tuple[int, ...], width: int) -> dict[str, Buffer]:
        buffers = {
            "data": Buffer((*leading, width // 2), torch.uint8),
            "block_scale": _block_scales(leading, width, 16, torch.float8_e4m3fn, self.swizzled),
        }
        if self.scale is None:
            buffers["scale"] = Buffer((*leading, 1), torch.float32)
        return buffers


@dataclass(frozen=True, eq=False)
class MXFP8(Format):
    """e4m3fn with a power-of-two scale per 32 columns. `swizzled` is as in `NVFP4`."""

    swizzled: bool = False

    def _encoding(self) -> Encoding:
        return Encoding(_options.MXFP8_BLOCKS, swizzled=self.swizzled)

    def _buffers(self, leading: tuple[int, ...], width: int) -> dict[str, Buffer]:
        return {
            "data": Buffer((*leading, width), torch.float8_e4m3fn),
            "block_scale": _block_scales(leading, width, 32, torch.float8_e8m0fnu, self.swizzled),
        }


@dataclass(frozen=True, eq=False)
class MXFP4(Format):
    """E2M1 with a power-of-two scale per 32 columns. `swizzled` is as in `NVFP4`."""

    swizzled: bool = False

    def _encoding(self) -> Encoding:
        return Encoding(_options.MXFP4_BLOCKS, swizzled=self.swizzled)

    def _buffers(self, leading: tuple[int, ...], width: int) -> dict[str, Buffer]:
        return {
            "data": Buffer((*leading, width // 2), torch.uint8),
            "block_scale": _block_scales(leading, width, 32, torch.float8_e8m0fnu, self.swizzled),
        }


def _values(format: Any) -> list[object]:
    return [getattr(format, field.name) for field in fields(format)]


def _same(a: object, b: object) -> bool:
    # Comparing scales by value would wait for the GPU, and their values may change.
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b


def _check_given_scale(scale: object) -> None:
    if isinstance(scale, (int, float)):
        raise ValueError("scale must be a float32 tensor on the input's device, not a number")
    if isinstance(scale, Tensor) and (scale.dtype != torch.float32 or scale.numel() != 1):
        raise ValueError(
            f"scale must hold one float32 element, not {scale.dtype} of shape {list(scale.shape)}"
        )


def _count_blocks(width: int, block: int) -> int:
    if width % block != 0:
        raise ValueError(f"input has width {width}, but the format needs a multiple of {block}")
    return width // block


def _block_scales(
    leading: tuple[int, ...], width: int, block: int, dtype: torch.dtype, swizzled: bool
) -> Buffer:
    blocks = _count_blocks(width, block)
    shape = swizzled_shape(math.prod(leading), blocks) if swizzled else (*leading, blocks)
    return Buffer(shape, dtype)
