"""Two streams of tokens that are normalised, rotated and joined. Each writes its part directly."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._probe.isolation import needs_gradient
from ..steps import JoinCall, NormCall, RotationCall
from ..steps.rotation import Rotate
from .rule import Results, Rule, step, tensor


class _TwoStreams(Rule):
    is_exact = True

    cat = step(JoinCall)
    norm = step(NormCall)
    x = tensor()
    other_norm = step(NormCall)
    y = tensor()

    def fill(self, out: Tensor | None, rotations: tuple[Rotate, Rotate]) -> Tensor | None:
        streams = list(zip((self.x, self.y), (self.norm, self.other_norm), rotations))
        if out is None or not all(rotate.can_follow(norm) for _, norm, rotate in streams):
            return None
        tensors = [t for x, norm, rotate in streams for t in (x, norm.weight, *rotate[1:3])]
        if needs_gradient(*tensors):
            return None  # Autograd would copy each part, and so gain nothing on the plain join.
        for part, (x, norm, rotate) in zip(self.parts(out, out.dim()), streams):
            rotate.after(norm, x, out=part)
        return out

    def parts(self, joined: Tensor, rank: int) -> tuple[Tensor, ...]:
        """What belongs to each stream, of a tensor that broadcasts against the joined one."""
        dim = self.cat.dim % rank - rank
        sizes = [self.x.shape[dim], self.y.shape[dim]]
        if joined.dim() < -dim or joined.shape[dim] != sum(sizes):
            return joined, joined
        return tuple(joined.split_with_sizes(sizes, dim))


class JoinThenRotation(_TwoStreams):
    rotate = step(RotationCall)

    def pattern(self) -> Results:
        return self.rotate(self.cat(self.norm(self.x), self.other_norm(self.y)))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        rotate, out = self.rotate, self.rotate.input
        tables = zip(self.parts(rotate.cos, out.dim()), self.parts(rotate.sin, out.dim()))
        first, second = (rotate._replace(cos=cos, sin=sin) for cos, sin in tables)
        return self.fill(out, (first, second))


class RotationThenJoin(_TwoStreams):
    rotate = step(RotationCall)
    other_rotate = step(RotationCall)

    def pattern(self) -> Results:
        return self.cat(self.rotate(self.norm(self.x)), self.other_rotate(self.other_norm(self.y)))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        return self.fill(self.cat.allocate(self.x, self.y), (self.rotate, self.other_rotate))
