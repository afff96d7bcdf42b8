"""Runs RMSNorm, and prints its speed beside PyTorch's and a copy's, and its error against fp64."""

import sys

import torch
import torch.nn.functional as F

import normkern
from normkern._doctor.timing import EPS, draw_inputs, print_speeds


def main() -> int:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running the CUDA kernel on {torch.cuda.get_device_name()}.")
    else:
        print("torch sees no CUDA GPU, so this runs the plain PyTorch path on the CPU.")

    x, weight = draw_inputs(torch.device("cuda" if on_gpu else "cpu"))
    print_speeds(x, weight)

    result = normkern.rmsnorm(x, weight, EPS)
    exact = F.rms_norm(x.double(), weight.shape, weight.double(), EPS)
    error = ((result - exact).norm() / exact.norm()).item()
    equal = (result == exact.bfloat16()).double().mean().item()
    print(f"  relative error {error:.2e}; {equal:.3%} of the elements equal fp64's, rounded")
    return 0 if equal >= 0.998 else 1


if __name__ == "__main__":
    sys.exit(main())
