"""Defines operators. A family's compiled library adds their CUDA kernels under the same names."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .checks import argument_types
from .private import OpOverload, call_cuda_kernel, schema_of
from .routing import Function, autograd_kernel, router, versioning_kernel

_library = torch.library.Library(add_op_namespace_prefix("").rstrip(":"), "FRAGMENT")


class Gradient(NamedTuple):
    """The two halves of an `autograd.Function`. `save` takes the context, arguments and result."""

    save: Function
    backward: Function


def define(
    family: str | None,
    schema: str,
    *,
    cpu: Function,
    fake: Function,
    gradient: Gradient | Function | None,
) -> Function:
    """Defines an operator, and returns the function that routes its calls.

    Args:
        family: the table in build.toml that has the operator's kernel. With None it has no kernel,
            and `cpu` runs on every device.
        cpu: computes it in plain PyTorch, for tensors that are not on a GPU.
        fake: checks the arguments and allocates the results.
        gradient: a `Gradient`; or a function that does the operator's work with differentiable
            calls, and runs in its place when a gradient is needed; or None if it has no gradient.
    """
    name, _, signature = schema.partition("(")
    # An identical copy of the package shares our namespace, and may have come first.
    is_new = not hasattr(ops, name)
    names = (name, f"{name}.direct")
    if is_new:
        for overload in names:
            _library.define(f"{overload}({signature}", tags=(torch.Tag.pt2_compliant_tag,))
    default, direct = getattr(ops, name).default, getattr(ops, name).direct

    with_gradient = _applying(name, gradient) if isinstance(gradient, Gradient) else gradient
    if is_new:
        for overload, operator in zip(names, (default, direct)):
            _library.impl(overload, _fallback(family, operator, cpu), "CompositeExplicitAutograd")
            torch.library.register_fake(add_op_namespace_prefix(overload), fake, lib=_library)
            if with_gradient is not None and operator is default:
                kernel = autograd_kernel(default, with_gradient)
                _library.impl(overload, kernel, "Autograd", with_keyset=True)
            else:
                _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
            if operator is default and schema_of(default).is_mutable:
                kernel = versioning_kernel(default)
                _library.impl(overload, kernel, "ADInplaceOrView", with_keyset=True)
            if name.endswith("_backward"):
                # A batch of gradients, as for a Jacobian, takes the formulas in PyTorch's own ops.
                for key in ("Batched", "FuncTorchBatchedDecomposition"):
                    _library.impl(overload, with_gradient, key)

    route = _routes[name] = router(default, direct, with_gradient)
    return route


_routes: dict[str, Function] = {}


def _fallback(family: str | None, operator: OpOverload, cpu: Function) -> Function:
    """What the dispatcher calls when it has no kernel for the arguments."""

    def fallback(*args: Any) -> Any:
        argument_types(operator, args)
        if family is None or not any(isinstance(arg, Tensor) and arg.is_cuda for arg in args):
            with torch.no_grad():  # A kernel leaves no trace in autograd either.
                return cpu(*args)
        # Loading here keeps the build out of import, and out of any trace. A prebuilt binary has
        # registered its kernels at import.
        if not operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            from .._jit import load_kernels

            load_kernels(family)
        if not operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            raise RuntimeError(f"the compiled normkern library has no kernel for {operator}")
        return call_cuda_kernel(operator, *args)

    return fallback


def _applying(name: str, gradient: Gradient) -> Function:
    """Runs the operator `name` inside an `autograd.Function`."""
    save, find_gradients = gradient

    def forward(ctx: Any, *args: Any) -> Any:
        result = _routes[name](*args)
        save(ctx, args, result)
        return result

    # Compiled autograd takes only a plain function here, and not a bound method.
    def backward(ctx: Any, *grads: Any) -> Any:
        return find_gradients(ctx, *grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply spends microseconds on torch.func, which the router has already ruled out.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
