"""The models, and the variants of each in the order in which they are made."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import normkern as nk
from benchmarks.models import configs
from benchmarks.models.weights import transformers_model
from normkern.models.replay.report import ReplayReport

FORMATS: dict[str, Any] = {"FP8": nk.FP8(), "NVFP4": nk.NVFP4(), "MXFP4": nk.MXFP4()}
# Each has its configuration at full depth, and its formats.
MODELS = {
    "Qwen3-1.7B": (configs.QWEN3_1_7B, ["NVFP4"]),
    "Llama-8B": (configs.LLAMA_8B, ["FP8", "NVFP4"]),
    "Qwen3-30B-A3B": ({**configs.QWEN3_30B_A3B, "num_hidden_layers": 48}, ["NVFP4"]),
    "gpt-oss-20b": ({**configs.GPT_OSS_20B, "num_hidden_layers": 24}, ["MXFP4"]),
}
COMPILED = ("Qwen3-1.7B", "Llama-8B")
KINDS = ("stock", "compiled", "patched", "quantized")


@dataclass
class Variant:
    name: str
    model: Any
    report: ReplayReport | None = None  # None if it is not replayed.
    every_size: bool = False  # Otherwise it is timed only on one short stream.


def variants(name: str, kinds: list[str], device: torch.device, toy: bool) -> Iterator[Variant]:
    """They share one model, so each is gone once the next is made."""
    config, formats = MODELS[name]

    def build() -> Any:
        return transformers_model("AutoModelForCausalLM", device, **configs.sized(config, toy))

    def eager_and_replayed(label: str, every_size: tuple[bool, bool]) -> Iterator[Variant]:
        yield Variant(label, model, None, every_size[0])
        yield Variant(f"{label} + cudagraph", model, nk.cudagraph(model), every_size[1])
        nk.cudagraph(model, enabled=False)

    model = build()
    if "stock" in kinds:
        yield from eager_and_replayed("stock", (True, False))
    if "compiled" in kinds and name in COMPILED:
        yield Variant("compiled", model)
        torch.compiler.reset()
    if "patched" in kinds:
        nk.patch(model)
        yield from eager_and_replayed("patch", (False, True))
    for index, format in enumerate(formats if "quantized" in kinds else []):
        model = build() if index else model
        nk.quantize_model(model, FORMATS[format], head=nk.FP8(), weight_only=True)
        yield from eager_and_replayed(format, (False, True))
