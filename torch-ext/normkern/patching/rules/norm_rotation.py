"""The norm of queries or keys, of each head or across them, and the rotation after it."""

from __future__ import annotations

import torch

from ..steps import NormCall, RotationCall, Split, Transpose
from .rule import Results, Rule, optional, step, tensor


class NormThenRotation(Rule):
    is_exact = True

    norm = step(NormCall)
    x = tensor()
    rotate = step(RotationCall)
    split = optional(step(Split))
    transpose = optional(step(Transpose))

    def pattern(self) -> Results:
        y = self.norm(self.x)
        y = y if self.split is None else self.split(y)
        return self.rotate(y if self.transpose is None else self.transpose(y))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        norm, rotate, viewed = self.norm, self.rotate, self.rotate.input
        if not rotate.can_follow(norm):
            return None
        if viewed is not self.x and norm.weight is not None and norm.weight.dim() > 1:
            return None  # A weight for each head would have to be viewed too.
        if viewed.shape[-1] == self.x.shape[-1]:
            return rotate.after(norm, viewed)
        if self.transpose is None:
            return rotate.after(norm, self.x, heads=viewed.shape[-2]).view(viewed.shape)

        # The kernel needs a row's heads side by side, so the tables are transposed in their place.
        heads = self.transpose(viewed)
        undoes_itself = heads.shape[:-2] == self.x.shape[:-1] and heads.is_contiguous()
        if not undoes_itself or rotate.recipe.turn.rotation.contiguous:
            return None
        cos, sin = (self.transpose(t.expand(*viewed.shape[:-1], -1)) for t in rotate[1:3])
        rotated = rotate._replace(cos=cos, sin=sin).after(norm, self.x, heads=heads.shape[-2])
        return self.transpose(rotated.view(heads.shape))
