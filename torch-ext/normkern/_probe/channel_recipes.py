"""Finds how a norm over channels rounds and lays out its result in one kind of call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.checks import FLOATS
from ..ops.groupnorm import channels, formulas, groups
from ..ops.groupnorm.biased import biased_groupnorm
from ..ops.groupnorm.options import CLAMPS, ROUNDINGS, ROUNDS_STATISTICS
from .isolation import Skip, Unrelated, autocast_dtype, autocast_to, can_probe, isolated
from .samples import ENOUGH, Sampler, agreement, is_addressable, strides
from .sandbox import Sandbox
from .standin import StandIn

_LAYOUTS = ("contiguous", "reshape", "view", "flatten", "clone")
_NO_KERNEL = "it rounds or lays out its result in a way that the kernels do not"


class ChannelSandbox(Sandbox):
    """Notes what is called, and the arguments of the calls that do a norm's work, such as eps."""

    allowed = Sandbox.allowed | {"group_norm", "normalize"}

    def __init__(self, channels: int) -> None:
        super().__init__(row_rank=1)
        self._channels = channels
        self.arguments: list[Any] = []
        self.names: set[str] = set()

    def is_leading(self, tensor: Tensor, dim: int) -> bool:
        return tensor.shape[dim] != self._channels

    def check(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().check(name, args, kwargs)
        self.names.add(name)
        # In a large sample, an unbiased variance is too close to the biased one to tell apart.
        is_biased = kwargs.get("correction", kwargs.get("unbiased", 1)) == 0
        if name in ("var", "var_mean", "std") and not is_biased:
            raise Unrelated("its variance is unbiased")
        if name in ("group_norm", "normalize"):
            self.arguments += [a for a in (*args, *kwargs.values()) if type(a) in (int, float)]


def sample(channels: int, rank: int, magnitudes: Sequence[float]) -> Tensor:
    """One at each magnitude, in a batch of at least two."""
    pixels = (max(3, 512 // channels) | 1, 7, 2, *[1] * rank)[: rank - 2]
    return Sampler().rows([max(len(magnitudes), 2)], (channels, *pixels), magnitudes)


class ChannelFormula(NamedTuple):
    """`groups` is 0 for an RMS norm. `weight` and `bias` are names of attributes, or empty."""

    groups: int
    eps: float
    flags: int
    weight: str
    bias: str

    def evaluate(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        parameters = _flat(weight), _flat(bias)
        if self.groups:
            moments = formulas.moments(x, self.groups, self.eps)
            return formulas.groupnorm(x, moments, *parameters, self.flags)
        rows = x.movedim(1, -1)
        return formulas.channel_rmsnorm(rows, *parameters, self.eps, self.flags).movedim(-1, 1)

    def magnitudes(self, dtype: torch.dtype) -> tuple[float, ...]:
        """For samples. They show where eps enters, and whether squares overflow fp16."""
        small = self.eps / 16 if self.flags & CLAMPS else self.eps**0.5
        small = max(small, torch.finfo(dtype).tiny ** 0.5)
        return (1.0, small, 300.0, 8 * small)

    def roundings(self, dtype: torch.dtype) -> list[ChannelFormula]:
        if not self.groups:
            return [self._replace(flags=self.flags | flags) for flags in ROUNDINGS.values()]
        # PyTorch's CUDA kernel holds eps and the moments in the input's dtype.
        narrow = self._replace(flags=ROUNDS_STATISTICS)
        eps = torch.tensor(self.eps, dtype=dtype, device="cpu").item()
        return [self, narrow, narrow._replace(eps=eps)]

    def __str__(self) -> str:
        kind = f"GroupNorm of {self.groups} groups" if self.groups else "RMSNorm over channels"
        return f"{kind}, eps {self.eps:g}{' on the length' * bool(self.flags & CLAMPS)}"


class ChannelRecipe(NamedTuple):
    """How the kernels give the module's result in one kind of call."""

    formula: ChannelFormula
    dtype: torch.dtype  # Autocast gives GroupNorm an fp32 input.
    keeps_layout: bool  # Otherwise the result is contiguous.
    leaves_layout_to_torch: bool  # It calls `group_norm`, and does not ask for a layout itself.

    def run(self, x: Tensor, weight: Any, bias: Any, activation: int) -> Tensor:
        count, eps, flags = self.formula[:3]
        x = x if x.dtype is self.dtype else x.to(self.dtype)
        if count:
            parameters = _flat(weight), _flat(bias)
            return groups.groupnorm(x, *parameters, count, eps, flags | activation)[0]
        arguments = (x.movedim(1, -1), _flat(weight), _flat(bias), eps, flags | activation)
        # It runs only where no gradient is needed. The stock result is no view, so nor is this.
        return channels.channel_rmsnorm(*arguments).movedim(-1, 1).detach()

    def run_in_place(self, x: Tensor, weight: Any, bias: Any, activation: int, *added: Any) -> None:
        count, eps, flags = self.formula[:3]
        biased_groupnorm(x, _flat(weight), _flat(bias), count, eps, flags | activation, *added)


class KnownChannelNorm:
    """One kind of norm. It holds no module, so layers and their copies share it."""

    def __init__(self, standin: StandIn, formula: ChannelFormula) -> None:
        self.standin, self.formula = standin, formula
        self._recipes: dict[tuple[Any, ...], ChannelRecipe | Skip] = {}

    def recipe_for(self, x: Tensor, weight: Any, bias: Any) -> ChannelRecipe | Skip:
        """For a call on `x`, with these as the module's parameters."""
        if not all(tensor is None or is_addressable(tensor) for tensor in (weight, bias)):
            return Skip("its parameters are not plain tensors on the CPU or a GPU")
        dtypes = (None if t is None else t.dtype for t in (x, weight, bias))
        call = (x.device, autocast_dtype(x.device), x.shape[1], x.dim(), *dtypes)
        if call not in self._recipes:
            if not can_probe(x.device):
                return Skip("its first call came while a CUDA graph was being captured")
            self._recipes[call] = isolated(self._find_recipe, *call)
        return self._recipes[call]

    def _find_recipe(
        self, device: torch.device, autocast: Any, count: int, rank: int, *dtypes: Any
    ) -> ChannelRecipe:
        formula, sampler = self.formula, Sampler()
        if not 0 < count < 2**14 or any(dtype not in (None, *FLOATS) for dtype in dtypes):
            raise Skip("it has a dtype that the kernels lack, or too many channels to probe")
        of_name = dict(zip(formula[3:], dtypes[1:]))
        tensors = {
            name: sampler.normal(shape, of_name.get(name, dtypes[0]))
            for name, shape in self.standin.shapes.items()
        }
        parameters = (tensors[name] for name in formula[3:] if name)
        if count % (formula.groups or 1) or any(p.numel() != count for p in parameters):
            raise Skip("its input's channels do not fit its groups or parameters")

        sandbox = ChannelSandbox(count)

        def run_stock(x: Tensor) -> Tensor:
            placed = {name: tensor.to(device) for name, tensor in tensors.items()}
            with autocast_to(device, autocast):
                return self.standin.run_in_both_modes(sandbox, placed, x.to(device))

        x = sample(count, rank, formula.magnitudes(dtypes[0])).to(dtypes[0])
        channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
        result, of_channels_last = run_stock(x), run_stock(channels_last)
        keeps_layout = strides(of_channels_last) == strides(channels_last)
        is_widened = formula.groups and result.dtype == torch.float32
        if not (result.is_contiguous() and (keeps_layout or of_channels_last.is_contiguous())):
            raise Skip(_NO_KERNEL)
        if result.dtype != x.dtype and not is_widened:
            raise Skip(_NO_KERNEL)
        given: Any = (x.to(result.dtype), *map(tensors.get, formula[3:]))
        scores = {f: agreement(result, f.evaluate(*given)) for f in formula.roundings(result.dtype)}
        best = max(scores, key=scores.__getitem__)
        if scores[best] < ENOUGH:
            raise Skip(_NO_KERNEL)
        is_torchs = "group_norm" in sandbox.names and sandbox.names.isdisjoint(_LAYOUTS)
        return ChannelRecipe(best, result.dtype, keeps_layout, is_torchs)


def _flat(parameter: Any) -> Any:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.reshape(-1)
