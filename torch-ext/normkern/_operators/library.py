"""Registers operators. The compiled library adds their CUDA kernels under the same names."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .._ops import add_op_namespace_prefix, ops

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "FRAGMENT")


def kernel_op(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes an operator that runs a kernel on CUDA tensors and the decorated function on others.

    The operator knows nothing of autograd, whose dispatch would cost more than a small launch.
    """

    def register(portable: Function) -> Function:
        name = portable.__name__

        def without_kernel(*args: Any) -> Any:
            if not any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args):
                with torch.no_grad():  # As a kernel leaves no trace in autograd.
                    return portable(*args)
            _load_kernel(name)
            return getattr(ops, name).default(*args)

        if _define(name, schema, without_kernel, fake):
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return cast(Function, getattr(ops, name).default)

    return register


def differentiable_op(
    schema: str, setup_context: Callable[..., None], backward: Callable[..., Any]
) -> Callable[[Function], Function]:
    """Makes an operator with a gradient from a function that only allocates and calls operators."""

    def register(forward: Function) -> Function:
        name = forward.__name__
        if _define(name, schema, forward, fake=forward):
            torch.library.register_autograd(
                add_op_namespace_prefix(name), backward, setup_context=setup_context, lib=_library
            )
        return cast(Function, getattr(ops, name).default)

    return register


def direct(op: Function) -> Function:
    """The same operator, a microsecond sooner. Only for calls that `may_skip_python`.

    It skips Python's layer around the dispatcher, and with it `__torch_function__`.
    """
    call, handle = getattr(torch._C, "_dispatch_call_boxed", None), getattr(op, "_handle", None)
    return op if call is None or handle is None else cast(Function, partial(call, handle))


def may_skip_python(*tensors: torch.Tensor | None) -> bool:
    """False if dynamo, a tensor subclass or a mode must see the call."""
    return not (is_dynamo_compiling() or has_torch_function(tensors))


def _define(name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> bool:
    """False if an identical copy of the package, which shares our namespace, came first."""
    if hasattr(ops, name):
        return False
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(add_op_namespace_prefix(name), fake, lib=_library)
    return True


def _load_kernel(name: str) -> None:
    # Loading from inside an operator keeps the build out of import, and out of any trace.
    # A prebuilt binary is loaded at import and never gets here.
    from .._jit import load_kernels

    load_kernels()
    if not torch._C._dispatch_has_kernel_for_dispatch_key(add_op_namespace_prefix(name), "CUDA"):
        raise RuntimeError(f"the compiled normkern library has no kernel for {name}")
