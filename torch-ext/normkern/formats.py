"""The formats that producers quantise to. docs/numerics.md has their formulas.

Every scale, given or returned, multiplies on the way back.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ._codes import encoding
from ._codes.buffers import Buffer
from ._codes.encoding import Packed
from ._dispatch import checks

__all__ = ["FP8", "MXFP4", "MXFP8", "NVFP4", "Buffer", "Format"]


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

    def _pack(self) -> Packed:
        """The last arguments of a producer's operator."""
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

    def _pack(self) -> Packed:
        bits = self.pad_rows_to << encoding.PADDING_SHIFT | encoding.POWER_OF_TWO * bool(
            self.power_of_two
        )
        if self.group_size:
            bits |= encoding.FP8_GROUPS | int(self.group_size) << encoding.GROUP_SHIFT
            bits |= encoding.COLUMN_MAJOR * (self.scale_layout == "column")
        else:
            bits |= encoding.FP8_ROWS if self.scale is None else encoding.FP8_STATIC
        return self.scale, bits, 1.0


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
        checks.number("divisor", self.divisor)
        if not 1.0 <= self.divisor < 1e38:
            raise ValueError(f"divisor must be finite and at least 1, not {self.divisor!r}")

    def _pack(self) -> Packed:
        return self.scale, _blocks(encoding.NVFP4_BLOCKS, 16, self.swizzled), float(self.divisor)


@dataclass(frozen=True, eq=False)
class MXFP8(Format):
    """e4m3fn with a power-of-two scale per 32 columns. `swizzled` is as in `NVFP4`."""

    swizzled: bool = False

    def _pack(self) -> Packed:
        return None, _blocks(encoding.MXFP8_BLOCKS, 32, self.swizzled), 1.0


@dataclass(frozen=True, eq=False)
class MXFP4(Format):
    """E2M1 with a power-of-two scale per 32 columns. `swizzled` is as in `NVFP4`."""

    swizzled: bool = False

    def _pack(self) -> Packed:
        return None, _blocks(encoding.MXFP4_BLOCKS, 32, self.swizzled), 1.0


def _blocks(scheme: int, width: int, swizzled: bool) -> int:
    return scheme | width << encoding.GROUP_SHIFT | encoding.SWIZZLED * bool(swizzled)


def _values(format: Any) -> list[object]:
    return [getattr(format, field.name) for field in fields(format)]


def _same(a: object, b: object) -> bool:
    # Comparing scales by value would wait for the GPU, and their values may change.
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b


def _check_given_scale(scale: object) -> None:
    if isinstance(scale, (int, float)):
        raise ValueError("scale must be a float32 tensor on the input's device, not a number")
    checks.optional("scale", scale)
    if isinstance(scale, Tensor) and (scale.dtype != torch.float32 or scale.numel() != 1):
        raise ValueError(
            f"scale must hold one float32 element, not {scale.dtype} of shape {list(scale.shape)}"
        )
