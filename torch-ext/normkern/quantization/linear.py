"""The module that `quantize_model` installs.

PyTorch's private names: as a subclass of `nn.Module`, it uses and overrides those of that class.
"""

from __future__ import annotations

from types import MethodType
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor, is_grad_enabled, nn

from .._dispatch.private import is_any_autocast_enabled
from ..formats import Format
from ..quantized import Quantized
from . import products, state, trial
from .decoded import decoded_weight, refuse_write
from .products import Weight
from .recipes import Recipe, recipe_for
from .sharing import codes_of


class QuantizedLinear(nn.Linear):
    """A copy of `linear` for inference, which multiplies its input and its weight in `format`.

    Attributes:
        input_format: the format in which it quantises its input. `forward` takes a `Quantized` in
            this format in place of the rows that it was made from, and gives the same bits.
        dtype: the dtype of its results, which follows `.to(dtype)`. Under autocast they have
            autocast's dtype instead, but the input is still quantised as it comes.
        quantized_weight: the weight's codes and scales.
        weight: a read-only tensor of that dtype, decoded whenever its values are used.
    """

    recipe: Recipe
    input_format: Format
    dtype: torch.dtype
    codes: Tensor

    def __init__(self, linear: nn.Linear, format: Format) -> None:
        recipe, weight = recipe_for(format), linear.weight
        if misfit := recipe.misfit(linear.in_features, linear.out_features):
            raise ValueError(f"{misfit}, so it cannot hold {linear}")
        trial.require(recipe, weight.device, weight.dtype)
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_parameter("bias", linear.bias)
        self._use(recipe, weight.dtype)
        self.hold(recipe.encode_weight(weight))

    @classmethod
    def take_over(cls, linear: Any, recipe: Recipe) -> None:
        """Turns `linear` itself into a layer with no values yet, which `hold` then gives it.

        Hooks on it, and every reference to it, stay good. Its dictionaries of tensors are replaced
        rather than changed, so that a shallow copy of its attributes can bring it back.
        """
        outline = torch.empty_like(linear.weight, device="meta")
        linear.__class__ = cls
        linear._parameters, linear._buffers = {"bias": linear.bias}, {}
        if "_old_forward" in vars(linear):  # What accelerate's hook calls.
            linear._old_forward = MethodType(cls.forward, linear)
        linear._use(recipe, outline.dtype)
        linear.hold(recipe.encode_weight(outline))

    def _use(self, recipe: Recipe, dtype: torch.dtype) -> None:
        self.recipe, self.input_format, self.dtype = recipe, recipe.format, dtype

    def hold(self, weight: Weight) -> None:
        """Buffers, since libraries take a model's dtype from its first parameter."""
        self._buffers.update(weight._asdict())

    def _operand(self) -> Weight:
        held: Any = self._buffers  # This spares nn.Module's slow search for each attribute.
        return Weight(held["codes"], held["scale"], held["block_scale"])

    @property
    def quantized_weight(self) -> Quantized:
        return self._operand().as_quantized(self.input_format)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape = (self.out_features, self.in_features)
        return decoded_weight(self.quantized_weight, shape, self.dtype)

    def forward(self, input: Tensor | Quantized) -> Tensor:
        bias = self._parameters["bias"]
        if is_grad_enabled() and (_needs_gradient(input) or _needs_gradient(bias)):
            return _WithoutGradient.apply(self, input, bias)
        return self._multiply(input, bias)

    def _multiply(self, input: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        format, dtype = self.input_format, self.dtype
        if isinstance(input, Quantized):
            rows = input
        else:
            has_hooks = bool(self._forward_pre_hooks or self._forward_hooks)
            rows = codes_of(input, format, reader_has_hooks=has_hooks)
        if rows.format is not format and rows.format != format:
            raise ValueError(f"input must be a tensor or be in {format}, not in {rows.format}")
        codes = rows.data
        if is_any_autocast_enabled() and torch.is_autocast_enabled(codes.device.type):
            dtype = torch.get_autocast_dtype(codes.device.type)
        shape = (*codes.shape[:-1], self.out_features)
        if 0 in shape:
            return codes.new_empty(shape, dtype=dtype)
        product = self.recipe.product if codes.is_cuda or codes.is_meta else products.dequantized
        return product(rows, self._operand(), bias, dtype).view(shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.recipe.name}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        """Serves `.to`, `.cuda`, `.half` and their kin. Codes and scales move, but are not cast."""
        target = convert(self.codes.new_empty(0, dtype=self.dtype))
        trial.require(self.recipe, target.device, target.dtype)
        self.dtype = target.dtype

        def convert_bias_only(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            is_held = any(tensor is buffer for buffer in self._buffers.values())
            was_cast = converted.dtype != tensor.dtype
            return tensor.to(converted.device) if is_held and was_cast else converted

        return super()._apply(convert_bias_only, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for callback in state.before_saving:
            callback()
        for name, tensor in state.entries(self.quantized_weight, self.in_features).items():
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
        """Renames the entries after the buffers that they fill, and leaves the rest to PyTorch."""
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        renamed = {prefix + "bias": given.pop("bias")} if "bias" in given else {}
        own = state.entries(self.quantized_weight, self.in_features)
        if mismatch := state.mismatch(given, own):
            errors.append(
                f"{prefix}weight is in {self.recipe.name}, but the state dict is not: {mismatch}. "
                "Give quantize_model the format that was saved, or load 16-bit weights before it."
            )
            return
        for name in own:
            buffer = state.BUFFERS[name]
            if name in given:
                trial.require(self.recipe, given[name].device, self.dtype)
                renamed[prefix + buffer] = state.as_buffer(name, given[name])
            else:
                missing.append(prefix + name)
                renamed[prefix + buffer] = getattr(self, buffer)
        super()._load_from_state_dict(
            renamed, prefix, metadata, strict, missing, unexpected, errors
        )


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _WithoutGradient(torch.autograd.Function):
    """A model may run outside `no_grad`. Only a backward pass is a mistake."""

    @staticmethod
    def forward(ctx: Any, layer: QuantizedLinear, input: Any, bias: Tensor | None) -> Tensor:
        # Autograd would forbid in-place ops on the view that the layer returns.
        return layer._multiply(input, bias).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "a QuantizedLinear has no backward pass. Train the 16-bit model, which normkern.patch "
            "speeds up, and call quantize_model after that."
        )
