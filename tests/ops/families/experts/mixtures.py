"""The arguments of a call. They are made on the CPU, so every device gets the same."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

import normkern as nk
from ops.families.linear import weights as matrices
from ops.reference import codes
from ops.support.formats import ROW_PADDED_FORMATS
from ops.support.tensors import BF16, randn

PLAIN = ("plain", "transposed")
BY_EXPERT = "nvfp4-by-expert"  # Swizzled, with one fp32 scale for each expert.
# Each has kernels of its own, or a way of its own to find the scales.
KINDS = (*PLAIN, *matrices.KINDS, BY_EXPERT)
# Padding flattens a result, so those formats cannot hold a stack.
ALL_KINDS = (
    *PLAIN,
    *(f for f in matrices.WEIGHT_FORMATS if f not in ROW_PADDED_FORMATS),
    BY_EXPERT,
)

# Rounding lowers the limits, so no value equals one. PyTorch's releases disagree about the
# gradient there.
GPT_OSS = {"gate": "even", "limit": 2.6, "alpha": 1.702, "up_offset": 1.0}
GATINGS = {
    "silu": {},
    "gpt-oss": GPT_OSS,
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "second": {"gate": "second"},
    "even": {"gate": "even"},
    "limit": {"limit": 1.3},
    "alpha": {"alpha": 1.702},
    "up_offset": {"up_offset": 1.0},
}
SPREADS = ("even", "skewed", "all on one", "with strays", "only strays")


class Routing(NamedTuple):
    tokens: int
    top: int
    experts: int
    spread: str = "even"

    def index(self, dtype=torch.int64):
        """A stray is an index outside the experts."""
        shape, experts = (self.tokens, self.top), self.experts
        if self.spread == "all on one":
            return torch.full(shape, experts - 1, dtype=dtype)
        if self.spread == "skewed":  # The odd experts get no token.
            return (torch.rand(shape) ** 3 * experts).to(dtype) // 2 * 2
        index = torch.rand(self.tokens, max(experts, self.top)).argsort()[:, : self.top] % experts
        if self.spread != "even":
            strays = [-1, experts, 2**16, 2**31 - 1, -(2**31)]
            strays += [2**32, 1 - 2**32] * (dtype == torch.int64)  # Their low halves are experts.
            is_kept = torch.rand(shape) < (0.7 if self.spread == "with strays" else 0)
            index = index.where(is_kept, torch.tensor(strays)[torch.randint(len(strays), shape)])
        return index.to(dtype).contiguous()


@dataclasses.dataclass(frozen=True)
class Experts:
    """With `is_exact`, fp32 holds every partial sum of the first product, in any order."""

    kind: str = "plain"
    dtype: torch.dtype = BF16
    hidden: int = 288  # By default, neither width fills its last tile of rows or of columns.
    inner: int = 160
    bias_dtype: torch.dtype | None = None
    is_exact: bool = False

    def weights(self, count, device):
        hidden, inner = self._fitting(self.hidden), self._fitting(self.inner)
        found = {}
        for name, (rows, width) in {
            "gate_up": (2 * inner, hidden),
            "down": (hidden, inner),
        }.items():
            found[name] = self._stack(count, rows, width, device)
            if self.bias_dtype:
                found[f"{name}_bias"] = randn((count, rows), self.bias_dtype, device, spread=0.5)
        return found

    def tokens(self, routing, device, index_dtype=torch.int64, routing_dtype=None):
        """The gates come out with a spread of one or two."""
        shape = routing.tokens, self._fitting(self.hidden)
        if self.is_exact:
            input = torch.randint(-4, 5, shape) * 2.0 ** -round(math.log2(6 * shape[1] ** 0.5))
        else:
            input = torch.randn(shape)
        weights = torch.rand(routing.tokens, routing.top) + 0.25
        return {
            "input": input.to(self.dtype).to(device),
            "index": routing.index(index_dtype).to(device),
            "routing_weights": weights.to(routing_dtype or self.dtype).to(device),
        }

    def arguments(self, routing, device, **dtypes):
        return {**self.tokens(routing, device, **dtypes), **self.weights(routing.experts, device)}

    @property
    def _format(self):
        return "nvfp4-static-swizzled" if self.kind == BY_EXPERT else self.kind

    def _fitting(self, width):
        return width if self.kind in PLAIN else matrices.fitting(width, self._format)

    def _stack(self, count, rows, width, device):
        shape = count, rows, width
        if self.kind in PLAIN:
            if self.is_exact:
                values = torch.cat([codes.E2M1, -codes.E2M1]).float()[torch.randint(16, shape)]
            else:
                values = torch.randn(shape) * 1.5 / width**0.5
            stack = values.to(self.dtype).to(device)
            return stack if self.kind == "plain" else stack.mT.contiguous().mT
        sizes = self._format, count * rows, width, device
        if self.is_exact:
            stack = stacked(matrices.dyadic_weight(*sizes), count)
        else:
            stack = stacked(matrices.random_weight(*sizes, spread=4 / width**0.5), count)
        if self.kind != BY_EXPERT:
            return stack
        factors = 2.0 ** (torch.arange(count, device=device) % 3 - 1).view(-1, 1, 1)
        return dataclasses.replace(
            stack, format=nk.NVFP4(swizzled=True), scale=stack.scale * factors
        )


def stacked(matrix, count):
    """What `quantize` makes of the same rows as `[count, N, K]`."""
    parts = {"data": matrix.data}
    if matrix.scale is not None and matrix.scale.dim() == 2:
        parts["scale"] = matrix.scale
    if matrix.block_scale is not None and not matrix.format.swizzled:
        parts["block_scale"] = matrix.block_scale
    return dataclasses.replace(matrix, **{n: t.unflatten(0, (count, -1)) for n, t in parts.items()})
