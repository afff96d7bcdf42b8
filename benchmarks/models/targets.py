"""What a patched model has to reach. Each target is a ratio of wall times within one run."""

import math
from typing import NamedTuple

from benchmarks.models import variants as v
from benchmarks.models.results import Record, Result
from benchmarks.models.workloads import WORKLOADS

# Well above bf16's noise, and below the distance that a wrong norm makes.
MOST_DISTANCE = 0.2
MOST_QUANTIZED_DISTANCE = 0.5


class Target(NamedTuple):
    workload: str
    variant: str
    baseline: str
    least_speedup: float


class Verdict(NamedTuple):
    text: str
    speedup: float | None = None
    error: float | None = None  # The speed-up's standard error.


def _wherever_run(variant: str, baseline: str, least_speedup: float) -> list[Target]:
    return [
        Target(name, variant, baseline, least_speedup)
        for name, workload in WORKLOADS.items()
        if {variant, baseline} <= set(workload.variants)
    ]


AS_FAST_AS_COMPILE = (
    *("qwen3-prefill", "llama-prefill", "qwen3-training", "llama-training"),
    *("flux", "qwen-image", "wan", "ltx-video"),
)
EAGER_GENERATE = ("qwen3-generate", "llama-generate", "qwen3-moe-generate", "gpt-oss-generate")
TARGETS = (
    *_wherever_run(v.PATCHED, v.STOCK, 0.98),
    Target("qwen3-generate", v.PATCHED, v.STOCK, 1.7),
    Target("qwen3-generate", v.PATCHED, v.RMS_NORM, 1),
    *(Target(name, v.PATCHED, v.COMPILE, 1 / 1.05) for name in AS_FAST_AS_COMPILE),
    *_wherever_run(v.PATCHED, v.LIGER, 1),
    *_wherever_run(v.PATCHED_COMPILE, v.COMPILE, 0.98),
    *(Target(name, v.FP8, v.PATCHED, 1 / 1.1) for name in EAGER_GENERATE),
    *_wherever_run(v.FP8_WEIGHT_ONLY, v.PATCHED, 1 / 1.05),
    *_wherever_run(v.NVFP4, v.PATCHED, 1 / 1.05),
    Target("qwen3-8b-prefill", v.FP8, v.PATCHED, 1),
    Target("flux", v.FP8, v.PATCHED, 1),
    Target("qwen3-prefill", v.FP8, v.STOCK, 2.4),
    Target("llama-prefill", v.FP8, v.STOCK, 2.0),
    Target("qwen3-prefill", v.FP8, v.TORCHAO_COMPILE, 1 / 1.03),
    Target("llama-prefill", v.FP8, v.TORCHAO_COMPILE, 1 / 1.03),
    Target("flux-vae", v.PATCHED, v.STOCK, 2.45),
    Target("flux-vae", v.PATCHED, v.COMPILE, 1),
    Target("flux-vae", v.PATCHED_CHANNELS_LAST, v.STOCK, 3),
    Target("wan-vae", v.PATCHED, v.STOCK, 1.3),
    Target("ltx-video-vae", v.PATCHED, v.STOCK, 1.25),
)


def judge(target: Target, records: dict[str, Record]) -> Verdict:
    record = records.get(target.workload, Record(target.workload, {}))
    result = record.variants.get(target.variant, Result())
    baseline = record.variants.get(target.baseline, Result())
    if result.error:
        return Verdict("MISSED: failed")
    if is_wrong(target.variant, result):
        return Verdict("MISSED: wrong result")
    speedup = ratio(baseline.wall_ms, result.wall_ms)
    if speedup is None:
        return Verdict("no figure" if record.error or baseline.error else "not run")
    error = speedup * math.hypot(result.wall_error or 0, baseline.wall_error or 0)
    return Verdict("met" if speedup >= target.least_speedup else "MISSED", speedup, error)


def is_wrong(variant: str, result: Result) -> bool:
    """Written so that a distance of NaN is wrong."""
    most = MOST_QUANTIZED_DISTANCE if variant in v.QUANTIZED else MOST_DISTANCE
    return result.distance is not None and not result.distance <= most


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
