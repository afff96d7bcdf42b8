"""Lets the layers that read one tensor share its codes, as those of Q, K and V do.

Only a patched forward offers tensors, and only those that it has just computed. An offer ends with
that call, so no codes outlive it or reach a CUDA graph that is captured later.
"""

from __future__ import annotations

from weakref import WeakValueDictionary

from torch import Tensor
from torch.compiler import is_compiling

from ..formats import Format
from ..ops.quantize.operators import quantize
from ..quantized import Quantized


class Offer:
    """It stands while someone holds it. Without `codes`, the first reader makes them."""

    def __init__(self, rows: Tensor, codes: Quantized | None) -> None:
        self.rows, self.codes, self.version = rows, codes, rows._version
        _offers[id(rows)] = self


_offers: WeakValueDictionary[int, Offer] = WeakValueDictionary()


def codes_of(rows: Tensor, format: Format) -> Quantized:
    offer = None if is_compiling() else _offers.get(id(rows))
    if offer is None or offer.version != rows._version:
        return quantize(rows, format)
    codes = offer.codes
    if codes is None or (codes.format is not format and codes.format != format):
        codes = offer.codes = quantize(rows, format)
    return codes
