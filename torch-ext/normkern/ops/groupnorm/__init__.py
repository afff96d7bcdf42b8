"""The norms over the channels of `[N, C, *]`, which VAEs and UNets have.

They read channels-first and channels-last tensors where they lie, and a result keeps its input's
format. With an activation they round the norm's result first, as two eager modules do.
"""

from __future__ import annotations

from torch import Tensor

from ..._dispatch import checks
from ..._dispatch.checks import choose
from . import channels, groups
from .options import ACTIVATIONS, CLAMPS, EPS_PLACES, ROUNDINGS


def groupnorm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`F.group_norm`, and then the activation: None or "silu"."""
    if not isinstance(num_groups, int):
        raise ValueError(f"num_groups must be an integer, not {type(num_groups).__name__}")
    args = (input, weight, bias, num_groups, eps, choose("activation", activation, ACTIVATIONS))
    if out is None:
        return groups.groupnorm(*args)[0]
    groups.groupnorm_out(out, *args)
    return out


def channel_rmsnorm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    eps_on: str = "mean_square",
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """`rmsnorm` over dimension 1, and then the activation: None or "silu".

    With `eps_on="length"` the norm is Wan's, `x / max(‖x‖, eps) * sqrt(C)`. That one also takes
    `rounding="narrow"`, which is "stepwise" with ‖x‖ rounded to the input's dtype too.
    """
    flags = choose("activation", activation, ACTIVATIONS) | choose("eps_on", eps_on, EPS_PLACES)
    flags |= choose("rounding", rounding, ROUNDINGS)
    if rounding == "narrow" and not flags & CLAMPS:
        raise ValueError("rounding can be 'narrow' only with eps_on='length'")
    args = (_as_rows("input", input), weight, bias, eps, flags)
    if out is None:
        return channels.channel_rmsnorm(*args).movedim(-1, 1)
    channels.channel_rmsnorm_out(_as_rows("out", out), *args)
    return out


def _as_rows(name: str, tensor: Tensor) -> Tensor:
    checks.required(name, tensor)
    if tensor.dim() < 2:
        raise ValueError(f"{name} must be [N, C, *], not {list(tensor.shape)}")
    return tensor.movedim(1, -1)
