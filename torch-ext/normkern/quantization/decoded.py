"""What a model gets when it reads a quantised layer's `weight`.

Models cast their inputs to `weight.dtype`, some multiply by the weight themselves, and some write
to it. The bare codes would give them a wrong dtype, and values without their scales.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._dispatch import private
from .._dispatch.private import OpOverload, tree_leaves, tree_map_only
from ..ops.linear.operators import decode_weight
from ..ops.linear.weights import DTYPES
from .exported import ReadOnly
from .recipes import Recipe, recipe_called
from .weight import Weight

# A recipe's name and `weight_only`, and the whole weight's shape.
Kind = tuple[str, bool, tuple[int, ...]]

# The home of a graph's inputs and outputs, whose codes may be a copy of their module's.
_LOST = nn.Module(), "weight"
# Those that were read from a module and are still in use, by their ids. Views are not among them.
_attributes: WeakValueDictionary[int, DecodedWeight] = WeakValueDictionary()
# In a trace, this RuntimeError breaks the graph. The write is then tried again outside it.
_Unserved = NotImplementedError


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

    An op that writes to it, or to a view of it, quantises the whole weight again. A compiler
    traces that too, as writes to the codes and scales.
    """

    codes: Tensor
    scale: Tensor | None
    block_scale: Tensor | None
    kind: Kind
    # The module and the attribute that it was read from. While it is traced, it has none.
    home: tuple[nn.Module, str] | None = None
    is_view = False

    def __new__(cls, outline: Tensor, weight: Iterable[Any], kind: Kind) -> DecodedWeight:
        codes, scale, block_scale = weight
        # Autograd cannot make a tensor of inference mode the view of an ordinary one.
        with torch.inference_mode(False):
            self = private.tensor_without_storage(cls, outline, codes.device)
        self.codes, self.scale, self.block_scale, self.kind = codes, scale, block_scale, kind
        return self

    @classmethod
    def read(cls, module: nn.Module, name: str, source: Source, outline: Tensor) -> Tensor:
        """The attribute `name`, which has the layout and the dtype of `outline`."""
        if private.is_exporting():
            copy = source.decode(outline.dtype).as_strided(outline.shape, outline.stride())
            return copy if is_dynamo_compiling() else ReadOnly(copy)
        kind = source.recipe.name, source.recipe.weight_only, source.shape
        weight = cls(outline, tuple(source.weight), kind)
        weight.home = module, name
        if not is_compiling():
            _attributes[id(weight)] = weight
        return weight

    @property
    def source(self) -> Source:
        name, weight_only, shape = self.kind
        return Source(recipe_called(name, weight_only), self.weight, shape)

    @property
    def weight(self) -> Weight:
        return Weight(self.codes, self.scale, self.block_scale)

    def is_current(self) -> bool:
        """Whether its module still has these codes and scales."""
        if self.home is None:
            return True
        now = getattr(*self.home, None)
        return isinstance(now, DecodedWeight) and now.weight.addresses() == self.weight.addresses()

    def decoded(self) -> Tensor:
        return self._part_of(self.source.decode(self.dtype))

    def is_whole(self) -> bool:
        return self.shape == self.kind[2] and self.is_contiguous()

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
        elif self.home is None or self.is_view:
            raise RuntimeError("a view of a quantised weight cannot be given other data")
        elif not self._is_same_as(value):  # It is, at the end of `weight.data += values`.
            _require_current(self)
            with following(self.home[0]):
                setattr(*self.home, value)

    def _is_same_as(self, other: Any) -> bool:
        def layout(each: DecodedWeight) -> tuple[Any, ...]:
            return each.weight.addresses(), each.shape, each.stride(), each.storage_offset()

        return isinstance(other, DecodedWeight) and layout(other) == layout(self)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in Weight._fields if getattr(self, name) is not None]
        return names, (self.kind, self.dtype, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> DecodedWeight:
        kind, dtype, offset = context
        outline = torch.empty(kind[2], dtype=dtype, device="meta").as_strided(
            shape, strides, offset
        )
        weight = cls(outline, map(parts.get, Weight._fields), kind)
        weight.home = _LOST
        return weight

    @classmethod
    @private.without_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, arguments = kwargs or {}, private.schema_of(op).arguments
        # Inference mode sends ops such as `to` and `reshape` here, which may or may not copy.
        if op.is_view and (results := op.decompose(*args, **kwargs)) is not NotImplemented:
            return results
        if op.is_view and isinstance(args[0], DecodedWeight):
            return _views(op, args[0], args[1:], kwargs)
        given = {**dict(zip((each.name for each in arguments), args)), **kwargs}
        written = tree_leaves([given.get(each.name) for each in arguments if each.is_write])
        if targets := [tensor for tensor in written if isinstance(tensor, DecodedWeight)]:
            return _write(op, targets, args, kwargs)
        args, kwargs = tree_map_only(DecodedWeight, DecodedWeight.decoded, (args, kwargs))
        return op(*args, **kwargs)


@contextmanager
def following(module: nn.Module) -> Iterator[None]:
    """The weights that were read from `module` get the codes that it has after this block.

    A Parameter likewise stays the module's own after `.to` and after `.data = values`.
    """
    alive: list[Any] = [reference() for reference in _attributes.valuerefs()]
    read = [w for w in alive if w is not None and w.home[0] is module and w.is_current()]
    yield
    for weight in read:
        now = getattr(*weight.home)
        if now.is_meta == weight.is_meta:  # No tensor can cross that line.
            Tensor.data.__set__(weight, now)  # type: ignore[attr-defined]
            vars(weight).update(vars(now))


def _require_current(weight: DecodedWeight) -> None:
    if not weight.is_current():
        raise _Unserved(
            "a write to this tensor would not reach the quantised layer that it was read from, as "
            "after the weight has been replaced or moved. Read the layer's weight again."
        )


def _views(op: OpOverload, weight: DecodedWeight, args: Any, kwargs: dict[str, Any]) -> Any:
    """They decode nothing, so `weight.data.dtype` is as cheap as `weight.dtype`."""
    whole = torch.empty(weight.kind[2], dtype=weight.dtype, device="meta")

    def view(outline: Tensor) -> Tensor:
        if outline.dtype != weight.dtype:
            raise RuntimeError("a quantised weight cannot be viewed as another dtype. Clone it.")
        part = type(weight)(outline, weight.weight, weight.kind)
        part.home, part.is_view = weight.home, True
        return part

    return tree_map_only(Tensor, view, op(weight._part_of(whole), *args, **kwargs))


def _write(op: OpOverload, targets: list[DecodedWeight], args: Any, kwargs: Any) -> Any:
    """It works in fp32, so that the values are rounded only to their codes."""
    if torch.Tag.inplace_view in op.tags:
        raise _Unserved("a quantised weight cannot change its shape or its storage")
    for target in targets:
        _require_current(target)
    # Each read of `layer.weight` has its own source, so the codes tell which weight it is.
    sources = {id(each.codes): each.source for each in targets}
    wholes = {key: source.decode(torch.float32) for key, source in sources.items()}
    parts = {id(each): each._part_of(wholes[id(each.codes)]) for each in targets}
    originals = {id(parts[id(each)]): each for each in targets}

    def plain(weight: DecodedWeight) -> Tensor:
        return parts[id(weight)] if id(weight) in parts else weight.decoded()

    args, kwargs = tree_map_only(DecodedWeight, plain, (args, kwargs))
    results = op(*args, **kwargs)
    for key, source in sources.items():
        source.overwrite(wholes[key])
    return tree_map_only(Tensor, lambda result: originals.get(id(result), result), results)
