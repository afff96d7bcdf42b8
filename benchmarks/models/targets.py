"""What a patched model has to reach. Each target is a ratio within one run on one GPU."""

from typing import Literal, NamedTuple

from benchmarks.models import variants as v
from benchmarks.models.results import Record, Result
from benchmarks.models.workloads import WORKLOADS

# Well above bf16's noise, and below the distance of about 1 that a wrong norm makes.
MOST_DISTANCE = 0.2
# Random weights amplify FP8's error, to about 0.25 in the language models' few blocks.
MOST_QUANTIZED_DISTANCE = 0.5


class Target(NamedTuple):
    workload: str
    variant: str
    baseline: str
    least_speedup: float
    clock: Literal["kernel", "wall", "paired wall"] = "kernel"


AS_FAST_AS_COMPILE = (
    *("qwen3-prefill", "qwen3-training", "qwen3-graph"),
    *("llama-prefill", "llama-training", "llama-graph"),
    *("flux", "wan", "ltx-video", "qwen-image"),
)
TARGETS = (
    *(Target(name, v.PATCHED, v.COMPILE, 1 / 1.03) for name in AS_FAST_AS_COMPILE),
    Target("qwen3-training", v.PATCHED, v.LIGER, 1),
    Target("llama-training", v.PATCHED, v.LIGER, 1),
    Target("qwen3-decode", v.PATCHED, v.STOCK, 1.85, "wall"),
    Target("qwen3-decode", v.PATCHED, v.RMS_NORM, 1, "wall"),
    Target("qwen3-prefill", v.FP8, v.STOCK, 2.4),
    Target("llama-prefill", v.FP8, v.STOCK, 2.0),
    Target("qwen3-prefill", v.FP8, v.TORCHAO_COMPILE, 1 / 1.03),
    Target("llama-prefill", v.FP8, v.TORCHAO_COMPILE, 1 / 1.03),
    Target("sdxl", v.PATCHED, v.STOCK, 1),
    Target("sdxl-training", v.PATCHED, v.STOCK, 1),
    Target("flux-vae", v.PATCHED, v.STOCK, 2.2),
    Target("flux-vae", v.PATCHED, v.COMPILE, 1),
    Target("flux-vae", v.PATCHED_CHANNELS_LAST, v.STOCK, 2.7),
    Target("wan-vae", v.PATCHED, v.STOCK, 1.3),
    Target("ltx-video-vae", v.PATCHED, v.STOCK, 1.25),
    *(
        Target(name, v.PATCHED_COMPILE, v.COMPILE, 1 / 1.02, "paired wall")
        for name, workload in WORKLOADS.items()
        if v.PATCHED_COMPILE in workload.variants
    ),
)


def judge(target: Target, records: dict[str, Record]) -> tuple[float | None, str]:
    """The speed-up, if it was measured, and the verdict."""
    record = records.get(target.workload, Record(target.workload, {}))
    result = record.variants.get(target.variant, Result())
    baseline = record.variants.get(target.baseline, Result())
    speedup = {
        "kernel": ratio(baseline.kernel_ms, result.kernel_ms),
        "wall": ratio(baseline.wall_ms, result.wall_ms),
        "paired wall": result.paired_speedup,
    }[target.clock]
    if result.error:
        return speedup, "MISSED: failed"
    if is_wrong(target.variant, result):
        return speedup, "MISSED: wrong result"
    if speedup is None:
        return None, "no figure" if record.error or baseline.error else "not run"
    verdict = "met" if speedup >= target.least_speedup else "MISSED"
    one_run = target.clock == "paired wall" or result.date == baseline.date
    return speedup, verdict if one_run else f"{verdict}, across runs"


def is_wrong(variant: str, result: Result) -> bool:
    """Written so that a distance of NaN is wrong."""
    most = MOST_QUANTIZED_DISTANCE if variant in v.QUANTIZED else MOST_DISTANCE
    return result.distance is not None and not result.distance <= most


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
