"""The list of workloads: how each is built, its variants, and the GPU memory that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.models import autoencoders, denoisers, language
from benchmarks.models import variants as v
from benchmarks.models.configs import GPT_OSS_20B, LLAMA_8B, QWEN3_1_7B, QWEN3_8B, QWEN3_30B_A3B
from benchmarks.models.language import compiled_generate, generate, prefill, training
from benchmarks.models.subject import Subject

EAGER = (v.STOCK, v.PATCHED)
EAGER_AND_FP8 = (*EAGER, v.FP8)
EAGER_AND_QUANTIZED = (*EAGER_AND_FP8, *v.WEIGHT_ONLY)
COMPILED = (v.COMPILE, v.PATCHED_COMPILE)
USUAL = (*EAGER, *COMPILED)
PREFILL = (*USUAL, v.FP8, v.TORCHAO_COMPILE)
TRAINING = (*EAGER, v.LIGER, *COMPILED)
LAYOUTS = (*EAGER, v.CHANNELS_LAST, v.PATCHED_CHANNELS_LAST, *COMPILED)


@dataclass(frozen=True)
class Workload:
    build: Callable[[torch.device, bool], Subject]
    variants: tuple[str, ...]
    # Estimates, rounded up. The variants share the weights, and each quantised one adds its codes.
    # Working memory is what a step takes beyond those.
    weights_gib: float
    working_gib: float
    codes_gib: float = 0
    # How many steps run back to back. One is enough where it lasts a quarter of a second.
    steps_per_turn: int = 2
    # A step that waits on the host is noisier, and is timed for this many times as long.
    patience: float = 1


_generation = partial(Workload, working_gib=0.5, steps_per_turn=1, patience=3)

WORKLOADS = {
    "qwen3-generate": _generation(
        partial(generate, QWEN3_1_7B),
        (*EAGER, v.RMS_NORM, v.FP8, *v.WEIGHT_ONLY),
        3.3,
        codes_gib=1.4,
        patience=9,
    ),
    "llama-generate": _generation(
        partial(generate, LLAMA_8B), EAGER_AND_QUANTIZED, 15, codes_gib=6.6
    ),
    "qwen3-moe-generate": _generation(
        partial(generate, QWEN3_30B_A3B), EAGER_AND_FP8, 15.2, codes_gib=7.1
    ),
    "gpt-oss-generate": _generation(
        partial(generate, GPT_OSS_20B), EAGER_AND_FP8, 11.4, codes_gib=4.7
    ),
    "qwen3-compiled-generate": _generation(partial(compiled_generate, QWEN3_1_7B), COMPILED, 3.5),
    "whisper": _generation(language.whisper, EAGER, 2.9, patience=20),
    "bert-1": Workload(partial(language.bert, 1), EAGER, 0.3, 0.2, steps_per_turn=4, patience=5),
    "bert-32": Workload(partial(language.bert, 32), EAGER, 0.3, 0.2, steps_per_turn=4, patience=5),
    "qwen3-8b-prefill": Workload(
        partial(prefill, QWEN3_8B, (1, 2048), cache=True), EAGER_AND_FP8, 15.3, 1, codes_gib=6.5
    ),
    "qwen3-prefill": Workload(
        partial(prefill, QWEN3_1_7B, (4, 2048)), PREFILL, 3.3, 1, codes_gib=1.4
    ),
    "llama-prefill": Workload(
        partial(prefill, LLAMA_8B, (4, 2048)), PREFILL, 15, 1.5, codes_gib=6.6
    ),
    "qwen3-moe-prefill": Workload(partial(prefill, QWEN3_30B_A3B, (4, 2048)), USUAL, 15.2, 2),
    # Its attention is eager and stores every score, which would dominate longer sequences.
    "gpt-oss-prefill": Workload(partial(prefill, GPT_OSS_20B, (16, 512)), USUAL, 11.4, 3.5),
    "qwen3-training": Workload(
        partial(training, QWEN3_1_7B, (4, 2048)), TRAINING, 3.3, 43, steps_per_turn=1
    ),
    # The activations of four sequences would not fit in 80 GB.
    "llama-training": Workload(
        partial(training, LLAMA_8B, (2, 2048)), TRAINING, 15, 36, steps_per_turn=1
    ),
    "flux": Workload(denoisers.flux, (*USUAL, v.FP8), 22.2, 1, codes_gib=8.1),
    "qwen-image": Workload(denoisers.qwen_image, USUAL, 38.1, 1),
    "wan": Workload(denoisers.wan, USUAL, 2.8, 1),
    "ltx-video": Workload(denoisers.ltx_video, USUAL, 3.6, 1),
    "sd15": Workload(denoisers.sd15, EAGER, 1.7, 0.5, patience=8),
    "sdxl": Workload(denoisers.sdxl, EAGER, 4.8, 1, patience=12),
    "sdxl-training": Workload(
        denoisers.sdxl_training, EAGER, 4.8, 8, steps_per_turn=1, patience=12
    ),
    "flux-vae": Workload(autoencoders.flux, LAYOUTS, 0.5, 4),
    "wan-vae": Workload(autoencoders.wan, EAGER, 0.3, 6, steps_per_turn=1),
    "ltx-video-vae": Workload(autoencoders.ltx_video, EAGER, 0.8, 3),
}
