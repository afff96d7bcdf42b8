"""The forward of a patched GroupNorm, or of an RMS norm over channels."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._probe.channel_norms import channel_norm_of
from .._probe.channel_recipes import ChannelRecipe
from .._probe.isolation import Skip, needs_gradient
from .._probe.samples import is_addressable
from .._probe.standin import attribute, has_hooks
from . import slots

# The attribute that leads to a convolution nearby. Its weight shows the model's memory format.
_CONVOLUTION = "_normkern_convolution"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ChannelCall(NamedTuple):
    """A call that the kernels take."""

    recipe: ChannelRecipe
    weight: Any
    bias: Any
    needs_contiguous: bool

    def __call__(self, x: Tensor, activation: int = 0) -> Tensor:
        x = x.contiguous() if self.needs_contiguous else x
        return self.recipe.run(x, self.weight, self.bias, activation)


class _Neighbor:
    """A convolution, which may be replaced or be missing from a copy."""

    def __init__(self, convolution: nn.Module | None) -> None:
        self._reference = (lambda: None) if convolution is None else weakref.ref(convolution)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Neighbor:
        return _Neighbor(copy.deepcopy(self._reference(), memo))

    def is_channels_last(self) -> bool:
        convolution = self._reference()
        weight = convolution and attribute(convolution, "weight")  # It runs no parametrisation.
        return isinstance(weight, Tensor) and _is_channels_last(weight)


def install(module: nn.Module, ancestors: Iterable[nn.Module]) -> None:
    slots.install(module, "forward", forward)
    others = (other for ancestor in ancestors for other in ancestor.modules())
    if convolution := next(filter(_shows_its_format, others), None):
        vars(module)[_CONVOLUTION] = _Neighbor(convolution)


def is_absorbable(callee: Any) -> bool:
    """Whether a call would run our forward and nothing else."""
    return isinstance(callee, nn.Module) and slots.runs(callee, forward) and not has_hooks(callee)


def prepare(module: nn.Module, x: Any) -> ChannelCall | Skip:
    norm = slots.recall(module, channel_norm_of)
    if isinstance(norm, Skip):
        return norm
    if not is_addressable(x):
        return Skip("its input is not a plain tensor on the CPU or a GPU")
    # One pixel is in both memory formats, and the next op would go by strides that say nothing.
    if x.dim() < 3 or x.numel() <= x.shape[0] * x.shape[1]:
        return Skip("its input has one pixel, or none")
    recipe, weight, bias = norm.bind(module, x)
    if isinstance(recipe, Skip):
        return recipe
    if not recipe.formula.groups and needs_gradient(x, weight, bias):
        return Skip("it needs a gradient, for which the kernels would be no faster")
    if x.is_contiguous():
        return ChannelCall(recipe, weight, bias, False)
    if not recipe.formula.groups:
        if recipe.keeps_layout and 1 in (x.stride(1), x.stride(-1)) and 0 not in x.stride():
            return ChannelCall(recipe, weight, bias, False)
    elif _is_channels_last(x) and (recipe.keeps_layout or _was_made_channels_last(module, recipe)):
        return ChannelCall(recipe, weight, bias, False)
    elif not recipe.keeps_layout or (recipe.leaves_layout_to_torch and _suggests_contiguous(x)):
        return ChannelCall(recipe, weight, bias, True)  # PyTorch makes this copy too.
    return Skip("the kernels would not give its result the same layout")


def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    is_simple = len(args) == 1 and not kwargs
    call = prepare(module, args[0]) if is_simple else Skip("a call passes more than its input")
    if isinstance(call, Skip):
        slots.note(module, call)
    else:
        try:
            return call(args[0])
        except ValueError:
            slots.note(module, "the kernels do not take its tensors' shapes")
    return type(module).forward(module, *args, **kwargs)


def _shows_its_format(module: nn.Module) -> bool:
    if not isinstance(module, (nn.Conv2d, nn.Conv3d)):
        return False
    return module.in_channels > module.groups and max(module.kernel_size) > 1


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])


def _suggests_contiguous(x: Tensor) -> bool:
    """PyTorch takes a tensor for channels-last only if no other dimension lies inside them."""
    return x.dim() not in _CHANNELS_LAST or 0 < x.stride(-1) < x.stride(1)


def _was_made_channels_last(module: nn.Module, recipe: ChannelRecipe) -> bool:
    """By its user. An input that is so by chance must give what it gives the stock module."""
    neighbor = module.__dict__.get(_CONVOLUTION)
    return recipe.leaves_layout_to_torch and neighbor is not None and neighbor.is_channels_last()
