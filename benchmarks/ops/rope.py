"""Rotary embedding, alone and after a QK-norm. Shapes are [batch, tokens, heads, head width]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case, Pieces
from benchmarks.inputs import Draw
from benchmarks.ops.rmsnorm import rmsnorm

# The heads of a fused projection that lie between one token's slice and the next one's.
OTHER_HEADS = 8


@dataclass(frozen=True, kw_only=True)
class Rotating(Case):
    """An op whose last inputs are cos and sin.

    `tables` is "full" if they hold each angle twice (Llama, FLUX), and "half" if once (gpt-oss).
    "strided" ones are full, but only every other column is used (Wan). The samples and heads share
    all of those; "per_head" tables are full and as large as the input (LTX-Video).
    """

    constants = 2
    row_dims = 2
    # A pair's two products are rounded before they cancel, and a check covers a million elements.
    element_limit = 4.0

    layout: Literal["dense", "qkv"] = "dense"
    pairing: Literal["halves", "adjacent"] = "halves"
    rotary_dim: int | None = None
    tables: Literal["full", "half", "strided", "per_head"] = "full"
    table_dtype: torch.dtype = torch.bfloat16

    @property
    def turned(self) -> int:
        return self.rotary_dim or self.width

    @property
    def table_shape(self) -> tuple[int, ...]:
        leading = self.shape[:-1] if self.tables == "per_head" else (self.shape[1], 1)
        return *leading, self.turned // 2 if self.tables == "half" else self.turned

    @property
    def table_bytes(self) -> int:
        return 2 * math.prod(self.table_shape) * self.table_dtype.itemsize

    @property
    def keywords(self) -> dict[str, Any]:
        """normkern's, with the formula's rounding: fp32 tables promote every step but the last."""
        rounding = "stepwise" if self.table_dtype == self.dtype else "once"
        return {"pairing": self.pairing, "rotary_dim": self.turned, "rounding": rounding}

    def draw_heads(self, draw: Draw) -> Tensor:
        batch, tokens, heads, width = self.shape
        others = OTHER_HEADS if self.layout == "qkv" else 0
        return draw.rows((batch, tokens, heads + others, width), self.dtype)[:, :, :heads]

    def draw_tables(self, draw: Draw) -> tuple[Tensor, Tensor]:
        angles = draw.angles((*self.table_shape[:-1], self.turned // 2))
        if self.tables != "half":
            angles = self._join(angles, angles)
        return angles.cos().to(self.table_dtype), angles.sin().to(self.table_dtype)

    def used(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return (cos[..., 0::2], sin[..., 1::2]) if self.tables == "strided" else (cos, sin)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        whole = self.turned == self.width
        part = x if whole else x[..., : self.turned]
        (a, b), (cos, sin) = self._split(part), self.used(cos, sin)
        if cos.shape[-1] == self.turned:
            part = part * cos + self._join(-b, a) * sin
        else:
            part = self._join(a * cos - b * sin, b * cos + a * sin)
        part = part.to(x.dtype)
        return part if whole else torch.cat((part, x[..., self.turned :]), -1)

    def one_for_each_pair(self, table: Tensor) -> Tensor:
        """A table as the peers take it: dense, and [tokens, pairs]."""
        return (table if self.tables == "half" else self._split(table)[0])[:, 0].contiguous()

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.chunk(2, -1) if self.pairing == "halves" else _pairs(rows).unbind(-1)

    def _join(self, first: Tensor, second: Tensor) -> Tensor:
        if self.pairing == "halves":
            return torch.cat((first, second), -1)
        return torch.stack((first, second), -1).flatten(-2)


@dataclass(frozen=True, kw_only=True)
class Rope(Rotating):
    """FlashInfer and Liger rotate queries and keys in one launch, so they get two sets of heads."""

    name = "rope"
    built_by_nvcc = ("flashinfer",)

    inplace: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return self.draw_heads(draw), *self.draw_tables(draw)

    @property
    def formula(self) -> Callable[..., Tensor]:
        return lambda x, cos, sin: self.rotate(x, cos, sin)

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + self.table_bytes

    @property
    def bytes_moved_backward(self) -> int:
        """The incoming gradient takes the input's place."""
        return self.bytes_moved

    def offers(self, implementation: str) -> bool:
        if implementation in ("flashinfer", "quack", "liger") and self.tables == "per_head":
            return False
        if implementation == "liger":
            return self.pairing == "halves"
        return super().offers(implementation)

    def normkern(self, x: Tensor, cos: Tensor, sin: Tensor) -> Call:
        out = x if self.inplace else None
        return partial(nk.rope, x, *self.used(cos, sin), **self.keywords, out=out)

    def flashinfer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Call:
        rope = import_module("flashinfer.rope")
        batch, tokens = self.shape[:2]
        positions = torch.arange(tokens, dtype=torch.int32, device=x.device).repeat(batch)
        q, k = (heads.view(batch * tokens, -1) for heads in _queries_and_keys(x))
        table = torch.cat([self.one_for_each_pair(each) for each in (cos, sin)], -1).float()
        arguments = (positions, q, k, self.width, table, self.pairing == "halves")

        def call() -> Tensor | Pieces:
            if not self.inplace:
                return Pieces(rope.apply_rope_with_cos_sin_cache(*arguments), dim=-1)
            rope.apply_rope_with_cos_sin_cache_inplace(*arguments)
            return x

        return call

    def quack(self, x: Tensor, cos: Tensor, sin: Tensor) -> Call:
        rope = import_module("quack.rotary").apply_rotary_emb
        tables = map(self.one_for_each_pair, (cos, sin))
        return partial(rope, x, *tables, self.pairing == "adjacent", self.inplace)

    def liger(self, x: Tensor, cos: Tensor, sin: Tensor) -> Call:
        call = self._liger(*_queries_and_keys(x), cos, sin)
        return lambda: Pieces(call(), dim=-2)

    def liger_backward(self, x: Tensor, cos: Tensor, sin: Tensor, gradient: Tensor) -> Call:
        # As slices of one leaf, the two gradients would be padded and added.
        leaves = [heads.detach().requires_grad_() for heads in _queries_and_keys(x)]
        outputs = self._liger(leaves[0], leaves[1], cos, sin)()
        gradients = _queries_and_keys(gradient)
        return lambda: Pieces(torch.autograd.grad(outputs, leaves, gradients, True), dim=-2)

    def _liger(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Call:
        rope = import_module("liger_kernel.ops.rope").LigerStridedRopeFunction
        tables, token_dim = map(self.one_for_each_pair, (cos, sin)), 1
        return partial(rope.apply, q, k, *tables, self.turned, token_dim)


@dataclass(frozen=True, kw_only=True)
class RMSNormRope(Rotating):
    name = "rmsnorm_rope"

    across_heads: bool = False

    @property
    def span(self) -> int:
        return self.width * (self.shape[-2] if self.across_heads else 1)

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return self.draw_heads(draw), draw.weight(self.span, self.dtype), *self.draw_tables(draw)

    @property
    def formula(self) -> Callable[..., Tensor]:
        def rmsnorm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return self.rotate(rmsnorm(self._spans(x), weight).view(x.shape), cos, sin)

        return rmsnorm_rope

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + self.span * self.dtype.itemsize + self.table_bytes

    @property
    def bytes_moved_backward(self) -> int:
        return super().bytes_moved_backward - self.table_bytes

    def normkern(self, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Call:
        op = partial(nk.rmsnorm_rope, across_heads=self.across_heads, norm_rounding="stepwise")
        return partial(op, x, weight, *self.used(cos, sin), EPS, **self.keywords)

    def unfused(self, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Call:
        norm = partial(nk.rmsnorm, self._spans(x), weight, EPS, rounding="stepwise")
        tables, keywords = self.used(cos, sin), self.keywords
        return lambda: nk.rope(norm().view(x.shape), *tables, **keywords)

    def _spans(self, x: Tensor) -> Tensor:
        return x.flatten(-2) if self.across_heads else x


def _pairs(rows: Tensor) -> Tensor:
    return rows.unflatten(-1, (-1, 2))


def _queries_and_keys(x: Tensor) -> tuple[Tensor, Tensor]:
    """The queries are a power of two of the heads, as in most models, and the keys the rest."""
    queries = 1 << (x.shape[-2] - 1).bit_length() - 1
    return x[..., :queries, :], x[..., queries:, :]
