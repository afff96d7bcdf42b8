"""Turns the entries of quantised modules in a state dict into compressed-tensors' tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...formats import MXFP4, NVFP4
from ...quantization.experts import PROJECTIONS, QuantizedExperts
from ...quantization.linear import QuantizedLinear
from ...quantization.state import FIELDS
from ...quantization.weight import Weight
from .saved_names import SavedNames

_SIDE = 128
# The rows of the gate and of the up projection, by where the gate lies among `2 * half` rows.
_HALVES = {
    "first": lambda half: (slice(half), slice(half, None)),
    "second": lambda half: (slice(half, None), slice(half)),
    "even": lambda half: (slice(0, None, 2), slice(1, None, 2)),
}


class SavedTensors:
    """It takes what it converts out of `state`.

    Attributes:
        tensors: by their names in the checkpoint.
        inexact_scales: the global scales that differ from the reciprocals of those in `tensors`.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state = state
        self.tensors: dict[str, Tensor] = {}
        self.inexact_scales: dict[str, float] = {}
        self._addresses: set[int] = set()
        self._group_scales: list[str] = []

    def add_layer(self, name: str, layer: QuantizedLinear, saved: str) -> None:
        own = [key for key in FIELDS if key in layer._buffers]
        entries = {FIELDS[key]: self._take(f"{name}.{key}") for key in own}
        self._add(saved, layer, Weight(*map(entries.get, Weight._fields)))  # type: ignore[arg-type]

    def add_experts(self, name: str, module: QuantizedExperts, names: SavedNames) -> str:
        """As three Linear layers an expert. Returns the module's name in the checkpoint."""
        *found, is_original = names.of_experts(name, module)
        halves = _HALVES["first" if is_original else module.gating["gate"]]
        all_parts = halves(module.shapes["down"][2]), [slice(None)]
        for projection, layers, parts in zip(PROJECTIONS, found, all_parts):
            keys = (f"{projection}_{field}" for field in Weight._fields)
            held = module._buffers
            stack = [None if held[key] is None else self._take(f"{name}.{key}") for key in keys]
            bias_name = None if is_original else module.bias_names[projection]
            bias = self._take(f"{name}.{bias_name}") if bias_name else None
            for expert in range(module.shapes[projection][0]):
                for layer, rows in zip(layers, parts):
                    saved = layer.replace("*", str(expert))
                    fields: list[Any] = [x if x is None else x[expert, rows] for x in stack]
                    self._add(saved, module, Weight(*fields))
                    if bias is not None:
                        self.tensors[f"{saved}.bias"] = self._alone(bias[expert, rows])
        return found[0][0].partition(".*")[0]

    def merge_groups_into_blocks(self) -> bool:
        """vLLM runs blocks but no groups, so scales that came from blocks go back into blocks."""
        scales = {key: self.tensors[key] for key in self._group_scales}
        if not all(map(_repeats_in_blocks, scales.values())):
            return False
        self.tensors.update({key: scale[::_SIDE].clone() for key, scale in scales.items()})
        return True

    def _take(self, key: str) -> Tensor:
        if key not in self.state:
            raise ValueError(f"state_dict must be the quantised model's, but it lacks {key}")
        return self.state.pop(key)

    def _add(self, layer: str, module: Any, weight: Weight) -> None:
        format, (codes, scale, block_scale) = module.recipe.format, weight
        if isinstance(format, (NVFP4, MXFP4)):
            entries = {"weight_packed": codes}
        else:
            entries = {"weight": codes.view(torch.float8_e4m3fn)}
        if block_scale is not None:
            dtype = torch.float8_e4m3fn if isinstance(format, NVFP4) else torch.uint8
            entries["weight_scale"] = block_scale.view(dtype)
        if scale is not None and isinstance(format, NVFP4):
            entries["weight_global_scale"] = self._reciprocal(f"{layer}.weight", scale)
        elif scale is not None:
            entries["weight_scale"] = scale
            self._group_scales += [f"{layer}.weight_scale"] if format.group_size else []
        self.tensors.update({f"{layer}.{key}": self._alone(x) for key, x in entries.items()})

    def _reciprocal(self, weight: str, scales: Tensor) -> Tensor:
        scale = scales.cpu().unique()
        if len(scale) > 1:
            raise ValueError(f"{weight} has several global scales, but the format holds only one")
        if scale.reciprocal().reciprocal() != scale:
            self.inexact_scales[weight] = scale.item()
        return scale.reciprocal()

    def _alone(self, tensor: Tensor) -> Tensor:
        """With a storage of its own over the same memory.

        transformers copies all tensors that share a storage, which would double a model's experts.
        """
        tensor = tensor.detach().contiguous()
        if tensor.data_ptr() in self._addresses:  # The model has this layer under two names.
            return tensor.clone()
        self._addresses.add(tensor.data_ptr())
        as_bytes = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        return torch.from_dlpack(as_bytes).view(tensor.dtype).view(tensor.shape)


def _repeats_in_blocks(scale: Tensor) -> bool:
    repeated = scale[::_SIDE].repeat_interleave(_SIDE, 0)
    return torch.equal(repeated[: len(scale)], scale)
