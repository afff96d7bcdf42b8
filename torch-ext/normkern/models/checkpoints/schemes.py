"""Reads a checkpoint's `quantization_config`, and refuses what normkern cannot compute.

The tensors themselves show which layers are quantised, and in which format. So no pattern in
`ignore` has to be matched, and the config is asked only for what the tensors leave open.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Optional

from .files import Files

# The rows and the columns under one scale of FP8 codes. None stands for all of them.
Block = tuple[Optional[int], Optional[int]]
TENSOR, ROW, GROUP, SQUARE = (None, None), (1, None), (1, 128), (128, 128)

_SUPPORTED = "normkern reads the floating-point formats FP8, MXFP8, NVFP4 and MXFP4"
_MODELOPT_SCHEMES: dict[str, tuple[bool | None, Block | None]] = {
    "FP8": (None, TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": (None, ROW),
    "FP8_PB_WO": (True, SQUARE),
    "MXFP8": (None, None),
    "NVFP4": (None, None),
    "W4A16_NVFP4": (True, None),
}


class Scheme(NamedTuple):
    """What a config says of some layers.

    Attributes:
        targets: their names, patterns that start with "re:", or "Linear" for all others.
        weight_only: None for the format's default, and False to quantise inputs where a GPU can.
        block: for FP8.
    """

    targets: Collection[str]
    weight_only: bool | None
    block: Block | None = None


class Schemes(NamedTuple):
    """`global_scales` has those of our own NVFP4 scales that their reciprocals do not give back."""

    listed: list[Scheme]
    global_scales: Mapping[str, float] = {}

    def of(self, names: Collection[str]) -> Scheme:
        """For the layer that has these names. compressed-tensors looks in this order.

        One that nothing matches keeps its 16-bit inputs, unless every scheme quantises them.
        """
        for matches in (_is_named, _fits_pattern, _is_for_all):
            for scheme in self.listed:
                if matches(scheme.targets, names):
                    return scheme
        return Scheme((), any(scheme.weight_only for scheme in self.listed) or None)


def read(config: Mapping[str, Any] | None, files: Files) -> Schemes:
    if not config:
        return Schemes(_of_first_release(files))
    if config.get("quantized_by") == "normkern":
        layers = {**config.get("others", {}), "Linear": config}
        return Schemes([_of_mark(name, each) for name, each in layers.items()])
    method = config.get("quant_method")
    if method in ("compressed-tensors", "compressed_tensors"):
        return _of_compressed_tensors(config)
    if method == "fp8":
        block = config.get("weight_block_size")
        return Schemes([Scheme(["Linear"], None, tuple(block) if block else TENSOR)])
    if method == "mxfp4":
        return Schemes([Scheme(["Linear"], True)])
    if "quant_algo" in config or "quantization" in config:
        return Schemes(_of_modelopt(config.get("quantization", config)))
    raise ValueError(f"the checkpoint's quant_method is {method!r}, but {_SUPPORTED}")


def _of_first_release(files: Files) -> list[Scheme]:
    """0.1.0 wrote no config. It had one format for a whole model, and quantised all inputs."""
    shapes = [each.shape for key, each in files.headers.items() if key.endswith(".weight_scale")]
    has_groups = any(len(shape) == 2 and shape[1] > 1 for shape in shapes)
    return [Scheme(["Linear"], False, GROUP if has_groups else ROW), Scheme((), None, TENSOR)]


def _of_mark(name: str, mark: Mapping[str, Any]) -> Scheme:
    return Scheme([name], mark["weight_only"], GROUP if "group_size" in mark["format"] else ROW)


def _of_compressed_tensors(config: Mapping[str, Any]) -> Schemes:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("the checkpoint has a sparsity_config, but normkern reads dense weights")
    if config.get("moe_sparsity_config"):
        raise ValueError("the checkpoint has a moe_sparsity_config, which normkern cannot follow")
    transforms = (config.get("transform_config") or {}).get("config_groups", {}).values()
    places = {step["location"] for group in transforms for step in group["apply"]}
    if places - {"weight_input", "weight_output"}:  # These two are already in the weights.
        raise ValueError(
            "the checkpoint's transform_config rotates activations, which normkern does not do"
        )
    ours, schemes = config.get("normkern", {}), []
    for name, group in (config.get("config_groups") or {}).items():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if not weights:
            continue
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind != "float" or bits not in (4, 8):
            found = f"integer weights, int{bits}" if kind == "int" else f"weights of {bits} bits"
            raise ValueError(f"the checkpoint's {name} has {found}, but {_SUPPORTED}")
        weight_only = None if group.get("input_activations") else True
        if name in ours.get("quantized_inputs", ()):
            weight_only = False
        schemes.append(Scheme(group["targets"], weight_only, _block(weights)))
    return Schemes(schemes, ours.get("global_scales", {}))


def _block(weights: Mapping[str, Any]) -> Block:
    if block := weights.get("block_structure"):
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        return rows, columns
    width = weights.get("group_size") or 0
    if width > 0:
        return 1, width
    return ROW if width < 0 or weights.get("strategy") == "channel" else TENSOR


def _of_modelopt(config: Mapping[str, Any]) -> list[Scheme]:
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    names: dict[str, set[str]] = {}
    for name, layer in (config["quantized_layers"] if is_mixed else {"Linear": config}).items():
        if algorithm := layer.get("quant_algo"):  # Without one, only the KV cache is quantised.
            names.setdefault(algorithm, set()).add(name)
    for algorithm in names.keys() - _MODELOPT_SCHEMES.keys():
        raise ValueError(
            f"the checkpoint's quant_algo is {algorithm}, but of ModelOpt's formats normkern "
            f"reads {', '.join(_MODELOPT_SCHEMES)}"
        )
    return [Scheme(each, *_MODELOPT_SCHEMES[algorithm]) for algorithm, each in names.items()]


def _is_named(targets: Collection[str], names: Collection[str]) -> bool:
    return any(name in targets for name in names)


def _fits_pattern(targets: Collection[str], names: Collection[str]) -> bool:
    patterns = (target[3:] for target in targets if target.startswith("re:"))
    return any(re.match(pattern, name) for pattern in patterns for name in names)


def _is_for_all(targets: Collection[str], names: Collection[str]) -> bool:
    return "Linear" in targets
