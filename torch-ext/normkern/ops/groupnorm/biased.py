"""The operators that finish the result of a convolution which has run without its bias.

Only `patch` calls them, where no gradient is needed. They work in place, and round each sum to the
input's dtype, as PyTorch's separate adds do.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._dispatch import checks, define
from ..._dispatch.overlap import check_writes
from . import formulas, groups
from .arguments import check_inputs


def _check_addend(name: str, addend: Tensor | None, input: Tensor, by_sample: bool) -> None:
    if addend is None:
        return
    checks.has_device(name, addend, input.device)
    checks.has_dtype(name, addend, input.dtype)
    samples, channels = input.shape[:2]
    if addend.shape not in ([(1, channels), (samples, channels)] if by_sample else [(channels,)]):
        raise ValueError(f"{name} must have an element for each channel, not {list(addend.shape)}")
    if channels > 1 and addend.stride(-1) != 1:
        raise ValueError(f"{name} must have dense rows")


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + formulas.along_channels(addend, x)


def _check_groupnorm(input: Tensor, *args: Any) -> None:
    *norm, input_bias, shift = args
    groups.check(input, *norm)
    _check_addend("input_bias", input_bias, input, by_sample=False)
    _check_addend("shift", shift, input, by_sample=True)


def _groupnorm(input: Tensor, *args: Any) -> None:
    _check_groupnorm(input, *args)
    weight, bias, *options, input_bias, shift = args
    read = {"weight": weight, "bias": bias, "input_bias": input_bias, "shift": shift}
    check_writes({"input": input}, {}, read)
    total = _plus(_plus(input, input_bias), shift)
    input.copy_(groups.groupnorm(total, weight, bias, *options)[0])


def _check_add(input: Tensor, input_bias: Tensor, other: Tensor, other_bias: Any) -> None:
    check_inputs(input, None, None, eps=0.0, channel_dim=1)
    checks.has_device("other", other, input.device)
    checks.has_dtype("other", other, input.dtype)
    checks.has_shape("other", other, input.shape)
    _check_addend("input_bias", input_bias, input, by_sample=False)
    _check_addend("other_bias", other_bias, input, by_sample=False)


def _add(input: Tensor, input_bias: Tensor, other: Tensor, other_bias: Any) -> None:
    _check_add(input, input_bias, other, other_bias)
    read = {"input_bias": input_bias, "other": other, "other_bias": other_bias}
    check_writes({"input": input}, {}, read)
    input.copy_(_plus(input, input_bias) + _plus(other, other_bias))


# The GroupNorm of `input + input_bias + shift`, where `shift` is `[N, C]` or `[1, C]`.
biased_groupnorm = define(
    "groupnorm",
    "biased_groupnorm(Tensor(a!) input, Tensor? weight, Tensor? bias, int num_groups, float eps,"
    " int flags, Tensor input_bias, Tensor? shift) -> ()",
    cpu=_groupnorm,
    fake=_check_groupnorm,
    gradient=None,
)
# `(input + input_bias) + (other + other_bias)`.
biased_add = define(
    "groupnorm",
    "biased_add(Tensor(a!) input, Tensor input_bias, Tensor other, Tensor? other_bias) -> ()",
    cpu=_add,
    fake=_check_add,
    gradient=None,
)
