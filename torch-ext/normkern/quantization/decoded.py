"""What a model gets when it reads a quantised layer's `weight`.

Models cast their inputs to `weight.dtype`, some multiply by the weight themselves, and some write
to it. The bare codes would give them a wrong dtype, and values without their scales.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.private import OpOverload, tree_leaves, tree_map_only
from ..ops.linear.operators import decode_weight
from ..ops.linear.weights import DTYPES
from .recipes import Recipe
from .weight import Weight


class Source(NamedTuple):
    """The codes behind a weight and its views."""

    recipe: Recipe
    weight: Weight
    shape: tuple[int, ...]

    def decode(self, dtype: torch.dtype) -> Tensor:
        bits, rows = self.recipe.format._pack()[1], self.shape[0]
        written = DTYPES.get(dtype, DTYPES[torch.float32])
        return decode_weight(*self.weight, bits, 0, rows, written).to(dtype)

    def overwrite(self, values: Tensor) -> None:
        """In place, so that views and captured CUDA graphs follow."""
        for old, new in zip(self.weight, self.recipe.encode_changed(values, self.weight)):
            if old is not None and new is not None:
                old.copy_(new)


class DecodedWeight(Tensor):
    """A tensor with no memory of its own. An op that needs its values decodes them.

    An op that writes to it, or to a view of it, quantises the whole weight again.
    """

    source: Source
    # Serves `weight.data = values`, and returns the new source. Views have none.
    replace: Callable[[Tensor], Source] | None

    def __new__(
        cls, outline: Tensor, source: Source, replace: Callable[[Tensor], Source] | None = None
    ) -> DecodedWeight:
        # Autograd cannot make a tensor of inference mode the view of an ordinary one.
        with torch.inference_mode(False):
            self = private.tensor_without_storage(cls, outline, source.weight.codes.device)
        self.source, self.replace = source, replace
        return self

    def decoded(self) -> Tensor:
        return self._part_of(self.source.decode(self.dtype))

    def is_whole(self) -> bool:
        return self.shape == self.source.shape and self.is_contiguous()

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False  # A write to it would be lost without a word.
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight({self.decoded()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.decoded()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif self.replace is None:
            raise RuntimeError("a view of a quantised weight cannot be given other data")
        else:
            self.source = self.replace(value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, arguments = kwargs or {}, private.schema_of(op).arguments
        # Inference mode sends ops such as `to` and `reshape` here, which may or may not copy.
        if op.is_view and (results := op.decompose(*args, **kwargs)) is not NotImplemented:
            return results
        if op.is_view and isinstance(args[0], cls):
            return _views(op, args[0], args[1:], kwargs)
        given = {**dict(zip((each.name for each in arguments), args)), **kwargs}
        written = tree_leaves([given.get(each.name) for each in arguments if each.is_write])
        if targets := [tensor for tensor in written if isinstance(tensor, cls)]:
            return _write(op, targets, args, kwargs)
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return op(*args, **kwargs)


def _views(op: OpOverload, weight: DecodedWeight, args: Any, kwargs: dict[str, Any]) -> Any:
    """They decode nothing, so `weight.data.dtype` is as cheap as `weight.dtype`."""
    whole = torch.empty(weight.source.shape, dtype=weight.dtype, device="meta")

    def view(outline: Tensor) -> Tensor:
        if outline.dtype != weight.dtype:
            raise RuntimeError("a quantised weight cannot be viewed as another dtype. Clone it.")
        return DecodedWeight(outline, weight.source)

    return tree_map_only(Tensor, view, op(weight._part_of(whole), *args, **kwargs))


def _write(op: OpOverload, targets: list[DecodedWeight], args: Any, kwargs: Any) -> Any:
    """It works in fp32, so that the values are rounded only to their codes."""
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError("a quantised weight cannot change its shape or its storage")
    # Each read of `layer.weight` has its own source, so the codes tell which weight it is.
    sources = {id(each.source.weight.codes): each.source for each in targets}
    wholes = {key: source.decode(torch.float32) for key, source in sources.items()}
    parts = {id(each): each._part_of(wholes[id(each.source.weight.codes)]) for each in targets}
    originals = {id(parts[id(each)]): each for each in targets}

    def plain(weight: DecodedWeight) -> Tensor:
        return parts[id(weight)] if id(weight) in parts else weight.decoded()

    args, kwargs = tree_map_only(DecodedWeight, plain, (args, kwargs))
    results = op(*args, **kwargs)
    for key, source in sources.items():
        source.overwrite(wholes[key])
    return tree_map_only(Tensor, lambda result: originals.get(id(result), result), results)
