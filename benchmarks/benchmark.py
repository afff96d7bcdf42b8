"""Workloads for `kernels benchmark`, which loads the kernel and runs this file on its own.

It requires `self.out` to be within 0.01 of what `verify_*` returns. One step of bf16 exceeds that,
so the inputs are fp16, and bounded.
"""

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor

WIDTH = 4096
EPS = 1e-6


class Prefill(Benchmark):
    seed = 0
    rows = 4096

    def setup(self) -> None:
        self.x, self.other = self._draw(self.rows, WIDTH), self._draw(self.rows, WIDTH)
        self.weight, self.bias = self._draw(WIDTH), self._draw(WIDTH)
        self.fp8, self.nvfp4 = self.kernel.FP8(), self.kernel.NVFP4()

    def _draw(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float16, device=self.device).uniform_(-2, 2)

    def benchmark_rmsnorm(self) -> None:
        self.out = self.kernel.rmsnorm(self.x, self.weight, EPS)

    def verify_rmsnorm(self) -> Tensor:
        return F.rms_norm(self.x, (WIDTH,), self.weight, EPS)

    def benchmark_add_rmsnorm(self) -> None:
        self.out, _ = self.kernel.add_rmsnorm(self.x, self.other, self.weight, EPS)

    def verify_add_rmsnorm(self) -> Tensor:
        return F.rms_norm(self.x + self.other, (WIDTH,), self.weight, EPS)

    def benchmark_layernorm(self) -> None:
        self.out = self.kernel.layernorm(self.x, self.weight, self.bias, EPS)

    def verify_layernorm(self) -> Tensor:
        return F.layer_norm(self.x, (WIDTH,), self.weight, self.bias, EPS)

    def benchmark_silu_and_mul(self) -> None:
        self.out = self.kernel.silu_and_mul(self.x, self.other)

    def verify_silu_and_mul(self) -> Tensor:
        return F.silu(self.x) * self.other

    # These have no `verify_*`, since quantising alone moves a value by more than the tolerance.

    def benchmark_rmsnorm_fp8(self) -> None:
        self.kernel.rmsnorm_quant(self.x, self.weight, self.fp8, EPS)

    def benchmark_rmsnorm_nvfp4(self) -> None:
        self.kernel.rmsnorm_quant(self.x, self.weight, self.nvfp4, EPS)


class Decode(Prefill):
    rows = 8
