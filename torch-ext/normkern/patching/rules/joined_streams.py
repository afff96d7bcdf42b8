"""Two streams of tokens, such as text and image, that are joined. Each writes its part directly."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._probe.isolation import needs_gradient
from ..steps import JoinCall, LinearCall, NormCall, RotationCall, Split
from ..steps.norm_calls import Norm
from ..steps.rotation import Rotate
from .rule import Results, Rule, optional, step, tensor

# cuBLAS chooses its algorithm, and so the order of its sums, by a result's alignment up to this.
_ALIGNMENT = 256


class _TwoNorms(Rule):
    is_exact = True

    cat = step(JoinCall)
    norm = step(NormCall)
    x = tensor()
    other_norm = step(NormCall)
    y = tensor()

    def fill(self, out: Tensor | None, *rotations: Rotate | None) -> Tensor | None:
        streams = list(zip((self.x, self.y), (self.norm, self.other_norm), rotations))
        if out is None or not all(_can_write(*stream) for stream in streams):
            return None
        for part, (x, norm, rotate) in zip(self.parts(out, out.dim()), streams):
            if rotate is None:
                operands = (x, *norm.parameters(), None, None)
                norm.operators.norm_out(part, None, *operands, *norm.pack_alone())
            else:
                rotate.after(norm, x, out=part)
        return out

    def parts(self, joined: Tensor, rank: int) -> tuple[Tensor, ...]:
        """What belongs to each stream, of a tensor that broadcasts against the joined one."""
        dim = self.cat.dim % rank - rank
        sizes = [self.x.shape[dim], self.y.shape[dim]]
        if joined.dim() < -dim or joined.shape[dim] != sum(sizes):
            return joined, joined
        return tuple(joined.split_with_sizes(sizes, dim))


class JoinThenRotation(_TwoNorms):
    rotate = step(RotationCall)

    def pattern(self) -> Results:
        return self.rotate(self.cat(self.norm(self.x), self.other_norm(self.y)))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        rotate, out = self.rotate, self.rotate.input
        tables = zip(self.parts(rotate.cos, out.dim()), self.parts(rotate.sin, out.dim()))
        return self.fill(out, *(rotate._replace(cos=cos, sin=sin) for cos, sin in tables))


class NormsThenJoin(_TwoNorms):
    rotate = optional(step(RotationCall))
    other_rotate = optional(step(RotationCall))

    def pattern(self) -> Results:
        streams = (self.norm(self.x), self.rotate), (self.other_norm(self.y), self.other_rotate)
        return self.cat(*(x if rotate is None else rotate(x) for x, rotate in streams))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        return self.fill(self.cat.allocate(self.x, self.y), self.rotate, self.other_rotate)


class ProjectionsThenJoin(Rule):
    """Attention's values. A matrix product needs a contiguous part, so there must be one sample."""

    is_exact = True

    cat = step(JoinCall)
    split = step(Split)
    linear = step(LinearCall)
    x = tensor()
    other_split = step(Split)
    other_linear = step(LinearCall)
    y = tensor()

    def pattern(self) -> Results:
        first, second = self.linear(self.x), self.other_linear(self.y)
        return self.cat(self.split(first), self.other_split(second))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        streams = (self.x, self.linear), (self.y, self.other_linear)
        width = self.linear.weight.shape[0]
        if not all(linear.takes(x) and linear.weight.shape[0] == width for x, linear in streams):
            return None
        first = self.split(self.linear.allocate(self.x))
        out = self.cat.allocate(first, self.other_split(self.other_linear.allocate(self.y)))
        if out is None or math.prod(out.shape[: self.cat.dim]) != 1:
            return None
        if first.numel() * dtype.itemsize % _ALIGNMENT:
            return None
        parts = out.view(-1, width).split_with_sizes([x.shape[:-1].numel() for x, _ in streams])
        for part, (x, linear) in zip(parts, streams):
            linear.write(x, part)
        return out


def _can_write(x: Tensor, norm: Norm, rotate: Rotate | None) -> bool:
    tables = () if rotate is None else (rotate.cos, rotate.sin)
    if needs_gradient(x, norm.weight, norm.bias, *tables):
        return False  # Autograd would copy each part, and so gain nothing on the plain join.
    if rotate is None:
        return norm.recipe.dtype is x.dtype and norm.recipe.takes(x)
    return rotate.can_follow(norm)
