"""The quantised formats in plain PyTorch: the eager peer, and a decoder independent of normkern."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E8M0_BIAS = 127
TINY = 1e-30


class Packed(NamedTuple):
    """The fields of `normkern.Quantized` that hold the values."""

    data: Tensor
    scale: Tensor | None = None
    block_scale: Tensor | None = None


@dataclass(frozen=True)
class Format:
    kind: Literal["fp8", "nvfp4", "mxfp8", "mxfp4"]
    static: bool = False
    group: int | None = None
    power_of_two: bool = False
    swizzled: bool = False

    def __str__(self) -> str:
        options = {
            "static": self.static,
            "row": self.per_row,
            f"g{self.group}": self.group,
            "pow2": self.power_of_two,
            "swz": self.swizzled,
        }
        return "-".join([self.kind, *(word for word, chosen in options.items() if chosen)])

    @property
    def bits(self) -> int:
        return 4 if self.kind.endswith("4") else 8

    @property
    def block(self) -> int:
        """How many elements share a one-byte scale; 0 if there is none."""
        return {"fp8": 0, "nvfp4": 16, "mxfp8": 32, "mxfp4": 32}[self.kind]

    @property
    def per_row(self) -> bool:
        return self.kind in ("fp8", "nvfp4") and not self.static and not self.group

    @property
    def largest(self) -> float:
        """The largest value under an fp32 scale of one."""
        return E4M3_MAX * E2M1_MAX if self.kind == "nvfp4" else E4M3_MAX

    def row_bytes(self, width: int) -> int:
        scales = width // self.group if self.group else int(self.per_row)
        return width * self.bits // 8 + 4 * scales + (width // self.block if self.block else 0)

    def for_normkern(self, static_scale: Tensor) -> Any:
        scale = static_scale if self.static else None
        if self.kind == "fp8":
            return nk.FP8(scale=scale, group_size=self.group, power_of_two=self.power_of_two)
        if self.kind == "nvfp4":
            return nk.NVFP4(scale=scale, swizzled=self.swizzled)
        return (nk.MXFP8 if self.kind == "mxfp8" else nk.MXFP4)(swizzled=self.swizzled)

    def encode(self, rows: Tensor, static_scale: Tensor) -> Packed:
        values = rows.float()
        scale = block_scale = None
        if self.static:
            scale = static_scale
            values = values / scale
        elif self.per_row or self.group:
            scale = _amax(values, self.group or values.shape[-1]) / self.largest
            if self.power_of_two:
                scale = scale.log2().ceil().exp2()
            values = _rescale(values, 1 / scale)
        if self.block:
            block_scale = self._encode_block_scale(_amax(values, self.block))
            values = _rescale(values, 1 / self._decode_block_scale(block_scale).clamp_min(TINY))
            if self.swizzled:
                block_scale = _swizzle(block_scale)
        return Packed(_to_e2m1(values) if self.bits == 4 else _to_e4m3(values), scale, block_scale)

    def decode(self, packed: Packed, shape: tuple[int, ...]) -> Tensor:
        values = _from_e2m1(packed.data) if self.bits == 4 else packed.data.float()
        if packed.block_scale is not None:
            codes = packed.block_scale.view(torch.uint8)
            if self.swizzled:
                codes = _unswizzle(codes, shape[0], shape[1] // self.block)
            values = _rescale(values, self._decode_block_scale(codes))
        if packed.scale is not None:
            values = _rescale(values, packed.scale)
        return values

    def _encode_block_scale(self, amax: Tensor) -> Tensor:
        scale = amax / (E2M1_MAX if self.bits == 4 else E4M3_MAX)
        if self.kind == "nvfp4":
            return _to_e4m3(scale).view(torch.uint8)
        return (scale.log2().ceil() + E8M0_BIAS).to(torch.uint8)

    def _decode_block_scale(self, codes: Tensor) -> Tensor:
        if self.kind == "nvfp4":
            return codes.view(torch.float8_e4m3fn).float()
        return (codes.float() - E8M0_BIAS).exp2()


def _amax(values: Tensor, block: int) -> Tensor:
    return values.unflatten(-1, (-1, block)).abs().amax(-1).clamp_min(TINY)


def _rescale(values: Tensor, factors: Tensor) -> Tensor:
    """Each row's equal blocks, one for each of its factors, multiplied by them."""
    return (values.unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)


def _to_e4m3(values: Tensor) -> Tensor:
    # The conversion alone would turn overflow into NaN.
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def _to_e2m1(values: Tensor) -> Tensor:
    size = values.abs()
    # The code is a concave function of the magnitude, in three straight pieces.
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).clamp_max(7).round()
    codes = torch.where(values < 0, codes + 8, codes)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def _from_e2m1(data: Tensor) -> Tensor:
    magnitudes = torch.tensor(E2M1_VALUES, device=data.device)
    codes = torch.stack([data % 16, data // 16], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _swizzle(codes: Tensor) -> Tensor:
    """Block scales in the tiles of 128 rows by 4 columns that Blackwell's GEMMs read."""
    padded = F.pad(codes, (0, -codes.shape[1] % 4, 0, -codes.shape[0] % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).transpose(1, 3).flatten()


def _unswizzle(codes: Tensor, rows: int, columns: int) -> Tensor:
    tiles = codes.view(-1, (columns + 3) // 4, 32, 4, 4).transpose(1, 3)
    return tiles.flatten(3).flatten(0, 2)[:rows, :columns]
