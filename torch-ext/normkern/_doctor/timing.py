"""Times RMSNorm beside PyTorch's, and beside a copy, which moves the same bytes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.rmsnorm import rmsnorm

EPS = 1e-6
_WIDTH = 4096
# 128 MiB in and out: more than a GPU's L2 cache, and little for one that shares the host's memory.
_GPU_ROWS = 8192
_CPU_ROWS = 1024


def draw_inputs(device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows and the weight to time."""
    generator = torch.Generator(device).manual_seed(0)
    rows = _GPU_ROWS if device.type == "cuda" else _CPU_ROWS
    x = torch.randn(rows, _WIDTH, generator=generator, dtype=torch.bfloat16, device=device)
    return x, torch.randn(_WIDTH, generator=generator, dtype=torch.bfloat16, device=device)


def print_speeds(x: Tensor, weight: Tensor) -> None:
    contenders: dict[str, Callable[[], object]] = {
        "normkern": lambda: rmsnorm(x, weight, EPS),
        "F.rms_norm": lambda: F.rms_norm(x, weight.shape, weight, EPS),
        "copy": x.clone,
    }
    times = {name: _seconds_per_call(call, x.device) for name, call in contenders.items()}
    print(f"RMSNorm of {x.shape[0]} x {x.shape[1]} bf16")
    for name, seconds in times.items():
        speed = f"{2 * x.nbytes / seconds / 1e9:8.1f} GB/s {times['copy'] / seconds:6.0%} of a copy"
        print(f"  {name:<11}{seconds * 1e6:10.1f} us {speed}")


def _seconds_per_call(call: Callable[[], object], device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    calls = 50 if on_gpu else 1

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter()

    samples = []
    for _ in range(7):
        start = now()
        for _ in range(calls):
            call()
        samples.append((now() - start) / calls)
    return statistics.median(samples)
