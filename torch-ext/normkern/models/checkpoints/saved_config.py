"""Writes compressed-tensors' `quantization_config`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

_DYNAMIC = {"type": "float", "symmetric": True, "dynamic": True, "num_bits": 8}
_STATIC = {**_DYNAMIC, "dynamic": False}
_OF_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_OF_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_GROUPS = {"strategy": "group", "group_size": 128}
_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}

# The `format`, `weights` and `input_activations` of each of ours. NVFP4 could declare quantised
# inputs only with a scale from calibration, whereas ours are scaled as they come.
_SCHEMES: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "FP8()": ("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "FP8(group_size=128)": ("float-quantized", _GROUPS, _GROUPS),
    "MXFP8()": ("mxfp8-quantized", _OF_MX, _OF_MX),
    "NVFP4()": ("nvfp4-pack-quantized", {**_OF_NVFP4, "num_bits": 4}, None),
    "MXFP4()": ("mxfp4-pack-quantized", {**_OF_MX, "num_bits": 4}, None),
}


class Member(NamedTuple):
    """A quantised module. `names` has its name in the model and in the checkpoint."""

    names: set[str]
    format: str
    weight_only: bool
    is_experts: bool


def build(
    members: list[Member],
    has_blocks: bool,
    ignored: Iterable[str],
    global_scales: dict[str, float],
    misreading: str | None,
) -> dict[str, Any]:
    """`has_blocks` says whether FP8's groups have become blocks.

    `misreading` names what transformers would get wrong, if anything. It then refuses the config.
    """
    groups = defaultdict(list)
    with_inputs = {each.format for each in members if not each.weight_only}
    for member in members:
        # vLLM has no kernel for FP8 experts under 16-bit inputs, so they follow the other layers.
        weight_only = member.format not in with_inputs if member.is_experts else member.weight_only
        groups[member.format, weight_only].append(member)

    config_groups, quantized_inputs = {}, []
    largest_first = sorted(groups.items(), key=lambda item: len(item[1]), reverse=True)
    for index, ((name, weight_only), own) in enumerate(largest_first):
        format, weights, inputs = _SCHEMES[name]
        weights = _BLOCKS if has_blocks and weights is _GROUPS else weights
        config_groups[f"group_{index}"] = {
            "targets": sorted(x for each in own for x in _targets(each)) if index else ["Linear"],
            "format": format,
            "weights": {**_STATIC, **weights},
            "input_activations": None if weight_only or not inputs else {**_DYNAMIC, **inputs},
        }
        if not (weight_only or inputs):
            quantized_inputs.append(f"group_{index}")

    formats = {group["format"] for group in config_groups.values()}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": config_groups,
        "ignore": sorted(set(ignored) - {name for each in members for name in each.names}),
    }
    # The format ignores keys that it does not know.
    ours = {"quantized_inputs": quantized_inputs, "global_scales": global_scales}
    if any(ours.values()):
        config["normkern"] = ours
    if misreading:
        # transformers alone takes this key for the real config. Its error quotes the group's name.
        advice = f"transformers would misread {misreading}. Load it with normkern.from_pretrained"
        config["quantization_config"] = {"config_groups": {advice: None}}
    return config


def pattern_of_experts(name: str) -> str:
    return rf"re:{re.escape(name)}(\.\d+\..*)?$"


def _targets(member: Member) -> Iterable[str]:
    return map(pattern_of_experts, member.names) if member.is_experts else member.names
