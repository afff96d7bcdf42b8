"""The call of a convolution with a bias.

cuDNN takes no bias, so PyTorch adds it in a second pass over the result. A kernel that reads that
result anyway can add it instead. This step therefore stands for the add alone: its operand is the
**product**, the convolution without the bias. Only the plan can reach the product, so a kernel may
overwrite it.

PyTorch's private names: a convolution's parameters, and the method that takes them.
"""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn

from ..._dispatch.checks import FLOATS
from ..._dispatch.private import convolves_with_cudnn
from ..._plans.recording import real
from ..._probe.hooks import is_bare, original_method
from ..._probe.isolation import autocast_dtype, needs_gradient
from ..._probe.samples import is_addressable
from ...ops.groupnorm.formulas import along_channels
from .arithmetic import Add
from .site import Facts, Meaning, Node, Planning, Site

_METHODS = {
    cls: (original_method(cls), original_method(cls, "_conv_forward"))
    for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
}
_OVERRIDES = frozenset(("_conv_forward", "weight", "bias"))


class Convolution(NamedTuple):
    bias: Any

    def __call__(self, product: Tensor) -> Tensor:
        return product.add_(along_channels(self.bias, product))


class ConvolutionCall(Site[Convolution]):
    is_call = is_telling = exposes_operands = True

    @classmethod
    def meaning(cls, callee: Any, name: str) -> Meaning | None:
        return Meaning(cls) if type(callee) in _METHODS and _parts_of(callee) else None

    @classmethod
    def spelled(cls, node: ast.expr, callee: Meaning | None) -> Site[Convolution] | None:
        site = cls.of_unary_call(node, callee)
        if site:
            site.check, site.may_wait = as_convolution, _is_outside_autograd
        return site

    def describe(self, node: Node, plan: Planning) -> Facts[Convolution] | None:
        (geometry, weight, bias), x = node.found, plan.value(node.parts[1])
        _depend_on_backends(plan)
        if not _can_leave_out_bias(x, weight, bias, geometry):
            return None
        node.detail = plan.recording.call("_conv_forward", node.parts[0], x, weight, None)
        return Facts([node.detail], Convolution(bias), x.dtype, Convolution(bias))

    def alone(self, node: Node, plan: Planning) -> Any:
        if node.detail is None:
            _depend_on_backends(plan)
            return super().alone(node, plan)
        return Convolution(node.found[2])(node.detail)


def as_convolution(owner: nn.Module, module: Any) -> tuple[Any, Tensor, Tensor] | None:
    cls = type(module)
    if cls not in _METHODS or _METHODS[cls] != (cls.forward, cls._conv_forward):
        return None
    return _parts_of(module) if is_bare(module) else None


def _parts_of(module: Any) -> tuple[Any, Tensor, Tensor] | None:
    """Its geometry, weight and bias, if one plain convolution with those is all that it does."""
    state = module.__dict__
    if not (_OVERRIDES.isdisjoint(state) and state["padding_mode"] == "zeros"):
        return None
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    stride, padding, dilation = state["stride"], state["padding"], state["dilation"]
    has_sizes = type(stride) is type(padding) is type(dilation) is tuple
    if has_sizes and type(weight) is type(bias) is nn.Parameter:
        return (stride, padding, dilation, state["groups"]), weight, bias
    return None


def _is_outside_autograd(found: tuple[Any, Tensor, Tensor], x: Any) -> bool:
    """A convolution that ran late would change the order in which gradients are summed."""
    if not is_grad_enabled():
        return True
    _, weight, bias = found
    return not (weight.requires_grad or bias.requires_grad or getattr(x, "requires_grad", True))


def preview_image(x: Any, plan: Planning) -> Any:
    """The value of a step, or else a product that lacks only its bias and a shift to become it."""
    if (product := _product_of(x, plan)) is not None:
        return product
    if _waits(x, Add):
        for first, second in (x.operands, x.operands[::-1]):
            product = None if _waits(second, ConvolutionCall) else _product_of(first, plan)
            if product is not None and is_shift_of(plan.value(second), product):
                return product
    return plan.value(x)


def is_shift_of(shift: Any, image: Tensor) -> bool:
    """Whether it has a value for each channel, as a time embedding has for each sample."""
    if not is_addressable(shift) or (shift.dtype, shift.device) != (image.dtype, image.device):
        return False
    one_pixel = (image.shape[1], *[1] * (image.dim() - 2))
    return shift.shape in ((1, *one_pixel), (image.shape[0], *one_pixel)) and shift.stride(1) == 1


def _waits(x: Any, kind: type[Site[Any]]) -> bool:
    return type(x) is Node and type(x.site) is kind and not x.is_computed


def _product_of(x: Any, plan: Planning) -> Tensor | None:
    return x.detail if _waits(x, ConvolutionCall) and plan.facts(x) else None


def _can_leave_out_bias(x: Any, weight: Any, bias: Any, geometry: Any) -> bool:
    tensors = x, weight, bias
    if not all(map(is_addressable, tensors)) or len({(t.dtype, t.device) for t in tensors}) > 1:
        return False
    if x.dtype not in FLOATS or needs_gradient(*tensors) or autocast_dtype(x.device):
        return False
    is_batch = x.dim() == weight.dim() and x.shape[1] == weight.shape[1] * geometry[-1]
    if not (is_batch and bias.shape == weight.shape[:1] and bias.is_contiguous()):
        return False
    # Other backends add the bias before they round. In fp32 that is only another order of a sum.
    return x.dtype is torch.float32 or convolves_with_cudnn(*real(tensors), *geometry)


def _depend_on_backends(plan: Planning) -> None:
    """They decide how a convolution rounds, and the layout of its result."""

    def backends() -> tuple[Any, Any]:
        return torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled

    planned = backends()

    def has_same_backends() -> bool:
        return backends() == planned

    plan.recording.require(has_same_backends)
