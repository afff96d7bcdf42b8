"""What counts as agreeing with the CPU path. All comparing is done on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

# In fp32 the order of a sum matters more than the last rounding.
_FP32_TOLERANCE = 1e-5
_ELEMENT_SLACK = 8  # One element may be this much further off than a whole tensor.


class Mismatch(Exception):
    """A result differs from the CPU path's."""


def require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    """Allows a rounding: overall, and so that one bad element in a million shows, in each."""
    _require_same_kind(name, actual, expected)
    tolerance = max(torch.finfo(expected.dtype).eps, _FP32_TOLERANCE)
    size = expected.float().abs()
    error = (actual.cpu().float() - expected.float()).abs()
    relative = (error.norm() / size.norm()).item()
    if not relative <= tolerance:  # Written so that a NaN fails.
        raise Mismatch(f"{name} has a relative error of {relative:.1e}, over {tolerance:.1e}")
    limit = _ELEMENT_SLACK * tolerance * (size + size.square().mean().sqrt())
    if count := int((error > limit).sum()):
        raise Mismatch(f"{name} is wrong in {count} of {error.numel()} elements")


def require_identical(name: str, actual: Tensor, expected: Tensor) -> None:
    _require_same_kind(name, actual, expected)
    ours, theirs = (t.cpu().flatten().contiguous().view(torch.uint8) for t in (actual, expected))
    if count := int((ours != theirs).sum()):
        raise Mismatch(f"{name} differs in {count} of {ours.numel()} bytes")


def _require_same_kind(name: str, actual: Tensor, expected: Tensor) -> None:
    ours, theirs = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
    if ours != theirs:
        raise Mismatch(f"{name} is {ours}, not {theirs}")
