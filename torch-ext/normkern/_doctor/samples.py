"""The inputs of the checks: few, but one for each way in which a kernel lays out a row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import FP8, MXFP4, MXFP8, NVFP4, Format

LARGEST_BLOCK = 128
FIELDS = ("data", "scale", "block_scale")
EVERY_GATE_OPTION: dict[str, Any] = {"gate": "even", "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
_STATIC_SCALE = 0.02  # Small enough for the largest values to saturate.


class Sample(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype
    offset: int = 0  # Elements before each row, which take it off its alignment.

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.rows} x {self.width} {dtype}{', misaligned' if self.offset else ''}"


SAMPLES = (
    *(
        Sample(rows, width, dtype, offset)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for rows, width, offset in ((3, 7168, 0), (131, 128, 0), (7, 1001, 0), (5, 2048, 1))
    ),
    Sample(300, 4096, torch.bfloat16),  # Fills a GPU, which changes the launch plan.
    Sample(2, 40_960, torch.bfloat16),  # Split over a cluster, where there are clusters.
    Sample(2, 300_032, torch.bfloat16),  # Too wide for registers, so read twice.
    Sample(2, 300_007, torch.float16),
)


class Inputs(NamedTuple):
    sample: Sample
    x: Tensor
    other: Tensor  # The residual, the gate or the factor `up`.
    weight: Tensor
    bias: Tensor
    gradient: Tensor

    @classmethod
    def draw(cls, sample: Sample, device: torch.device) -> Inputs:
        generator = torch.Generator().manual_seed(0)  # Our own, to leave the user's alone.

        def normal(*leading: int) -> Tensor:
            shape = (*leading, sample.offset + sample.width)
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return values.to(sample.dtype).to(device)[..., sample.offset :]

        rows = sample.rows
        return cls(sample, normal(rows), normal(rows), normal(), normal(), normal(rows))

    def on_cpu(self) -> Inputs:
        return Inputs(self.sample, *(tensor.cpu() for tensor in self[1:]))


def formats_for(rows: Tensor) -> dict[str, Format]:
    """The formats that can hold `rows`."""
    scale = static_scale(rows)
    formats: dict[str, Format] = {"static FP8": FP8(scale=scale), "FP8 per row": FP8()}
    if rows.shape[-1] % LARGEST_BLOCK == 0:
        formats |= {
            "FP8 per 128": FP8(group_size=128, pad_rows_to=4),
            "FP8 per 64": FP8(group_size=64, power_of_two=True, scale_layout="row"),
            "NVFP4": NVFP4(),
            "static, swizzled NVFP4": NVFP4(scale=scale, swizzled=True),
            "swizzled MXFP8": MXFP8(swizzled=True),
            "MXFP4": MXFP4(),
        }
    return formats


def static_scale(beside: Tensor) -> Tensor:
    return beside.new_full((1,), _STATIC_SCALE, dtype=torch.float32)
