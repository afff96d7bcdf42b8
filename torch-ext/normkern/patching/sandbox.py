"""Confines a forward under probe to the arithmetic that norms are made of.

Matching numbers are not enough: a clamp, a branch on the data or a rare dropout can hide from any
sample. Whatever is not listed here is refused before it runs, which also keeps a probe away from
random generators, collectives and other people's kernels.
"""

from __future__ import annotations

import pickle
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._threads import one_thread
from .report import Unrelated

_ARITHMETIC = "add sub mul div truediv pow neg square sqrt rsqrt reciprocal addcmul"
_STATISTICS = "mean sum var var_mean std norm linalg_norm linalg_vector_norm layer_norm rms_norm"
_ACTIVATIONS = "silu sigmoid gelu tanh erf"
_CASTS = "to type type_as float double half bfloat16 clone contiguous"
_VIEWS = "view view_as reshape flatten unflatten unsqueeze expand expand_as permute transpose"
_QUERIES = "shape size dim ndim dtype device is_cuda is_cpu is_floating_point promote_types"
_ALLOWED = frozenset(
    f"{_ARITHMETIC} {_STATISTICS} {_ACTIVATIONS} {_CASTS} {_VIEWS} {_QUERIES}".split()
    + [side + name for side in "ri" for name in _ARITHMETIC.split()]  # As in __radd__, __iadd__.
)


class _LeadingSize(int):
    """A batch size or sequence length, which a forward may reshape by but not branch on."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrelated("its forward branches on the input's leading sizes")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __mod__ = _refuse


class Sandbox(TorchFunctionMode):
    """`row_rank` is the number of trailing dimensions that will be the same in every call."""

    def __init__(self, row_rank: int) -> None:
        super().__init__()
        self.row_rank = row_rank
        self._grad_enabled = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _name(func)
        if name not in _ALLOWED:
            raise Unrelated(f"its forward uses {name}, which no kernel does")
        if name in ("shape", "size"):
            return self._size(*args, **kwargs)
        self.check_gradients(*args)
        return func(*args, **kwargs)

    def check_gradients(self, *values: object) -> None:
        nodes = [value.grad_fn for value in values if isinstance(value, Tensor)]
        is_custom = any(
            isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes
        )
        if is_custom or torch.is_grad_enabled() != self._grad_enabled:
            raise Unrelated("its forward has its own idea of the gradient")

    def _size(self, tensor: Tensor, dim: int | None = None) -> Any:
        leading = tensor.dim() - self.row_rank
        sizes = tuple(_LeadingSize(n) if i < leading else n for i, n in enumerate(tensor.shape))
        return sizes if dim is None else sizes[dim]


def _name(func: Any) -> str:
    is_property = func.__name__ == "__get__"
    return (func.__self__ if is_property else func).__name__.strip("_")


@contextmanager
def isolated() -> Iterator[None]:
    """Keeps a probe and the program around it from noticing each other."""
    with one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.no_grad():
            yield


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """Python's and NumPy's generators are beyond the sandbox's reach."""
    generators = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append((numpy.get_state, numpy.set_state))
    states = [get() for get, _ in generators]
    try:
        yield
    finally:
        drawn = [
            (put, state)
            for (get, put), state in zip(generators, states)
            if pickle.dumps(get()) != pickle.dumps(state)
        ]
        for put, state in drawn:
            put(state)
    if drawn:
        raise Unrelated("its forward draws random numbers")
