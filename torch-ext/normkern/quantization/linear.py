"""The module that `quantize_model` installs.

PyTorch's private names: as a subclass of `nn.Module`, it uses and overrides those of that class.
It also asks whether forward-mode AD is on.
"""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .._dispatch.checks import FLOATS
from .._dispatch.private import is_any_autocast_enabled
from ..formats import FP8, MXFP8, Format
from ..ops.linear.operators import quantized_linear
from ..ops.linear.weights import DTYPES
from ..quantized import Quantized
from . import loaders, overflow, products, state, trial
from .decoded import DecodedWeight, Source
from .gradient import StraightThrough
from .moving import sparing_buffers
from .recipes import Recipe
from .sharing import Codes, codes_of
from .weight import Weight

# Up to this many rows of FP8() codes go to our kernel, and more to PyTorch's product.
MOST_ROWS_FOR_OUR_KERNEL = 16
_INPUTS_DTYPE = DTYPES[None]


class QuantizedLinear(nn.Linear):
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

    recipe: Recipe
    weight_only: bool
    input_format: Format | None
    dtype: torch.dtype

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
        linear.__class__ = cls
        linear.out_features, linear.in_features = matrix.shape
        linear._parameters = {"bias": linear.bias}
        if "_old_forward" in vars(linear):  # What accelerate's hook calls.
            linear._old_forward = MethodType(cls.forward, linear)
        linear._use(recipe, outline.dtype)
        linear.hold(recipe.encode_weight(outline))

    def change_recipe(self, recipe: Recipe) -> None:
        """To the other one of the same format, which has the same codes and scales."""
        weight = self._operand()
        if weight.scale is not None:
            weight = weight._replace(scale=state.as_field("weight_scale", weight.scale, recipe))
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
        names it finds among the buffers, so each has an empty one.
        """
        if self.recipe.transposes_scale and weight.scale is not None:
            weight = weight._replace(scale=weight.scale.t())
        names = [name for name, field in state.FIELDS.items() if getattr(weight, field) is not None]
        self._buffers = {**weight._asdict(), **dict.fromkeys(names)}
        self._non_persistent_buffers_set = {state.FIELDS[name] for name in names}

    def _operand(self) -> Weight:
        held: Any = self._buffers  # This spares nn.Module's slow search for each attribute.
        scale = held["scale"].t() if self.recipe.transposes_scale else held["scale"]
        return Weight(held["codes"], scale, held["block_scale"])

    def forward(self, input: Tensor | Quantized | Codes) -> Tensor:
        """A token waits for this code, so the usual call goes straight to the operator."""
        if type(input) is Tensor and not input.is_nested:
            if not self.weight_only:
                return self._multiply_codes(codes_of(input, self._bits, self._divisor), input)
            if not is_any_autocast_enabled():
                held = self._buffers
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
            if is_few or data.is_cpu:
                held = self._buffers
                weight = held["codes"], held["scale"], None, self._bits
                return quantized_linear(data, scale, *weight, bias, DTYPES[dtype])

        shape = (*data.shape[:-1], self.out_features)
        if data.numel() == 0:
            return data.new_empty(shape, dtype=dtype)
        operands = [] if operands is None else operands
        if not operands:
            operands.append(overflow.shown(self.recipe.format, data, scale, block_scale))
        multiply = self.recipe.product if data.is_cuda or data.is_meta else products.dequantized
        assert multiply is not None
        return multiply(operands[0], self._operand(), bias, dtype).view(shape)

    @property
    def quantized_weight(self) -> Quantized:
        return self._operand().as_quantized(self.recipe.format)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        source = self._source()
        if is_compiling():  # A compiler itself drops the work if no value is used.
            return source.decode(self.dtype)
        if loaders.is_read_by_accelerate():
            codes = self._entry_for_accelerate("weight")
            # It casts what it loads to this dtype, and would make FP8 codes of 16-bit weights.
            if codes.dtype == torch.uint8:
                return codes
        outline = torch.empty(source.shape, dtype=self.dtype, device="meta")
        return DecodedWeight(outline, source, self._replace_weight)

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

    def _replace_weight(self, values: Tensor) -> Source:
        if not isinstance(values, Tensor) or values.dim() != 2 or values.dtype not in FLOATS:
            raise ValueError("weight must be a matrix of float16, bfloat16 or float32")
        if misfit := self.recipe.misfit(values.shape[1], values.shape[0]):
            raise ValueError(f"weight cannot have shape {list(values.shape)}: {misfit}")
        trial.require(self.recipe, values.device, values.dtype)
        if not isinstance(values, DecodedWeight):
            self.hold(self.recipe.encode_changed(values, self._operand()))
        elif not values.is_whole() or values.source.recipe != self.recipe:
            self.hold(self.recipe.encode_changed(values.decoded(), self._operand()))
        elif values.source.weight.codes is not self._buffers["codes"]:
            self.hold(values.source.weight)
        (self.out_features, self.in_features), self.dtype = values.shape, values.dtype
        return self._source()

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

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        """Serves `.to`, `.cuda`, `.half` and their kin. Codes and scales move, but are not cast."""
        target = convert(self._operand().codes.new_empty(0, dtype=self.dtype))
        # Layerwise casting keeps a layer in float8 between its calls.
        runs_in = target.dtype if target.dtype in FLOATS else torch.bfloat16
        trial.require(self.recipe, target.device, runs_in)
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
        loaders.catch_next_write(self, name, partial(self._receive, name, entry))
        return entry

    def _receive(self, name: str, old: Tensor, entry: Tensor) -> None:
        entry = state.without_cast(entry, old.dtype)
        if mismatch := state.mismatch({name: entry}, {name: old}):
            raise ValueError(state.refusal("weight", self.recipe, mismatch))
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
