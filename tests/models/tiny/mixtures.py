"""Builds each of transformers' mixtures of experts at a tiny size, by the name of its folder."""

import importlib
import re
from pathlib import Path
from unittest import mock

import transformers

from . import language
from .language_configs import SIZES

# Fewer than all, so that a token's choice matters, and more than two, so that a sum has an order.
EXPERTS, SLOTS = 4, 3
_COUNTS = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)
_COUNTS |= dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "top_k_experts"], SLOTS)
_COUNTS |= {"moe_num_experts": EXPERTS, "moe_k": SLOTS, "moe_topk": SLOTS, "moe_top_k": SLOTS}

_SOURCES = {
    path.parent.name: path.read_text(encoding="utf-8")
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if path.stem == f"modeling_{path.parent.name}"
}
WITH_INTERFACE = [name for name in _SOURCES if "\n@use_experts_implementation" in _SOURCES[name]]
NAMES = [
    name
    for name, source in _SOURCES.items()
    if name in WITH_INTERFACE or re.search(r"^class \w+Experts\(", source, re.MULTILINE)
]


def _rope(*sections):
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": parameters}


_GEMMA = {"num_experts": EXPERTS, "top_k_experts": SLOTS, "moe_intermediate_size": 64}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
# What the default configuration leaves open, or has no experts without.
CHANGES = {
    "deepseek_ocr2": _SPARSE,
    "diffusion_gemma": _GEMMA,
    "ernie4_5_vl_moe": {**_rope(6, 6, 4), "moe_intermediate_size": [64, 32]},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {**_GEMMA, "enable_moe_block": True},
    "glm4v_moe": _rope(2, 3, 3),
    "hy_v4_vl": _rope(2, 3, 3),
    "step3p7": {**_SPARSE, "sliding_window": 8},
}


def build(name):
    """Its causal LM, or else the first part of it that takes text alone."""
    classes = re.findall(r"^class (\w+)\(", _SOURCES[name], re.MULTILINE)
    chosen, *_ = (
        *(each for each in classes if each in language.NAMES),
        *(each for each in classes if each.endswith("TextModel")),
        *(each for each in classes if each.endswith("Model") and "PreTrained" not in each),
    )
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    with mock.patch.dict(SIZES, _COUNTS):
        return language.of_class(getattr(module, chosen), **CHANGES.get(name, {}))
