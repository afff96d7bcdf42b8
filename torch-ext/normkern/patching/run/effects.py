"""Decides whether a call could change what a waiting step is going to read."""

from __future__ import annotations

import functools
import sys
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._probe.isolation import isolated
from ..._probe.standin import is_bare
from ...quantization.linear import QuantizedLinear
from .. import norms

# By class, the forward that is known to write to nothing.
READING_MODULES = {
    cls: cls.forward for cls in (nn.Linear, QuantizedLinear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
}
_READING_FUNCTIONS = {getattr, hasattr, isinstance, len, nn.functional.linear, torch.where}
_READING_FUNCTIONS |= {torch.cat, torch.chunk, torch.sigmoid, torch.stack, torch.tanh, torch.unbind}


def is_harmless(callee: Any, keywords: dict[str, Any]) -> bool:
    kind = type(callee)
    if kind is BuiltinFunctionType or kind is MethodType:
        if type(callee.__self__) is Tensor:
            # PyTorch ends the name of every method that writes with an underscore.
            return not callee.__name__.endswith(("_", "backward"))
        return (
            kind is BuiltinFunctionType and callee in _READING_FUNCTIONS and "out" not in keywords
        )
    if kind in READING_MODULES:
        return kind.forward is READING_MODULES[kind] and is_bare(callee)
    return norms.absorbable(callee) is not None


def is_private(operands: tuple[Any, ...]) -> bool:
    """Whether this tuple is the only way to the memory of the one tensor in it.

    That is what lets `act(gate(x))` wait for an `up(x)` that has an adapter or a hook.
    Checkpointing needs the same answer when it repeats a call, though it then holds on to other
    tensors. So the answer is no wherever it might hold this one.
    """
    if len(operands) != 1 or type(operands[0]) is not Tensor:
        return False
    if torch._C._len_torch_dispatch_stack() or _may_be_saved(operands[0]):
        return False
    return _references(operands) in _references_when_private()


def _may_be_saved(x: Tensor) -> bool:
    makers = (type(t.grad_fn) for t in (x, x._base) if t is not None)
    custom = torch.autograd.function.BackwardCFunction
    return any(issubclass(maker, custom) or hasattr(maker, "_saved_result") for maker in makers)


def _references(operands: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """To the tensor, to the one that it views and to their memory, from Python and from C++."""
    tensors: list[Any] = [t for t in (operands[0], operands[0]._base) if t is not None]
    storage = operands[0].untyped_storage()
    return (
        [(sys.getrefcount(t), t._use_count()) for t in tensors],
        (sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)),
        storage.resizable(),  # It is not if it belongs to another library, such as NumPy.
    )


@functools.cache
def _references_when_private() -> Any:
    """The counts differ between versions of Python and of PyTorch, so they are measured."""

    def measure() -> tuple[Any, ...]:
        new, view = (torch.empty(4, device="cpu"),), (torch.empty(4, device="cpu").view(2, 2),)
        return _references(new), _references(view)

    return isolated(measure)
