"""Lets the layers that read one tensor share its codes, as those of Q, K and V do.

Only a patched forward offers tensors, and only those that it has just computed. An offer ends with
that call, so no codes outlive it or reach a CUDA graph that is captured later.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._dispatch.private import version_and_address
from ..formats import Format
from ..ops.quantize.operators import quantize
from ..quantized import Quantized


class Offers:
    """Those of one call. Each stands while this object and its rows do."""

    def __init__(self) -> None:
        self._own: dict[int, _Offer] = {}

    def add(self, rows: Tensor, codes: Quantized | None) -> Tensor:
        """Returns the rows for the layers to read. Without `codes`, the first reader makes them."""
        # Their version tells whether the codes are still those of the rows.
        rows = _with_version(rows) if rows.is_inference() else rows
        key, offers = id(rows), weakref.ref(self)

        def withdraw(_: object) -> None:
            if (alive := offers()) is not None:
                alive._own.pop(key, None)

        self._own[key] = _standing[key] = _Offer(weakref.ref(rows, withdraw), codes)
        return rows


def _with_version(rows: Tensor) -> Tensor:
    """The same memory, in a tensor that counts writes, as those of inference mode do not."""
    with torch.inference_mode(False):
        counting = torch.empty(0, dtype=rows.dtype, device=rows.device)
        return counting.set_(
            rows.untyped_storage(), rows.storage_offset(), rows.shape, rows.stride()
        )


class _Offer:
    def __init__(self, rows: weakref.ref[Tensor], codes: Quantized | None) -> None:
        self.rows, self.codes, self.state = rows, codes, version_and_address(rows())


_standing: weakref.WeakValueDictionary[int, _Offer] = weakref.WeakValueDictionary()


def codes_of(rows: Tensor, format: Format, *, reader_has_hooks: bool) -> Quantized:
    if is_compiling():
        return quantize(rows, format)
    if reader_has_hooks:  # One might write through `.data`, which leaves the version as it is.
        _standing.pop(id(rows), None)
    offer = _standing.get(id(rows))
    if offer is None or offer.state != version_and_address(rows):
        return quantize(rows, format)
    codes = offer.codes
    if codes is None or (codes.format is not format and codes.format != format):
        codes = offer.codes = quantize(rows, format)
    return codes
