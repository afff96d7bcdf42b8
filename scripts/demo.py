"""Runs RMSNorm, and prints its error against fp64 and its speed beside PyTorch's and a copy's."""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import normkern

EPS = 1e-6
WIDTH = 4096


def seconds_per_call(call: Callable[[], object], on_gpu: bool) -> float:
    calls = 20 if on_gpu else 1
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    samples = []
    for _ in range(7):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)


def main() -> int:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running the CUDA kernel on {torch.cuda.get_device_name()}.")
    else:
        print("torch sees no CUDA GPU, so this runs the plain PyTorch path on the CPU.")

    device, rows = ("cuda", 16384) if on_gpu else ("cpu", 1024)
    torch.manual_seed(0)
    x = torch.randn(rows, WIDTH, dtype=torch.bfloat16, device=device)
    weight = torch.randn(WIDTH, dtype=torch.bfloat16, device=device)

    result = normkern.rmsnorm(x, weight, EPS)
    exact = F.rms_norm(x.double(), (WIDTH,), weight.double(), EPS)
    error = ((result - exact).norm() / exact.norm()).item()
    equal = (result == exact.bfloat16()).double().mean().item()
    print(f"RMSNorm of {rows} x {WIDTH} bf16")
    print(f"  relative error {error:.2e}; {equal:.3%} of the elements equal fp64's, rounded")

    contenders: dict[str, Callable[[], object]] = {
        "normkern": lambda: normkern.rmsnorm(x, weight, EPS),
        "F.rms_norm": lambda: F.rms_norm(x, (WIDTH,), weight, EPS),
        "copy": x.clone,
    }
    for name, call in contenders.items():
        seconds = seconds_per_call(call, on_gpu)
        print(f"  {name:<11}{seconds * 1e6:10.1f} us {2 * x.nbytes / seconds / 1e9:8.1f} GB/s")
    return 0 if equal >= 0.998 else 1


if __name__ == "__main__":
    sys.exit(main())
