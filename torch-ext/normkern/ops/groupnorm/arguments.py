"""What the two norms ask of their arguments."""

from __future__ import annotations

from torch import Tensor

from ..._dispatch import checks


def check_inputs(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, channel_dim: int
) -> None:
    checks.has_dtype("input", input, *checks.FLOATS)
    if input.dim() < 2 or not 1 <= input.shape[channel_dim] <= checks.MAX_WIDTH:
        raise ValueError(
            f"input must be [N, C, *] with 1 to {checks.MAX_WIDTH} channels, "
            f"not {list(input.shape)}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.has_device(name, parameter, input.device)
            checks.has_dtype(name, parameter, *checks.parameter_dtypes(input))
            checks.has_shape(name, parameter, (input.shape[channel_dim],))
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, not {eps}")


def reads(*args: Tensor | None) -> tuple[checks.Named, checks.Named]:
    """For arguments that start with the input, the weight and the bias."""
    return {"input": args[0]}, {"weight": args[1], "bias": args[2]}
