"""The forward of a patched GroupNorm, or of an RMS norm over channels."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._probe.channel_norms import channel_norm_of
from ..._probe.channel_recipes import ChannelRecipe, KnownChannelNorm
from ..._probe.isolation import Skip, needs_gradient
from ..._probe.samples import is_addressable
from ..._probe.standin import attribute
from ..modules import lineage
from ..payoff import SizeRule
from .replacement import Replacement

# The attribute that leads to a convolution nearby. Its weight shows the model's memory format.
_CONVOLUTION = "_normkern_convolution"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ChannelNorm(NamedTuple):
    """A call that the kernels take."""

    recipe: ChannelRecipe
    weight: Any
    bias: Any
    needs_contiguous: bool

    def __call__(self, x: Tensor, activation: int = 0) -> Tensor:
        x = x.contiguous() if self.needs_contiguous else x
        return self.recipe.run(x, self.weight, self.bias, activation)

    def in_place(self, x: Tensor, activation: int, input_bias: Tensor, shift: Any) -> Tensor:
        """The GroupNorm of `x + input_bias + shift`, for an `x` that nothing else reads."""
        x = x.contiguous() if self.needs_contiguous else x
        self.recipe.run_in_place(x, self.weight, self.bias, activation, input_bias, shift)
        return x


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


class _ChannelForward(Replacement[KnownChannelNorm]):
    verdicts = channel_norm_of

    def parameters(self, finding: KnownChannelNorm) -> Sequence[str | None]:
        return finding.formula.weight, finding.formula.bias

    def context(self, module: nn.Module) -> tuple[bool]:
        """Whether its user made the model channels-last. An input may also be so by chance."""
        neighbor = module.__dict__.get(_CONVOLUTION)
        return (neighbor is not None and neighbor.is_channels_last(),)

    def launch(self, found: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Skip("a call passes more than its input")
        return prepare(found, args[0])(args[0])


FORWARD = _ChannelForward("forward")


def nearest_convolutions(modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """For each name, the first convolution inside that module whose weight shows its format."""
    found: dict[str, nn.Module] = {}
    for name, module in modules.items():
        if isinstance(module, (nn.Conv2d, nn.Conv3d)) and _shows_its_format(module):
            for ancestor in lineage(name):
                found.setdefault(ancestor, module)
    return found


def install(
    module: nn.Module, name: str, convolutions: Mapping[str, nn.Module], size: SizeRule | None
) -> None:
    FORWARD.install(module, size)
    if convolution := next(filter(None, map(convolutions.get, lineage(name))), None):
        vars(module)[_CONVOLUTION] = _Neighbor(convolution)


def prepare(found: Any, x: Any) -> ChannelNorm:
    """Raises `Skip` unless the kernels take the call."""
    norm, weight, bias, is_channels_last_model = found
    if not is_addressable(x):
        raise Skip("its input is not a plain tensor on the CPU or a GPU")
    # One pixel is in both memory formats, and the next op would go by strides that say nothing.
    if x.dim() < 3 or x.numel() <= x.shape[0] * x.shape[1]:
        raise Skip("its input has one pixel, or none")
    recipe = norm.recipe_for(x, weight, bias)
    if isinstance(recipe, Skip):
        raise Skip(*recipe.args)
    if not recipe.formula.groups and needs_gradient(x, weight, bias):
        raise Skip("it needs a gradient, for which the kernels would be no faster")
    call = ChannelNorm(recipe, weight, bias, needs_contiguous=False)
    if x.is_contiguous():
        return call
    if not recipe.formula.groups:
        if recipe.keeps_layout and 1 in (x.stride(1), x.stride(-1)) and 0 not in x.stride():
            return call
    elif _is_channels_last(x) and (
        recipe.keeps_layout or (recipe.leaves_layout_to_torch and is_channels_last_model)
    ):
        return call
    elif not recipe.keeps_layout or (recipe.leaves_layout_to_torch and _suggests_contiguous(x)):
        return call._replace(needs_contiguous=True)  # PyTorch makes this copy too.
    raise Skip("the kernels would not give its result the same layout")


def _shows_its_format(convolution: nn.Conv2d | nn.Conv3d) -> bool:
    return convolution.in_channels > convolution.groups and max(convolution.kernel_size) > 1


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])


def _suggests_contiguous(x: Tensor) -> bool:
    """PyTorch takes a tensor for channels-last only if no other dimension lies inside them."""
    return x.dim() not in _CHANNELS_LAST or 0 < x.stride(-1) < x.stride(1)
