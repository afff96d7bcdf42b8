"""A quantised matrix, or a stack of them, in the layouts of the tools that write checkpoints.

Each tool adds its own endings to the name that the 16-bit weight would have:

                        codes     scales          NVFP4's global scale
    compressed-tensors  _packed   _scale          _global_scale, which divides
    ModelOpt                      _scale          _scale_2
    transformers' fp8             _scale_inv, which multiplies
    gpt-oss             _blocks   _scales
    our Linear layer              _block_scale    _scale
    our experts         _codes    _block_scale    _scale

FP8 codes have no ending, except in our experts, which hold all codes and block scales as bytes.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._codes.buffers import E8M0
from ..._codes.decoding import decode_e8m0
from ...formats import FP8, MXFP4, MXFP8, NVFP4
from ...quantized import Quantized
from .files import Files
from .schemes import TENSOR, Block, Schemes

FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
_POWER_DTYPES = ("U8", "F8_E8M0")
_PACKED = re.compile(r"_(packed|blocks|codes)$")
_SCALES = ("_block_scale", "_scale", "_scale_inv", "_scales")
_GLOBAL_SCALES = ("_global_scale", "_scale_2", "_scale")
# Inputs are scaled as they come and the KV cache keeps the model's dtype, so these are not needed.
UNNEEDED = re.compile(
    r"\.((input|output|activation|[qkv]|kv|prob)_(global_scale|scale|zero_point)"
    r"|[kv]_bias|weight_shape|\w*amax)$"
)


class Stored:
    """`keys` are all the tensors that belong to it. With `has_powers` its scales are in e8m0."""

    def __init__(self, files: Files, name: str, codes: str, schemes: Schemes) -> None:
        self.files, self.name, self.codes, self.schemes = files, name, codes, schemes
        header = files.headers[codes]
        if header.dtype not in ("F8_E4M3", "U8") or len(header.shape) < 2:
            kind = "an integer format" if header.dtype.startswith("I") else "a format"
            raise ValueError(f"{codes} is {header}, {kind} that normkern has no kernel for")
        self.keys = [codes]
        self.scale = self._take(_SCALES)
        scale = files.headers[self.scale]
        self.has_four_bits = header.dtype == "U8"
        self.has_powers = scale.dtype in _POWER_DTYPES
        if codes.endswith("_codes"):
            bytes_in_block = header.shape[-1] // scale.shape[-1] if self.has_powers else None
            self.has_four_bits = bytes_in_block in (8, 16)  # NVFP4 and MXFP4
            self.has_powers = bytes_in_block in (16, 32)  # MXFP4 and MXFP8
        is_nvfp4 = self.has_four_bits and not self.has_powers
        self.global_scale = self._take(_GLOBAL_SCALES) if is_nvfp4 else None
        if (zero_point := f"{name}_zero_point") in files.headers:
            if files.read(zero_point).float().any():
                raise ValueError(f"{zero_point} is not zero, but normkern's formats are symmetric")
            self.keys.append(zero_point)

    @property
    def is_fp8_stack(self) -> bool:
        """Such a stack is stored as a model holds it, which may be transposed."""
        is_stack = len(self.files.headers[self.codes].shape) == 3
        return is_stack and self.codes == self.name and not (self.has_four_bits or self.has_powers)

    def _take(self, endings: Iterable[str]) -> str:
        keys = [self.name + ending for ending in endings if self.name + ending not in self.keys]
        for key in keys:
            if key in self.files.headers:
                self.keys.append(key)
                return key
        raise ValueError(f"the checkpoint lacks a scale for {self.codes}: {' or '.join(keys)}")

    def read(self, device: torch.device, layer: str, transpose: bool = False) -> Quantized:
        """Every row gets its own scales, unswizzled, so that rows can be split and joined.

        `layer` is the model's name for it. `transpose` is for a stack in FP8.
        """
        codes, scale = self.files.read(self.codes, device), self.files.read(self.scale, device)
        codes = codes.flatten(-2) if self.codes.endswith("_blocks") else codes
        codes = codes if self.has_four_bits else codes.view(torch.float8_e4m3fn)
        *rows, width = codes.shape
        width *= 2 if self.has_four_bits else 1
        if self.global_scale:
            block_scale = self._as_e4m3(self._for_blocks(scale, rows, width, 16))
            return Quantized(NVFP4(), codes, self._global(rows, device), block_scale)
        if self.has_four_bits or (self.has_powers and scale.shape == (*rows, width / 32)):
            block_scale = self._for_blocks(scale, rows, width, 32).view(E8M0)
            return Quantized(MXFP4() if self.has_four_bits else MXFP8(), codes, None, block_scale)
        scale = decode_e8m0(scale.view(torch.uint8)) if self.has_powers else scale.float()
        block, scale = self._as_grid(scale, codes.shape, layer)
        if transpose:
            codes, scale, block = codes.mT.contiguous(), scale.mT, (block[1], block[0])
        return _with_row_scales(codes, scale, block)

    def _for_blocks(self, scale: Tensor, rows: list[int], width: int, block: int) -> Tensor:
        if scale.shape != (*rows, width / block):
            raise self._misshapen(self.scale)
        return scale

    def _as_e4m3(self, scale: Tensor) -> Tensor:
        if scale.element_size() == 1:
            return scale.view(torch.float8_e4m3fn)
        narrow = scale.to(torch.float8_e4m3fn)
        if not torch.equal(narrow.to(scale.dtype), scale):
            raise ValueError(f"{self.scale} has values that NVFP4's float8 scales cannot hold")
        return narrow

    def _global(self, rows: list[int], device: torch.device) -> Tensor:
        assert self.global_scale
        scale = self.files.read(self.global_scale).float()
        if self.global_scale.endswith("_global_scale"):
            exact = torch.tensor(self.schemes.global_scales.get(self.name, math.nan))
            scale = torch.where(exact.reciprocal() == scale, exact, scale.reciprocal())
        if scale.numel() != 1 and scale.shape not in ((*rows[:-1],), (*rows, 1)):
            raise self._misshapen(self.global_scale)
        scale = scale.reshape(scale.shape + (1,) * (len(rows) + 1 - scale.dim()))
        return scale.to(device).expand(*rows, 1)

    def _as_grid(self, scale: Tensor, shape: torch.Size, layer: str) -> tuple[Block, Tensor]:
        """With one scale for each block of FP8 codes, in the last two dimensions."""
        own = self.schemes.of([self.name.removesuffix(".weight"), layer])
        # A config may know the layer by yet another name, so its other schemes are tried too.
        for block in (each.block for each in (own, *self.schemes.listed) if each.block):
            counts = [-(-size // (side or size)) for size, side in zip(shape[-2:], block)]
            grid = (*shape[:-2], *counts)
            if block == TENSOR and scale.numel() == 1:
                return block, scale.reshape(()).expand(grid)
            # Tools differ in their dimensions of size 1. In a stack those tell rows from columns.
            is_free = len(shape) == 2 or block == TENSOR
            if scale.shape == grid or (is_free and _squeezed(scale.shape) == _squeezed(grid)):
                return block, scale.reshape(grid)
        raise self._misshapen(self.scale)

    def _misshapen(self, key: str) -> ValueError:
        headers = self.files.headers
        return ValueError(
            f"{key} is {headers[key]}, a shape that does not fit {self.codes}, "
            f"which is {headers[self.codes]}"
        )


def find(files: Files, schemes: Schemes) -> dict[str, Stored]:
    """By the name that each would have in 16 bits."""
    found = {}
    for key, header in files.headers.items():
        name = _PACKED.sub("", key)
        if header.dtype not in FLOAT_DTYPES and (scale_of(name, files) or name != key):
            found[name] = Stored(files, name, key, schemes)
    _refuse_further_tensors(files, found)
    return found


def scale_of(key: str, files: Files) -> str | None:
    return next((key + ending for ending in _SCALES if key + ending in files.headers), None)


def _refuse_further_tensors(files: Files, found: dict[str, Stored]) -> None:
    """One that a quantised layer has, such as AWQ's `pre_quant_scale`, changes its result."""
    by_layer = defaultdict(set)
    for key in files.headers:
        by_layer[key.rpartition(".")[0]].add(key)
    for name, stored in found.items():
        layer, _, last = name.rpartition(".")
        if last == "weight":
            for key in by_layer[layer] - {*stored.keys, f"{layer}.bias"}:
                if not UNNEEDED.search(key):
                    raise ValueError(f"the checkpoint has {key}, which normkern cannot apply")


def _with_row_scales(codes: Tensor, grid: Tensor, block: Block) -> Quantized:
    """Unless 128 divides both a block and the width, its groups are too narrow for a layer."""
    (rows, width), (block_rows, block_width) = codes.shape[-2:], block
    scale = grid.repeat_interleave(block_rows or rows, -2)[..., :rows, :]
    if block_width is None or (block_width >= width and width % 128):
        return Quantized(FP8(), codes, scale)
    group = math.gcd(block_width, width, 128)
    scale = scale.repeat_interleave(block_width // group, -1)[..., : width // group]
    return Quantized(FP8(group_size=128, scale_layout="row"), codes, scale)


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]
