"""The module that `quantize_model` makes of experts that are stacked in one tensor.

PyTorch's private names: as a subclass of `nn.Module`, it uses and overrides those of that class.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._dispatch.checks import FLOATS
from .._dispatch.private import is_any_autocast_enabled
from .._probe.experts import KnownExperts, Layout, in_order
from .._probe.isolation import autocast_dtype
from ..ops.activation.options import Gating
from ..ops.experts.operators import routed_experts
from ..quantized import Quantized
from . import loaders, stacks, state
from .decoded import DecodedWeight, following
from .linear import change_class
from .moving import sparing_buffers
from .recipes import Recipe
from .stacks import DecodedStack, StackSource
from .weight import Weight

PROJECTIONS = ("gate_up", "down")
# The buffers of each, which are also its entries in a state dict. Users store these names.
_BUFFERS = {name: [f"{name}_{field}" for field in Weight._fields] for name in PROJECTIONS}
_ENTRIES = {entry for entries in _BUFFERS.values() for entry in entries}


class QuantizedExperts(nn.Module):
    """Experts whose weights are in one format. Gradients reach its inputs and its biases.

    Its weights keep their names, such as `gate_up_proj`, as tensors that are decoded whenever their
    values are used. A write to one quantises it again.

    Attributes:
        dtype: that of those tensors. It follows `.to(dtype)`.
        weight_names, bias_names: by projection, which is "gate_up" or "down". A bias may be None.
        is_transposed: whether those weights are `[E, K, N]`. Their codes never are.
        shapes: by projection, `[E, N, K]`.
        gating: the gate, as `act_and_mul`'s keywords. It is fixed when the module is quantised.
    """

    recipe: Recipe
    dtype: torch.dtype
    weight_names: dict[str, str]
    bias_names: dict[str, str | None]
    is_transposed: bool
    shapes: dict[str, tuple[int, ...]]
    weight_only = True

    _stock: tuple[type[nn.Module], dict[str, Any]]  # The class that it had, and its children.
    _bits: int
    _dtype_of_codes: torch.dtype
    _gating: tuple[Any, ...]
    _argument_names: tuple[str, ...]

    @classmethod
    def take_over(cls, module: Any, known: KnownExperts, recipe: Recipe) -> None:
        """As `QuantizedLinear.take_over`: `module` itself becomes one, with no values yet."""
        layout, weights = known.layout, weights_of(module, known.layout)
        module._stock = type(module), module._modules
        change_class(module, cls)
        module._parameters = {name: module._parameters[name] for name in layout.names[2:] if name}
        # The activation no longer runs, so a hook on it or another one would be ignored.
        module._modules = {}
        module.recipe, module.dtype = stacks.unswizzled(recipe), weights["down"].dtype
        module.weight_names = dict(zip(PROJECTIONS, layout.names[:2]))
        module.bias_names = dict(zip(PROJECTIONS, layout.names[2:]))
        module.is_transposed = layout.is_transposed
        module._bits = module.recipe.format._pack()[1]
        module._dtype_of_codes = stacks.dtype_of_codes(recipe)
        module._gating, module._argument_names = known.gating.pack(), known.argument_names()
        module.shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        module.hold({name: weight.to("meta") for name, weight in weights.items()})

    def hold(self, weights: Mapping[str, Tensor | Quantized]) -> None:
        """Makes new buffers of `[E, N, K]` weights, by projection. It changes all or none."""
        buffers = dict(self._buffers)
        for name, weight in weights.items():
            if isinstance(weight, Quantized):
                stack = stacks.adopt(self.recipe, weight, self.shapes[name])
            else:
                stack = stacks.encode(self.recipe, weight)
            buffers.update(zip(_BUFFERS[name], stack))
        self._buffers = buffers

    def quantized(self, projection: str) -> Quantized:
        """The codes and scales of "gate_up" or "down". They share the module's memory."""
        return stacks.typed(self.recipe, self._stack(projection)).as_quantized(self.recipe.format)

    @property
    def gating(self) -> dict[str, Any]:
        return Gating.unpack(*self._gating)._asdict()

    def forward(self, *inputs: Tensor, **keywords: Tensor) -> Tensor:
        """It takes `[T, H]` tokens, their `[T, k]` experts and the weights of those."""
        if keywords or len(inputs) != 3:
            inputs = in_order(self._argument_names, inputs, keywords) or ()
            if not inputs:
                raise TypeError(f"forward takes {', '.join(self._argument_names)}")
        x, index, routing_weights = inputs
        held: Any = self._buffers  # This spares nn.Module's slow search for each attribute.
        first_name, second_name = self.bias_names.values()
        first_bias: Any = first_name and self._parameters[first_name]
        second_bias: Any = second_name and self._parameters[second_name]
        if is_any_autocast_enabled() and (dtype := _autocast_dtype(x)) is not None:
            # fp32 goes with every dtype, and holds the others exactly.
            routing_weights, first_bias, second_bias = (
                each if each is None or each.dtype == dtype else each.float()
                for each in (routing_weights, first_bias, second_bias)
            )
            x = x.to(dtype)
        if routing_weights.dtype not in (x.dtype, torch.float32):  # The stock forward takes any.
            routing_weights = routing_weights.float()
        first, second = held["gate_up_codes"], held["down_codes"]
        if self._dtype_of_codes is not torch.uint8:
            first, second = first.view(self._dtype_of_codes), second.view(self._dtype_of_codes)
        result = routed_experts(
            x,
            index,
            routing_weights,
            *(first, held["gate_up_scale"], held["gate_up_block_scale"], self._bits, first_bias),
            *(second, held["down_scale"], held["down_block_scale"], self._bits, second_bias),
            *self._gating,
        )
        return result if x is inputs[0] else result.to(inputs[0].dtype)

    def _stack(self, projection: str) -> Weight:
        held: Any = self._buffers
        return Weight(*(held[name] for name in _BUFFERS[projection]))

    def _projection_called(self, name: str) -> str | None:
        names = self.__dict__.get("weight_names", {})
        return next((projection for projection in names if names[projection] == name), None)

    def _as_given(self, weight: Tensor) -> Tensor:
        """From `[E, N, K]` to the layout that the model knows, or back."""
        return weight.transpose(1, 2) if self.is_transposed else weight

    def _source(self, projection: str) -> StackSource:
        return StackSource(self.recipe, self._stack(projection), self.shapes[projection])

    def _replace_weight(self, projection: str, values: Tensor) -> None:
        shape = self._as_given(torch.empty(self.shapes[projection], device="meta")).shape
        if not isinstance(values, Tensor) or values.shape != shape or values.dtype not in FLOATS:
            raise ValueError(f"{projection} must be a tensor of floats with shape {list(shape)}")
        values = values.decoded() if isinstance(values, DecodedWeight) else values
        values, old = self._as_given(values.detach()), self._stack(projection)
        if values.device == old.codes.device:
            with torch.inference_mode(False):  # Earlier reads of the weight keep the old values.
                stack = Weight._make(x if x is None else x.clone() for x in old)
            StackSource(self.recipe, stack, self.shapes[projection]).overwrite(values)
            self._buffers.update(zip(_BUFFERS[projection], stack))
        else:
            self.hold({projection: values})

    def _receive(self, name: str, old: Tensor, entry: Tensor, dtype: torch.dtype | None) -> None:
        if mismatch := state.mismatch({name: entry}, {name: old}):
            raise ValueError(state.refusal("it", self.recipe, mismatch))
        if name.endswith("_codes") and dtype is not None:
            self.dtype = dtype
        self._buffers[name] = entry.to(old.dtype).contiguous()

    def __getattr__(self, name: str) -> Any:
        if (projection := self._projection_called(name)) is None:
            found: Any = super().__getattr__(name)
            if name in _ENTRIES and not is_compiling() and loaders.is_read_by_accelerate():
                loaders.catch_next_write(self, name, found, partial(self._receive, name, found))
            return found
        source, shape = self._source(projection), self.shapes[projection]
        outline = self._as_given(torch.empty(shape, dtype=self.dtype, device="meta"))
        return DecodedStack.read(self, name, source, outline)

    def __setattr__(self, name: str, value: Any) -> None:
        if (projection := self._projection_called(name)) is None:
            super().__setattr__(name, value)
        else:
            self._replace_weight(projection, value)

    def extra_repr(self) -> str:
        experts, width, inner_width = self.shapes["down"]
        return f"{experts=}, {width=}, {inner_width=}, format={self.recipe.name}"

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedExperts:
        """Serves `.to`, `.cuda`, `.half` and their kin. Codes and scales move, but are not cast."""
        with following(self):
            self.dtype = convert(self._stack("down").codes.new_empty(0, dtype=self.dtype)).dtype
            return super()._apply(sparing_buffers(self, convert), recurse)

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
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        arguments = prefix, metadata, strict, missing, unexpected, errors
        if any(self._is_unquantized(*entry) for entry in given.items()):
            self._become_stock()
            self._load_from_state_dict(state_dict, *arguments)
            return
        biases = [given.pop(name) for name in self._parameters if name in given]
        own = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        if mismatch := state.mismatch(given, own):
            errors.append(state.refusal(prefix.removesuffix(".") or "it", self.recipe, mismatch))
            return
        if metadata.get("assign_to_params_buffers", False) and given:
            widened = {k: v.to(own[k].dtype).contiguous() for k, v in given.items()}
            state_dict = {**state_dict, **{prefix + k: v for k, v in widened.items()}}
            if biases:
                self.dtype = biases[0].dtype
            elif self._stack("down").codes.is_meta:
                self.dtype = loaders.dtype_being_assigned() or self.dtype
        super()._load_from_state_dict(state_dict, *arguments)

    def _is_unquantized(self, name: str, entry: Tensor) -> bool:
        is_weight = self._projection_called(name) is not None and entry.dtype in FLOATS
        return is_weight and entry.shape == getattr(self, name).shape

    def _become_stock(self) -> None:
        """For a state dict whose experts were left in 16 bits, as 0.1.0 left them all."""
        weights = {name: getattr(self, name).decoded() for name in self.weight_names.values()}
        (cls, self._modules), self._buffers = self._stock, {}
        change_class(self, cls)
        for name in QuantizedExperts.__annotations__.keys() - {"is_transposed"}:
            del vars(self)[name]
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight.contiguous()))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for callback in state.before_saving:
            callback()
        super()._save_to_state_dict(destination, prefix, keep_vars)


def weights_of(module: nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Those of a module that is not quantised, as `[E, N, K]`."""
    weights = (getattr(module, name).detach() for name in (layout.gate_up, layout.down))
    return dict(zip(PROJECTIONS, map(layout.matrices, weights)))


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return None if x.is_meta else autocast_dtype(x.device)
