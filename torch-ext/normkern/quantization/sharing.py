"""Lets the layers that read one tensor share its codes, as those of Q, K and V do.

Only a patched forward offers a tensor: one that it has just computed, and that nothing else can
reach or write to. The offer is an attribute of the tensor, and so ends with it.

PyTorch's private names: the current stream's handle, in a tenth of the time of the public call.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..ops.quantize.operators import encode
from ..quantized import Quantized

# The data, scale and block scale; the dtype of the rows that they were made from; and a list in
# which the first reader leaves what PyTorch's product takes, or None if a compiler may be tracing.
# A class would cost a Python call to build.
Codes = tuple[Tensor, Optional[Tensor], Optional[Tensor], torch.dtype, Optional[list[Quantized]]]

_OFFER = "_normkern_codes"
_NONE: Any = None, None, None
_internals: Any = torch._C


class _Offer(tuple[Any, ...]):
    """A copy offers nothing. Autograd may save the rows, and a hook may write them to a file."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # `torch.load` builds this with `weights_only` too.


def offer(
    rows: Tensor, bits: int, codes: Codes | None, owner: object, holds: Callable[[Any], Any]
) -> None:
    """`bits` is the format's encoding. Without `codes`, the first reader makes them.

    The offer lapses once `holds(owner)` finds that other code may have reached the rows.
    """
    stream = rows.is_cuda and _internals._cuda_getCurrentRawStream(rows.get_device())
    # Autograd may save the rows, and they must not keep the model alive.
    rows.__dict__[_OFFER] = _Offer(({(bits, stream): codes}, weakref.ref(owner), holds))


def codes_of(rows: Tensor, bits: int, divisor: float) -> Codes:
    is_traced = is_dynamo_compiling()
    offered, owner, holds = _NONE if is_traced else rows.__dict__.get(_OFFER) or _NONE
    if offered is None or not holds(owner()):
        data, scale, block_scale = encode(rows, None, bits, divisor)
        return data, scale, block_scale, rows.dtype, None if is_traced else []
    # The model orders its streams around the rows. It knows nothing of their codes.
    key = bits, rows.is_cuda and _internals._cuda_getCurrentRawStream(rows.get_device())
    codes = offered.get(key)
    if codes is None:
        codes = offered[key] = (*encode(rows, None, bits, divisor), rows.dtype, [])
    return codes
