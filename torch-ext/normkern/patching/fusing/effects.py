"""Decides whether a call could change what a waiting step is going to read.

`is_private` uses PyTorch's private names, to count the references to a tensor.
"""

from __future__ import annotations

import functools
import sys
from types import BuiltinFunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._plans import guards
from ..._plans.step import Step
from ..._probe.checkpoints import as_in_first_pass
from ..._probe.hooks import is_bare, original_method
from ..._probe.isolation import isolated
from ...quantization import joined
from ...quantization.linear import QuantizedLinear
from ..steps.norm_calls import is_absorbable
from ..steps.quantized import is_bare_layer

# By class, the forward that is known to write to nothing.
READING_MODULES = {
    cls: original_method(cls)
    for cls in (nn.Linear, QuantizedLinear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
}
_SILU_FORWARD = original_method(nn.SiLU)
_READING_FUNCTIONS = {getattr, hasattr, isinstance, len, nn.functional.linear, torch.where}
_READING_FUNCTIONS |= {torch.cat, torch.chunk, torch.sigmoid, torch.stack, torch.tanh, torch.unbind}
# Unpacking anything else may run a generator.
_PLAIN_SEQUENCES = (tuple, list, torch.Size, Tensor)

call_linear = guards.direct_linear("call_linear", QuantizedLinear, otherwise="module(x)")
try_linear = guards.direct_linear("try_linear", QuantizedLinear, otherwise="None")


def try_together(x: Tensor, *layers: Any) -> dict[int, Tensor] | None:
    """The result of each quantised layer by its position, if one launch can give them all."""
    for layer in layers:
        if not is_bare_layer(None, layer):
            return None
    try:
        results = joined.side_by_side(x, layers)
    except ValueError:  # The layer that is at fault raises it again, on its own line.
        return None
    return None if results is None else dict(enumerate(results))


def unpacks_plainly(value: Any) -> bool:
    return type(value) in _PLAIN_SEQUENCES


def is_reading_method(name: str) -> bool:
    """Of a tensor. PyTorch ends the name of every method that writes with an underscore."""
    return hasattr(Tensor, name) and not name.endswith(("_", "backward"))


def is_harmless(callee: Any) -> bool:
    """For a call without an `out` argument."""
    kind = type(callee)
    if kind is BuiltinFunctionType or kind is MethodType:
        if type(callee.__self__) is Tensor:
            return is_reading_method(callee.__name__)
        return kind is BuiltinFunctionType and callee in _READING_FUNCTIONS
    if kind in READING_MODULES:
        return kind.forward is READING_MODULES[kind] and is_bare(callee)
    if kind is nn.SiLU:  # A UNet applies it to the time embedding while a convolution waits.
        return kind.forward is _SILU_FORWARD and not callee.inplace and is_bare(callee)
    return is_absorbable(callee)


def is_private(owner: nn.Module, step: Step) -> bool:
    """Whether an activation's step is the only way to the memory of its input.

    That is what lets `act(gate(x))` wait for an `up(x)` that has an adapter or a hook. A checkpoint
    may keep the input, and in one of its passes only. So the answer is no wherever it might.
    """
    is_shared = (
        type(step[1]) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or _may_be_saved(step[1])
        or _references(step) not in _references_when_private()
    )
    return not as_in_first_pass((id(owner), type(step)), is_shared)


def _may_be_saved(x: Tensor) -> bool:
    makers = (type(t.grad_fn) for t in (x, x._base) if t is not None)
    custom = torch.autograd.function.BackwardCFunction
    return any(issubclass(maker, custom) or hasattr(maker, "_saved_result") for maker in makers)


def _references(step: tuple[Any, ...]) -> tuple[Any, ...]:
    """To the tensor, to the one that it views and to their memory, from Python and from C++."""
    tensors: list[Any] = [t for t in (step[1], step[1]._base) if t is not None]
    storage = step[1].untyped_storage()
    return (
        [(sys.getrefcount(t), t._use_count()) for t in tensors],
        (sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)),
        storage.resizable(),  # It is not if it belongs to another library, such as NumPy.
    )


@functools.cache
def _references_when_private() -> Any:
    """The counts differ between versions of Python and of PyTorch, so they are measured."""

    def measure() -> tuple[Any, ...]:
        new = (None, torch.empty(4, device="cpu"))
        view = (None, torch.empty(4, device="cpu").view(2, 2))
        return _references(new), _references(view)

    return isolated(measure)
