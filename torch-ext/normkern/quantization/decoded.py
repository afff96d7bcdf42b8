"""What a model gets when it reads a quantised layer's `weight`.

Models cast their inputs to `weight.dtype`, and some multiply by the weight themselves. The bare
codes would give them a wrong dtype, and values without their scales.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.private import OpOverload, tree_leaves, tree_map_only
from ..quantized import Quantized


def decoded_weight(weight: Quantized, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():  # A compiler itself drops the work if no value is used.
        return weight.dequantize(dtype)
    outline = torch.empty(shape, dtype=dtype, device="meta")
    return DecodedWeight(outline, weight.data.device, partial(weight.dequantize, dtype))


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a quantised weight cannot be changed. Change the 16-bit model, for instance by merging an "
        "adapter, and call quantize_model after that. An adapter also works without being merged."
    )


class DecodedWeight(Tensor):
    """A read-only tensor with no memory of its own. Each op that needs its values decodes them."""

    decode: Callable[[], Tensor]

    def __new__(
        cls, outline: Tensor, device: torch.device, decode: Callable[[], Tensor]
    ) -> DecodedWeight:
        self = private.tensor_without_storage(cls, outline, device)
        self.decode = decode
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight({self.decode()})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            refuse_write()
        super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, arguments = kwargs or {}, private.schema_of(op).arguments
        given = {**dict(zip((each.name for each in arguments), args)), **kwargs}
        written = [given.get(each.name) for each in arguments if each.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight.decode(), (args, kwargs))
        result = op(*args, **kwargs)
        return (
            tree_map_only(Tensor, partial(_guard_view, args[0]), result) if op.is_view else result
        )


def _guard_view(source: Tensor, result: Tensor) -> Tensor:
    """A write to a view, as in `weight.data += delta`, would otherwise be lost without a word."""
    if private.is_alias_of(result, source):
        return DecodedWeight(result, result.device, lambda: result)
    return result
