"""Runs the examination and prints its findings."""

from __future__ import annotations

import os
import platform
from pathlib import Path

import torch

from .._threads import one_thread
from ..quantization import products, trial
from ..quantization.linear import MOST_ROWS_FOR_OUR_KERNEL
from ..quantization.recipes import RECIPES, WEIGHT_ONLY_RECIPES, Recipe, recipe_for
from . import builds, timing
from .checks import CHECKS, Check
from .samples import SAMPLES, Inputs

_DRIVER_NODE = Path("/dev/nvidiactl")


def doctor(device: torch.device | str | None = None) -> bool:
    """Describes the build, checks every op and format against the CPU path, and times RMSNorm.

    `device` defaults to the current GPU, or to the CPU if torch sees none. The findings are
    printed, errors included; the result says whether all is well.
    """
    _show("torch", f"{torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    _show("CUDA", torch.version.cuda or "none in this build of torch")
    try:
        healthy = _examine(_default_device() if device is None else torch.device(device))
    except Exception as error:  # Whatever is broken, the user came here for a diagnosis.
        print(f"\nFAILED: {type(error).__name__}: {error}")
        healthy = False
    if not healthy and builds.prebuilt_library():
        print(f"If this binary is at fault, compile your own:\n  {builds.WAY_OUT}")
    return healthy


def _default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if _DRIVER_NODE.exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise RuntimeError(
            "this machine has an NVIDIA driver, but torch sees no GPU. Install a CUDA build of "
            "torch that the driver supports; for a GB10, that is a build for CUDA 13."
        )
    return torch.device("cpu")


def _examine(device: torch.device) -> bool:
    if device.type == "cuda":
        _describe_gpu(device)
        passed = "Every kernel agrees with the CPU path."
    elif device.type == "cpu":
        why = "the CPU was asked for" if torch.cuda.is_available() else "torch sees no CUDA GPU"
        _show("GPU", "none in use")
        _show("Build", f"the CPU path, in plain PyTorch, because {why}")
        _show("FP4", "in software")
        # A container image is usually prepared on a machine that has no GPU.
        if os.environ.get("NORMKERN_ARCH") and not torch.cuda.is_available():
            _show("Library", str(builds.load().library))
        passed = "The CPU path works. No CUDA kernel was checked."
    else:
        raise ValueError(f"device must be a CUDA GPU or the CPU, not {device}")

    print(f"\nChecks on {device}", flush=True)
    with torch.inference_mode(False), torch.enable_grad(), one_thread():
        samples = [Inputs.draw(sample, device) for sample in SAMPLES]
        failures = sum(not _run(name, check, samples) for name, check in CHECKS.items())
    if failures:
        print(f"\nFAILED: {failures} of {len(CHECKS)} checks.")
        return False
    if device.type == "cuda" and not _try_products(device):
        print("\nFAILED: PyTorch computes a wrong product here. quantize_model does not use it.")
        return False

    print()
    timing.print_speeds(*timing.draw_inputs(device))
    print(f"\n{passed}")
    return True


def _describe_gpu(device: torch.device) -> None:
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    memory = f"{gpu.total_memory / 2**30:.0f} GiB"
    _show("GPU", f"{gpu.name}, sm_{capability}, {gpu.multi_processor_count} SMs, {memory}")
    build = builds.load()
    _show("Build", build.description)
    _show("Library", str(build.library))
    _show("Code", build.describe_code(capability))
    _show("FP4", build.describe_fp4(capability))


def _run(name: str, check: Check, samples: list[Inputs]) -> bool:
    for inputs in samples:
        try:
            check(inputs)
        except Exception as error:  # One broken op should not hide the state of the others.
            reason = str(error).partition("\n")[0] or type(error).__name__
            print(f"  {name:<20}FAILED on {inputs.sample}: {reason}", flush=True)
            return False
    print(f"  {name:<20}ok", flush=True)
    return True


def _try_products(device: torch.device) -> bool:
    """No GPU has a product for every format, so only a wrong result is a fault."""
    print("\nThe matmul that quantize_model gives each format on this GPU")
    failures = {recipe.name: trial.attempt(recipe, device, torch.bfloat16) for recipe in RECIPES}
    for recipe in WEIGHT_ONLY_RECIPES:
        print(f"  {recipe.name:<21}{_describe_matmul(recipe_for(recipe.format), failures)}")
    return all(failure.is_refusal for failure in failures.values() if failure)


def _describe_matmul(default: Recipe, failures: dict[str, trial.Failure | None]) -> str:
    weight_only = "quantized_linear, weight-only"
    if default.name not in failures:
        return weight_only
    if failure := failures[default.name]:
        # A refusal's own text is a cuBLAS call, which tells a user nothing.
        why = "torch._scaled_mm does not take it here" if failure.is_refusal else failure.reason
        return f"{weight_only}; {why}"
    if default.weight_only:
        return f"{weight_only}; torch._scaled_mm with weight_only=False"
    if default.product is products.with_row_scales:
        few = f"quantized_linear for up to {MOST_ROWS_FOR_OUR_KERNEL} rows"
        return f"torch._scaled_mm, with quantised inputs; {few}"
    return "torch._scaled_mm, with quantised inputs"


def _show(label: str, text: str) -> None:
    print(f"{label:<9}{text}", flush=True)
