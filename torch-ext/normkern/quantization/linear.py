"""The module that `quantize_model` installs.

PyTorch's private names: as a subclass of `nn.Module`, it uses and overrides those of that class.
It also asks whether forward-mode AD is on.
"""

from __future__ import annotations

from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._dispatch import define
from .._dispatch.private import are_transforms_active, is_any_autocast_enabled, jit_tracing_state
from ..formats import Format
from ..ops.linear.operators import quantized_linear
from ..ops.linear.weights import DTYPES
from ..ops.quantize.product import scaled_product
from ..quantized import Quantized
from . import overflow, products, trial
from .gradient import StraightThrough
from .holder import WeightHolder
from .recipes import Recipe, recipe_called
from .sharing import Codes, codes_of
from .weight import Weight

# Up to this many rows of FP8() codes go to our kernel, and more to PyTorch's product.
MOST_ROWS_FOR_OUR_KERNEL = 16
_INPUTS_DTYPE = DTYPES[None]


class QuantizedLinear(WeightHolder):
    """A copy of `linear` whose weight is in `format`. Gradients reach its input and its bias.

    With `weight_only` it multiplies its input as it comes, and otherwise quantises that too. `None`
    stands for True in the formats of 4 bits, and where the weight's GPU has no such product.

    Attributes:
        weight_only: which of the two it does.
        input_format: the format in which it quantises its input, or None. `forward` takes a
            `Quantized` in this format in place of the rows that it was made from.
        dtype: that of `weight`, and of the result for such codes. It follows `.to(dtype)`.
        quantized_weight: the weight's codes and scales.
        weight: a tensor that is decoded whenever its values are used. A write quantises it again.
    """

    def __init__(
        self, linear: nn.Linear, format: Format, *, weight_only: bool | None = None
    ) -> None:
        weight = linear.weight
        recipe = trial.choose(format, weight_only, [(weight.device, weight.dtype)])
        if misfit := recipe.misfit(linear.in_features, linear.out_features):
            raise ValueError(f"{misfit}, so it cannot hold {linear}")
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.register_parameter("bias", linear.bias)
        self._use(recipe, weight.dtype)
        self.hold(recipe.encode_weight(weight))

    @classmethod
    def take_over(cls, linear: Any, matrix: Tensor, recipe: Recipe) -> None:
        """Turns `linear` itself into a layer with no values yet, which `hold` then gives it.

        `matrix` is its weight as `[N, K]`. Hooks on it, and every reference to it, stay good. Its
        containers are replaced rather than changed, so that a shallow copy of its attributes can
        bring it back.
        """
        outline = torch.empty(matrix.shape, dtype=matrix.dtype, device="meta")
        change_class(linear, cls)
        linear.out_features, linear.in_features = matrix.shape
        linear._parameters = {"bias": linear.bias}
        linear._use(recipe, outline.dtype)
        linear.hold(recipe.encode_weight(outline))

    def forward(self, input: Tensor | Quantized | Codes) -> Tensor:
        """A token waits for this code, so the usual call goes straight to the operator."""
        held = self._buffers
        if not held["weight"] is held.get("weight_scale") is held.get("weight_block_scale") is None:
            return self._forward_with_lent_entries(input)
        if type(input) is Tensor and not input.is_nested:
            if not self.weight_only:
                if jit_tracing_state() or are_transforms_active():
                    return self._forward_any(input)
                return self._multiply_codes(codes_of(input, self._bits, self._divisor), input)
            if not is_any_autocast_enabled():
                return quantized_linear(
                    input,
                    None,
                    held["codes"],
                    held["scale"],
                    held["block_scale"],
                    self._bits,
                    self._parameters["bias"],
                    _INPUTS_DTYPE,
                )
        elif type(input) is tuple:  # From a patched forward.
            return self._multiply_codes(input, None)
        return self._forward_any(input)

    def _forward_with_lent_entries(self, input: Any) -> Tensor:
        held = self._buffers
        try:
            self.hold(self._operand())
            return QuantizedLinear.forward(self, input)
        finally:
            self._buffers = held

    def _forward_any(self, input: Any) -> Tensor:
        if isinstance(input, Quantized):
            if input.format != self.input_format:
                other = self.input_format
                wanted = f"or be in {other}" if other else "for a weight-only layer"
                raise ValueError(f"input must be a tensor {wanted}, not in {input.format}")
            codes: Codes = (input.data, input.scale, input.block_scale, self.dtype, None)
            return self._multiply_codes(codes, None)
        if getattr(input, "is_nested", False):
            return _for_each_row(self.forward, input)
        if not self.weight_only:
            if jit_tracing_state() or are_transforms_active():
                return _as_one_operator(input, *self._operand(), self.bias, self.recipe.name)
            return self._multiply_codes(codes_of(input, self._bits, self._divisor), input)
        if is_any_autocast_enabled():
            input = input.to(_under_autocast(input, input.dtype))
        return quantized_linear(input, None, *self._operand(), self._bits, self.bias, _INPUTS_DTYPE)

    def _multiply_codes(self, codes: Codes, input: Tensor | None) -> Tensor:
        """`input` is what they were made from, if it could need a gradient."""
        data, scale, block_scale, dtype, operands = codes
        bias = self._parameters["bias"]
        if forward_ad._current_level >= 0 and _has_tangent(input):  # The codes would drop it.
            raise NotImplementedError("normkern's ops have no forward-mode derivative")
        if is_grad_enabled() and (_needs_gradient(input) or _needs_gradient(bias)):
            with torch.no_grad():
                product = self._multiply_codes(codes, None)
            return StraightThrough.apply(product, input, bias, *self._operand(), self._bits)
        if is_any_autocast_enabled():
            dtype = _under_autocast(data, dtype)

        if self._has_row_scales and scale is not None:
            is_few = scale.numel() <= MOST_ROWS_FOR_OUR_KERNEL
            if operands is None or type(is_few) is not bool:  # The length may be symbolic.
                is_few = _holds_for_every_length(is_few)
            held = self._buffers
            if is_few or data.is_cpu:
                return quantized_linear(
                    data, scale, held["codes"], held["scale"], None, self._bits, bias, DTYPES[dtype]
                )
            # The steps below as one call. A compiler gets them apart, and can fuse the small ones.
            if operands is not None and dtype != torch.float32:
                is_fp16 = dtype == torch.float16
                return scaled_product(data, scale, held["codes"], held["scale"], bias, is_fp16)

        shape = (*data.shape[:-1], self.out_features)
        if data.numel() == 0:
            return data.new_empty(shape, dtype=dtype)
        operands = [] if operands is None else operands
        if not operands:
            operands.append(overflow.shown(self.recipe.format, data, scale, block_scale))
        multiply = self.recipe.product if data.is_cuda or data.is_meta else products.dequantized
        assert multiply is not None
        return multiply(operands[0], self._operand(), bias, dtype).view(shape)


