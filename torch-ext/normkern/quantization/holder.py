"""How a quantised layer holds its weight, and shows it to models, loaders and `pickle`.

PyTorch's private names: as a subclass of `nn.Module`, it uses and overrides those of that class.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._dispatch.checks import FLOATS
from ..formats import FP8, MXFP8, Format
from ..quantized import Quantized
from . import loaders, products, state, trial
from .decoded import DecodedWeight, Source, following
from .moving import sparing_buffers
from .recipes import Recipe
from .weight import Weight


class WeightHolder(nn.Linear):
    """All of `QuantizedLinear` but its construction and its calls."""

    recipe: Recipe
    weight_only: bool
    input_format: Format | None
    dtype: torch.dtype

    def change_recipe(self, recipe: Recipe) -> None:
        """To the other one of the same format, which has the same codes and scales."""
        weight = self._operand()
        if weight.scale is not None:
            weight = weight._replace(scale=state.as_field("weight_scale", weight.scale, recipe))
        with following(self):
            self._use(recipe, self.dtype)
            self.hold(weight)

    def _use(self, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe, self.weight_only, self.dtype = recipe, recipe.weight_only, dtype
        self.input_format = None if recipe.weight_only else recipe.format
        _, self._bits, self._divisor = recipe.format._pack()
        self.input_bits = None if recipe.weight_only else self._bits  # For a patched forward.
        self._has_row_scales = recipe.product is products.with_row_scales

    def hold(self, weight: Weight) -> None:
        """In buffers, since libraries take a model's dtype from its first parameter.

        They are contiguous, as offloading to disk needs. accelerate sets only those entries whose
        names it finds among the buffers, so each has an empty one. `functional_call` fills those
        for the length of its call.
        """
        if self.recipe.transposes_scale and weight.scale is not None:
            weight = weight._replace(scale=weight.scale.t())
        names = [name for name, field in state.FIELDS.items() if getattr(weight, field) is not None]
        self._buffers = {**weight._asdict(), **dict.fromkeys(names)}
        self._non_persistent_buffers_set = {state.FIELDS[name] for name in names}

    def _operand(self) -> Weight:
        held: Any = self._buffers  # This spares nn.Module's slow search for each attribute.
        scale = held["scale"].t() if self.recipe.transposes_scale else held["scale"]
        weight = Weight(held["codes"], scale, held["block_scale"])
        if held["weight"] is held.get("weight_scale") is held.get("weight_block_scale") is None:
            return weight
        return self._with_lent_entries(weight)

    def _with_lent_entries(self, weight: Weight) -> Weight:
        lent = {
            name: entry for name in state.FIELDS if (entry := self._buffers.get(name)) is not None
        }
        own = state.entries(weight.as_quantized(self.recipe.format), self.in_features)
        if mismatch := state.mismatch(lent, own):
            raise ValueError(state.refusal("weight", self.recipe, mismatch))
        fields: Any = {state.FIELDS[n]: state.as_field(n, t, self.recipe) for n, t in lent.items()}
        return Weight(**{**weight._asdict(), **fields})

    @property
    def quantized_weight(self) -> Quantized:
        return self._operand().as_quantized(self.recipe.format)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if not is_compiling() and loaders.is_read_by_accelerate():
            return self._entry_for_accelerate("weight")
        source = self._source()
        outline = torch.empty(source.shape, dtype=self.dtype, device="meta")
        return DecodedWeight.read(self, "weight", source, outline)

    @property
    def weight_scale(self) -> Tensor:
        """The state dict's entry of this name, for code that looks entries up as attributes."""
        if loaders.is_read_by_accelerate():
            return self._entry_for_accelerate("weight_scale")
        return self._entry("weight_scale")

    @property
    def weight_block_scale(self) -> Tensor:
        """Likewise. It is a copy."""
        if loaders.is_read_by_accelerate():
            return self._entry_for_accelerate("weight_block_scale")
        return self._entry("weight_block_scale")

    def _source(self) -> Source:
        return Source(self.recipe, self._operand(), (self.out_features, self.in_features))

    def _replace_weight(self, values: Tensor) -> None:
        if not isinstance(values, Tensor) or values.dim() != 2 or values.dtype not in FLOATS:
            raise ValueError("weight must be a matrix of float16, bfloat16 or float32")
        if misfit := self.recipe.misfit(values.shape[1], values.shape[0]):
            raise ValueError(f"weight cannot have shape {list(values.shape)}: {misfit}")
        trial.require(self.recipe, values.device, values.dtype)
        if not isinstance(values, DecodedWeight):
            self.hold(self.recipe.encode_changed(values, self._operand()))
        elif not values.is_whole() or values.source.recipe != self.recipe:
            self.hold(self.recipe.encode_changed(values.decoded(), self._operand()))
        elif values.is_meta or values.weight.addresses() != self._operand().addresses():
            self.hold(values.weight)
        (self.out_features, self.in_features), self.dtype = values.shape, values.dtype

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.recipe.name}, weight_only={self.weight_only}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._replace_weight(value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """The codes go as bytes, since `pickle` writes a float8 tensor that it cannot read."""
        attributes: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        codes = self._operand().codes.view(torch.uint8)
        return {**attributes, "_buffers": {**self._buffers, "codes": codes}}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        if isinstance(self.recipe.format, (FP8, MXFP8)):
            self._buffers["codes"] = attributes["_buffers"]["codes"].view(torch.float8_e4m3fn)
        if "weight_only" not in attributes:  # 0.1.0 quantised inputs, and held the transposes.
            codes, scale, block_scale = (attributes["_buffers"][name] for name in Weight._fields)
            scale = None if scale is None else scale.t()
            rows = Quantized(self.recipe.format, codes.t(), scale, block_scale)
            self._use(self.recipe, self.dtype)
            self.hold(Weight.from_quantized(rows))

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> WeightHolder:
        """Serves `.to`, `.cuda`, `.half` and their kin. Codes and scales move, but are not cast."""
        target = convert(self._operand().codes.new_empty(0, dtype=self.dtype))
        # Layerwise casting keeps a layer in float8 between its calls.
        runs_in = target.dtype if target.dtype in FLOATS else torch.bfloat16
        trial.require(self.recipe, target.device, runs_in)
        with following(self):
            self.dtype = target.dtype
            return super()._apply(sparing_buffers(self, convert), recurse)

    def _entries(self) -> dict[str, Tensor]:
        return state.entries(self.quantized_weight, self.in_features)

    def _entry(self, name: str) -> Tensor:
        if name not in self._buffers:
            raise AttributeError(name)
        return self._entries()[name]

    def _entry_for_accelerate(self, name: str) -> Tensor:
        entry = self._entry(name)
        loaders.catch_next_write(self, name, entry, partial(self._receive, name, entry))
        return entry

    def _receive(self, name: str, old: Tensor, entry: Tensor, dtype: torch.dtype | None) -> None:
        entry = state.without_cast(entry, old.dtype)
        if mismatch := state.mismatch({name: entry}, {name: old}):
            raise ValueError(state.refusal("weight", self.recipe, mismatch))
        if name == "weight" and dtype is not None:
            self.dtype = dtype
        self._load({name: entry}, assign=True)

    def _load(self, entries: dict[str, Tensor], assign: bool) -> None:
        for name, entry in entries.items():
            field, new = state.FIELDS[name], state.as_field(name, entry.detach(), self.recipe)
            if assign:
                trial.require(self.recipe, entry.device, self.dtype)
                self.hold(self._operand()._replace(**{field: new}))  # type: ignore[arg-type]
            else:
                getattr(self._operand(), field).copy_(new)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for callback in state.before_saving:
            callback()
        for name, tensor in self._entries().items():
            destination[prefix + name] = tensor
        if self.bias is not None:
            destination[prefix + "bias"] = self.bias if keep_vars else self.bias.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Loads the weight's entries, and leaves the bias to PyTorch."""
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        given = state.from_compressed_tensors(given)
        bias, own = given.pop("bias", None), self._entries()
        if mismatch := state.mismatch(given, own):
            errors.append(state.refusal(f"{prefix}weight", self.recipe, mismatch))
            return
        assign = metadata.get("assign_to_params_buffers", False)
        if assign and bias is not None:
            self.dtype = bias.dtype
        elif assign and given and own["weight"].is_meta and self._parameters["bias"] is None:
            self.dtype = loaders.dtype_being_assigned() or self.dtype
        self._load(given, assign)
        missing += [prefix + name for name in own if name not in given]
        rest = {} if bias is None else {prefix + "bias": bias}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
