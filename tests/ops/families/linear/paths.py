"""The calls that take each path of the product. linear/plan.h and linear/matmul.cu choose it."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

import torch

import normkern as nk
from ops.support.placement import DENSE, Layout, place
from ops.support.quantized import quantized_on
from ops.support.tensors import BF16, FP16, FP32

CODES = "codes"  # In place of a dtype, for an input in `FP8()`.
FEW_TOKENS, MANY_TOKENS = 100, 600  # On either side of where PyTorch's matmul takes over.


class Path(NamedTuple):
    tokens: int
    plan: str = "default plan"
    layout: Layout = DENSE  # The input's.


# One multiprocessor makes 70 weight rows many, and leaves few warps to share a row.
PATHS = {
    "one tile of rows": Path(3, "few-rows plan"),
    "one tile for many tokens": Path(17, "few-rows plan"),
    "two tiles of rows": Path(8, "many-rows plan"),
    "two tiles of tokens": Path(9, "many-rows plan"),
    "four tiles of tokens": Path(57, "many-rows plan"),
    "staged, in parts": Path(170, "GB10's plan"),
    "staged, whole rows": Path(201, "plan without clusters"),
    "misaligned": Path(9, layout=Layout(1)),
    "matmul": Path(MANY_TOKENS),
}
INPUT_KINDS = {"bf16": BF16, "fp16": FP16, "fp32": FP32, CODES: CODES}


def as_input(values, kind, device, layout=DENSE):
    """Values on the CPU as an input of that kind, among guard cells that read as NaN."""
    if kind != CODES:
        return place(values.to(kind).to(device), layout)
    return in_layout(quantized_on(device, nk.quantize(values.float(), nk.FP8())), layout)


def small_integers(shape, kind, device, layout=DENSE):
    values = torch.randint(-4, 5, shape).float()
    if kind != CODES:
        return as_input(values, kind, device, layout)
    scale = 2.0 ** torch.randint(-1, 2, (*shape[:-1], 1))
    rows = nk.Quantized(nk.FP8(), values.to(torch.float8_e4m3fn), scale)
    return in_layout(quantized_on(device, rows), layout)


def in_layout(rows, layout):
    data = place(rows.data.view(torch.uint8), layout).view(rows.data.dtype)
    return nk.Quantized(rows.format, data, place(rows.scale, layout))


def describe(arguments):
    """All that chooses a call's path, but for the launch plan."""
    x, weight = arguments["input"].data, arguments["weight"]
    offsets = [tensor.data_ptr() % 16 for tensor in (x, weight.data)]
    return (
        f"[{math.prod(x.shape[:-1])} tokens of {x.dtype}, N={len(weight.data)}, K={x.shape[-1]}, "
        f"{weight.format}; input and weight have strides {x.stride()} and "
        f"{weight.data.stride()}, and start {offsets} bytes into a vector]"
    )


class Failures:
    """Lets a sweep go on after a wrong result, so that one run shows which paths are wrong."""

    SHOWN = 8

    def __init__(self):
        self._messages, self._checked = [], 0

    @contextlib.contextmanager
    def noted(self):
        self._checked += 1
        try:
            yield
        except AssertionError as failure:
            self._messages.append(str(failure))

    def assert_none(self):
        __tracebackhide__ = True
        assert self._checked
        if self._messages:
            heading = f"{len(self._messages)} of {self._checked} calls failed"
            raise AssertionError("\n".join([heading, *self._messages[: self.SHOWN]]))