def change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    module.__class__ = cls
    if "_old_forward" in vars(module):  # What accelerate's hook calls.
        vars(module)["_old_forward"] = MethodType(cls.forward, module)


def _quantize_and_multiply(input: Tensor, *args: Any) -> Tensor:
    *weight, bias, name = args
    layer = QuantizedLinear.__new__(QuantizedLinear)
    nn.Module.__init__(layer)
    layer._parameters["bias"], layer.out_features = bias, weight[0].shape[0]
    layer._use(recipe_called(name, weight_only=False), input.dtype)
    layer.hold(Weight(*weight))
    return layer._multiply_codes(codes_of(input, layer._bits, layer._divisor), input)


# Neither `vmap` nor `torch.jit.trace` takes a producer, some of whose results are None. A trace
# would also keep the branches that one length took.
_as_one_operator = define(
    None,
    "quantize_and_multiply(Tensor input, Tensor weight, Tensor? weight_scale,"
    " Tensor? weight_block_scale, Tensor? bias, str format) -> Tensor",
    cpu=_quantize_and_multiply,
    fake=_quantize_and_multiply,
    gradient=_quantize_and_multiply,
)


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _under_autocast(rows: Tensor, dtype: torch.dtype) -> torch.dtype:
    kind = rows.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else dtype


def _holds_for_every_length(condition: Any) -> bool:
    """Branching on a length that a graph leaves open would split the graph."""
    if not is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

    return statically_known_true(condition)


def _for_each_row(function: Callable[[Tensor], Tensor], input: Any) -> Tensor:
    if input.layout != torch.jagged:
        return torch.nested.as_nested_tensor([function(part) for part in input.unbind()])
    return torch.nested.nested_tensor_from_jagged(
        function(input.values()),
        input.offsets(),
        input.lengths(),
        input._ragged_idx,
        input._maybe_min_seqlen,
        input._maybe_max_seqlen,
    )
