"""The rotation and its gradients in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from .options import Rotation

Pair = tuple[Tensor, Tensor]


def rotate(input: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation) -> Tensor:
    """The result has the input's dtype."""
    width = rotation.rotary_dim or input.shape[-1]
    reads, writes = _adjacency(rotation)
    cos1, cos2 = _angles(cos, width, writes)
    sin1, sin2 = _angles(sin, width, writes)
    if rotation.transposed:
        reads, writes, sin1, sin2 = writes, reads, -sin2, -sin1
    a, b = _split(input.narrow(-1, 0, width), reads)

    def member(of_a: Tensor, of_b: Tensor) -> Tensor:
        if rotation.stepwise:
            return (a * of_a + b * of_b).float()
        exact = a.double() if rotation.contracted else a.float()
        return (exact * of_a + b.float() * of_b).float()

    # Columns are joined in fp32, because the CPU's autocast refuses the other 16-bit dtype there.
    turned = _join(member(cos1, -sin1), member(sin2, cos2), writes)
    if width < input.shape[-1]:
        turned = torch.cat((turned, input.narrow(-1, width, input.shape[-1] - width).float()), -1)
    return turned.to(input.dtype)


def table_gradients(
    grad: Tensor, input: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation
) -> Pair:
    """The gradients of cos and sin, in fp32."""
    width = rotation.rotary_dim or input.shape[-1]
    reads, writes = _adjacency(rotation)
    a, b = _split(input.narrow(-1, 0, width).float(), reads)
    of_first, of_second = _split(grad.narrow(-1, 0, width).float(), writes)

    def gather(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
        terms = _join(first, second, writes) if table.shape[-1] == width else first + second
        return terms.sum_to_size(table.shape)

    return gather(cos, of_first * a, of_second * b), gather(sin, -of_first * b, of_second * a)


def _adjacency(rotation: Rotation) -> tuple[bool, bool]:
    """Whether a pair's members are neighbours in the input, and in the result and full tables."""
    return rotation.pairing != "halves", rotation.pairing == "adjacent"


def _angles(table: Tensor, width: int, adjacent: bool) -> Pair:
    return _split(table, adjacent) if table.shape[-1] == width else (table, table)


def _split(rows: Tensor, adjacent: bool) -> Pair:
    if adjacent:
        return rows[..., 0::2], rows[..., 1::2]
    first, second = rows.chunk(2, -1)
    return first, second


def _join(first: Tensor, second: Tensor, adjacent: bool) -> Tensor:
    if adjacent:
        return torch.stack((first, second), -1).reshape(*first.shape[:-1], 2 * first.shape[-1])
    return torch.cat((first, second), -1)
