"""Confines the code under probe to the arithmetic that the kernels do.

Matching numbers are not enough: a clamp, a branch on the data or a rare dropout can hide from any
sample. Whatever is not listed here is refused before it runs, which also keeps a probe away from
random generators, collectives and other people's kernels.

It uses PyTorch's private names for a tensor's version and for whether it is a view.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .isolation import Skip, Unrelated
from .sizes import LeadingSize

_ARITHMETIC = "add sub mul div truediv pow neg square sqrt rsqrt reciprocal addcmul"
_STATISTICS = "mean sum var var_mean std norm linalg_norm linalg_vector_norm layer_norm rms_norm"
_ACTIVATIONS = "silu sigmoid gelu tanh erf"
_CASTS = "to type type_as float double half bfloat16 clone contiguous"
_VIEWS = "view view_as reshape reshape_as flatten unflatten unsqueeze expand expand_as"
_TRANSPOSES = "movedim permute transpose"
_QUERIES = "shape size dim ndim dtype device is_cuda is_cpu is_floating_point promote_types"
_ALLOWED = frozenset(
    f"{_ARITHMETIC} {_STATISTICS} {_ACTIVATIONS} {_CASTS} {_VIEWS} {_TRANSPOSES} {_QUERIES}".split()
    + [side + name for side in "ri" for name in _ARITHMETIC.split()]  # As in __radd__, __iadd__.
)
_SLICES = "getitem setitem chunk split unbind narrow squeeze"
_JOINS = "cat concat concatenate stack repeat repeat_interleave empty_like zeros_like"
_COMPLEX = "view_as_complex view_as_real real imag"
# No sample is this large, so only something like an outer product comes to it.
_MAX_ELEMENTS = 2**23


class Raised(Unrelated):
    """The code itself refused the sample, as it would a real call of that kind."""


class Sandbox(TorchFunctionMode):
    """`row_rank` is the number of trailing dimensions that will be the same in every call."""

    allowed = _ALLOWED
    leading_size: Callable[[int], Any] = LeadingSize

    def __init__(self, row_rank: int) -> None:
        super().__init__()
        self.row_rank = row_rank
        self.ops = 0  # In the last run, the calls that computed a tensor.

    def run(self, function: Callable[[], Any], given: Sequence[Tensor]) -> Any:
        """Calls `function`, which may read the `given` tensors but not write to them."""
        self._grad_enabled, self.ops = torch.is_grad_enabled(), 0
        versions = [tensor._version for tensor in given]
        try:
            with self:
                result = function()
        except Skip:
            raise
        except TypeError as error:
            raise Unrelated("it uses a size or an argument as a probe cannot") from error
        except Exception as error:
            raise Raised("it does not take rows of its width in the last dimension") from error
        if versions != [tensor._version for tensor in given]:
            raise Unrelated("it works in place")
        self._check_gradients(result if isinstance(result, (tuple, list)) else [result])
        return result

    def is_leading(self, tensor: Tensor, dim: int) -> bool:
        return dim < tensor.dim() - self.row_rank

    def check(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises `Skip` for a call that is not allowed."""
        if name not in self.allowed:
            raise Unrelated(f"its forward uses {name}, which no kernel does")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self.check(name, args, kwargs)
        if name in ("shape", "size"):
            return self._size(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        self._check_gradients(tensors)
        sizes = itertools.zip_longest(*(reversed(t.shape) for t in tensors), fillvalue=1)
        if name != "group_norm" and math.prod(map(max, sizes)) > _MAX_ELEMENTS:
            raise Unrelated("it makes something far larger than its input")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not any(result is tensor for tensor in tensors):
            self.ops += not result._is_view()
        return result

    def _check_gradients(self, values: Sequence[Any]) -> None:
        custom = torch.autograd.function.BackwardCFunction
        if torch.is_grad_enabled() != self._grad_enabled or any(
            isinstance(tensor.grad_fn, custom) for tensor in tensors_in(values)
        ):
            raise Unrelated("it has its own idea of the gradient")

    def _size(self, tensor: Tensor, dim: int | None = None) -> Any:
        sizes = tuple(
            self.leading_size(size) if self.is_leading(tensor, index) else size
            for index, size in enumerate(tensor.shape)
        )
        return sizes if dim is None else sizes[dim]


class SlicingSandbox(Sandbox):
    """Also lets code take rows apart and put them together. It may not pick among the rows."""

    allowed = _ALLOWED | frozenset(f"{_SLICES} {_JOINS} {_COMPLEX}".split())

    def check(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().check(name, args, kwargs)
        # Refused before it runs, or PyTorch would warn the user about our sample.
        if name in _CASTS.split() and _makes_real(name, *args, *kwargs.values()):
            raise Unrelated("it drops an imaginary part")
        if name in ("getitem", "setitem"):
            cut = self._indexed_dims(*args[:2])
        elif name in ("chunk", "split", "unbind", "narrow"):
            position = 2 if name in ("chunk", "split") else 1
            cut = [args[position] if len(args) > position else kwargs.get("dim", 0)]
        else:
            return
        if any(self.is_leading(args[0], dim % args[0].dim()) for dim in cut):
            raise Unrelated("it treats some tokens or heads unlike the others")

    def _indexed_dims(self, tensor: Tensor, index: Any) -> list[int]:
        items = [i for i in (index if isinstance(index, tuple) else [index]) if i is not None]
        if not all(item is ... or isinstance(item, (int, slice)) for item in items):
            raise Unrelated("it looks values up by a tensor")
        skipped = [slice(None)] * (tensor.dim() - len(items) + 1)
        items = [part for item in items for part in (skipped if item is ... else [item])]
        return [dim for dim, item in enumerate(items) if not _takes_all(item, tensor.shape[dim])]


def _makes_real(cast: str, tensor: Tensor, *options: Any) -> bool:
    wanted = [getattr(torch, cast, None), *(getattr(each, "dtype", each) for each in options)]
    return tensor.is_complex() and any(
        isinstance(dtype, torch.dtype) and not dtype.is_complex for dtype in wanted
    )


def _takes_all(item: int | slice, size: int) -> bool:
    """At any size, and not only at the sample's."""
    if not isinstance(item, slice) or item.step is not None:
        return False
    bounds = (bound for bound in (item.start, item.stop) if bound is not None)
    return len(range(size)[item]) == size and all(
        isinstance(bound, LeadingSize) or bound == 0 for bound in bounds
    )


def name_of(func: Any) -> str:
    """Of a function, a method or a property that a mode is given, without its underscores."""
    return str((func.__self__ if func.__name__ == "__get__" else func).__name__).strip("_")


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    groups = (value if isinstance(value, (tuple, list)) else [value] for value in values)
    return [value for group in groups for value in group if isinstance(value, Tensor)]
