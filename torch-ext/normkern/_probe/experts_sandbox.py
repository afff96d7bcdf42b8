"""Confines the forward of a mixture of experts to routing, products and a gate.

Such code has to branch on its index, and to sort and count it. It may do none of that with a
value, and it may not limit how many tokens an expert takes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

from torch import Tensor

from .isolation import Unrelated
from .sandbox import Sandbox, SlicingSandbox, name_of, tensors_in
from .sizes import Count

_PRODUCTS = "linear matmul mm bmm addmm einsum grouped_mm grouped_mm_fallback t T mT"
_MOVES = "index_add index_copy index_select index_put gather scatter scatter_add masked_fill where"
_NEW = "zeros new_zeros arange"
# transformers counts in floats on the CPU, and asks whether the weights suit `grouped_mm`.
_OTHERS = "histc cumsum clamp clip data_ptr requires_grad set_grad_enabled"
_COMPARISONS = "eq ne lt le gt ge greater less clamp clip"
_SORTING = "one_hot nonzero sort argsort unique bincount floordiv floor_divide mod remainder"
_BRANCHING = "and or invert any all long int bool index item tolist iter"
_OF_INDICES = frozenset(f"{_COMPARISONS} {_SORTING} {_BRANCHING}".split())


class RoutingSandbox(Sandbox):
    """`limits` has the bounds of each clamp of values, so that none can hide beyond the samples."""

    allowed = SlicingSandbox.allowed | frozenset(f"{_PRODUCTS} {_MOVES} {_NEW} {_OTHERS}".split())
    leading_size = Count

    def __init__(self, experts: int) -> None:
        super().__init__(row_rank=1)
        self._experts = experts
        self.limits: set[float] = set()

    def is_leading(self, tensor: Tensor, dim: int) -> bool:
        return dim == 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self.check(name, args, kwargs)
        return self._size(*args, **kwargs) if name in ("shape", "size") else func(*args, **kwargs)

    def check(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = [*args, *kwargs.values()]
        has_values = any(tensor.is_floating_point() for tensor in tensors_in(given))
        if has_values or name not in _OF_INDICES:
            super().check(name, args, kwargs)
        numbers = [abs(value) for value in given if type(value) in (int, float)]
        if name in ("clamp", "clip") and has_values:
            if len(tensors_in(given)) > 1:
                raise Unrelated("it clamps to bounds that are tensors")
            self.limits.update(float(bound) for bound in numbers if bound != math.inf)
        elif (name in _COMPARISONS.split() and max(numbers, default=0) > self._experts) or (
            name == "getitem" and _could_cut_more(*args)
        ):
            raise Unrelated("it may limit the tokens that an expert takes")


class TrustingSandbox(Sandbox):
    """For code that has passed the other one. On a GPU, transformers picks a path by the sizes."""

    def __init__(self) -> None:
        super().__init__(row_rank=1)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def _could_cut_more(tensor: Tensor, index: Any) -> bool:
    """Whether a slice has a bound that lies outside this tensor, but not outside a larger one."""
    items = [i for i in (index if isinstance(index, tuple) else [index]) if i is not None]
    if any(item is ... for item in items):
        place = [item is ... for item in items].index(True)
        items[place : place + 1] = [None] * (tensor.dim() - len(items) + 1)
    return any(
        type(bound) is int and abs(bound) > size
        for item, size in zip(items, tensor.shape)
        if isinstance(item, slice)
        for bound in (item.start, item.stop)
    )
