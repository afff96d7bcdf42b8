"""The list of workloads: how each is built, its variants, and the GPU memory that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.models import autoencoders, denoisers, language
from benchmarks.models import variants as v
from benchmarks.models.language import (
    GPT_OSS_20B,
    LLAMA_8B,
    QWEN3_1_7B,
    QWEN3_30B_A3B,
    WHOLE_QWEN3_1_7B,
)
from benchmarks.models.subject import Subject

EAGER = (v.STOCK, v.PATCHED)
COMPILED = (v.COMPILE, v.PATCHED_COMPILE)
USUAL = (*EAGER, *COMPILED)
LANGUAGE = (*EAGER, v.RMS_NORM, *COMPILED)
PREFILL = (*LANGUAGE, *v.QUANTIZED)
GRAPH = (*LANGUAGE, v.FP8)
DECODE = (*EAGER, v.RMS_NORM, v.FP8)
TRAINING = (*EAGER, v.RMS_NORM, v.LIGER, *COMPILED)
LAYOUTS = (*EAGER, v.CHANNELS_LAST, v.PATCHED_CHANNELS_LAST, *COMPILED)


@dataclass(frozen=True)
class Workload:
    build: Callable[[torch.device, bool], Subject]
    variants: tuple[str, ...]
    # Estimates, rounded up. The weights stay on the GPU; the rest is freed after each request.
    weights_gib: float
    working_gib: float
    # A step that waits on the host is noisier, and is timed for this many times as long.
    patience: float = 1


WORKLOADS = {
    "qwen3-prefill": Workload(partial(language.prefill, QWEN3_1_7B), PREFILL, 1.7, 1),
    "qwen3-training": Workload(partial(language.training, QWEN3_1_7B), TRAINING, 0.9, 10),
    "qwen3-graph": Workload(partial(language.graph_decode, QWEN3_1_7B), GRAPH, 1.4, 0.5),
    "qwen3-decode": Workload(
        partial(language.eager_decode, WHOLE_QWEN3_1_7B), DECODE, 4.8, 1, patience=5
    ),
    "qwen3-generate": Workload(
        partial(language.generate, {**QWEN3_1_7B, "num_hidden_layers": 4}),
        COMPILED,
        0.6,
        0.5,
        patience=3,
    ),
    "llama-prefill": Workload(partial(language.prefill, LLAMA_8B), PREFILL, 3.5, 1.5),
    "llama-training": Workload(partial(language.training, LLAMA_8B), TRAINING, 1.8, 9),
    "llama-graph": Workload(partial(language.graph_decode, LLAMA_8B), GRAPH, 2.8, 0.5),
    "qwen3-moe-prefill": Workload(partial(language.prefill, QWEN3_30B_A3B), USUAL, 2.4, 2),
    # Its attention is eager and stores every score, which would dominate longer sequences.
    "gpt-oss-prefill": Workload(
        partial(language.prefill, GPT_OSS_20B, batch=(16, 512)), USUAL, 3.2, 3
    ),
    "flux": Workload(denoisers.flux, (*USUAL, *v.QUANTIZED), 4.3, 1),
    "wan": Workload(denoisers.wan, USUAL, 0.5, 1),
    "ltx-video": Workload(denoisers.ltx_video, USUAL, 1.1, 1),
    "qwen-image": Workload(denoisers.qwen_image, USUAL, 2.0, 1),
    "sdxl": Workload(denoisers.sdxl, EAGER, 1.8, 2),
    "sdxl-training": Workload(denoisers.sdxl_training, EAGER, 1.8, 6),
    "flux-vae": Workload(autoencoders.flux, LAYOUTS, 0.5, 5),
    "wan-vae": Workload(autoencoders.wan, EAGER, 0.3, 8),
    "ltx-video-vae": Workload(autoencoders.ltx_video, EAGER, 0.8, 4),
}
