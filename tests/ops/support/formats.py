"""The quantised formats that the tests sweep, and the widths that each takes."""

from __future__ import annotations

import dataclasses
import math

import torch

import normkern as nk

from .shapes import WIDTHS

FORMATS = {
    "fp8-static": nk.FP8(scale=torch.tensor([0.03])),
    "fp8-rows": nk.FP8(),
    "fp8-groups": nk.FP8(group_size=128),
    "fp8-groups-pow2": nk.FP8(group_size=64, power_of_two=True, scale_layout="row"),
    "nvfp4": nk.NVFP4(),
    "nvfp4-static": nk.NVFP4(scale=torch.tensor([0.011])),
    "mxfp8": nk.MXFP8(),
    "mxfp4": nk.MXFP4(),
}
SWIZZLED_FORMATS = {
    "nvfp4-swizzled": nk.NVFP4(swizzled=True),
    "mxfp8-swizzled": nk.MXFP8(swizzled=True),
    "mxfp4-swizzled": nk.MXFP4(swizzled=True),
}
ROW_PADDED_FORMATS = {
    "fp8-static-padded": nk.FP8(scale=torch.tensor([0.03]), pad_rows_to=4),
    "fp8-rows-padded": nk.FP8(power_of_two=True, pad_rows_to=4),
    "fp8-groups-padded": nk.FP8(group_size=128, pad_rows_to=4),
    "fp8-row-major-padded": nk.FP8(group_size=64, scale_layout="row", pad_rows_to=16),
}
ALL_FORMATS = {**FORMATS, **SWIZZLED_FORMATS, **ROW_PADDED_FORMATS}


def format_on(device, format):
    if getattr(format, "scale", None) is None:
        return format
    return dataclasses.replace(format, scale=format.scale.to(device, non_blocking=True, copy=True))


def width_step(format):
    """The widths that a format takes are the multiples of this."""
    if isinstance(format, nk.FP8):
        return format.group_size or 1
    return 16 if isinstance(format, nk.NVFP4) else 32


def widths_for(format, widths=WIDTHS):
    step = width_step(format)
    return sorted({math.ceil(width / step) * step for width in widths})
