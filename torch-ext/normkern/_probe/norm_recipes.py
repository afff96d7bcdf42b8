"""Finds how a recognised norm rounds and lays out its result in one kind of call.

That depends on the dtypes, on autocast and on the device, any of which can change after patching.
So each kind of call is probed when it first comes, on its own device.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._dispatch import checks
from ..ops import layernorm, rmsnorm
from ..ops.norm import formulas
from ..ops.norm.operators import check_inputs
from ..ops.norm.options import NormOptions, Packed
from .formula import Formula
from .isolation import MaybeDtype, Skip, autocast_dtype, autocast_to, can_probe, isolated
from .samples import ENOUGH, Sampler, agreement, is_addressable, leading_sizes, strides
from .sandbox import Sandbox
from .standin import Shape, StandIn

_MOST_COLUMNS = 4096  # common/planes.h has the same number.
_NO_KERNEL = "it rounds or lays out its result in a way that the kernels do not"


class Call(NamedTuple):
    """A kind of call: its device, and the dtypes of autocast and of each tensor."""

    device: torch.device
    autocast: MaybeDtype
    input: torch.dtype
    weight: MaybeDtype
    bias: MaybeDtype
    gate: MaybeDtype


@dataclass(eq=False)
class KnownNorm:
    """One kind of norm. It holds no module, so layers and their copies share it."""

    standin: StandIn
    formula: Formula
    # The shape of a row, and the number of leading dimensions, in a call that the module takes.
    row: Shape
    rank: int
    # Of the inputs on which it was seen to be right. At another, it may do something else.
    input_ranks: frozenset[int]
    # The one width at which a module without parameters is known to be right, if there is one.
    only_width: int | None
    _recipes: dict[tuple[Any, ...], NormRecipe | Skip] = field(default_factory=dict)

    def recipe_for(self, x: Any, weight: Any, bias: Any, gate: MaybeDtype) -> NormRecipe | Skip:
        """For a call on `x`'s device and dtype, with these as the module's parameters."""
        if not all(tensor is None or is_addressable(tensor) for tensor in (weight, bias)):
            return Skip("its parameters are not plain tensors on the CPU or a GPU")
        device = x.device
        call = (
            device,
            autocast_dtype(device),
            x.dtype,
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
            gate,
        )
        return self.recipe(Call(*call))

    def knows(self, shape: Shape) -> bool:
        return len(shape) in self.input_ranks and self.only_width in (None, shape[-1])

    def recipe(self, call: Call) -> NormRecipe | Skip:
        if call not in self._recipes:
            if not can_probe(call.device):
                return Skip("its first call came while a CUDA graph was being captured")
            self._recipes[call] = isolated(_find_recipe, self, call)
        return self._recipes[call]

    def recipe_on_cpu(self, dtype: torch.dtype) -> NormRecipe | Skip:
        """For tensors that all have one dtype."""
        names = (self.formula.weight, self.formula.bias, self.formula.gate)
        weight, bias, gate = (None if name is None else dtype for name in names)
        return self.recipe(Call(torch.device("cpu"), None, dtype, weight, bias, gate))

    def run_stock(
        self, call: Call, x: Tensor, weight: Any, bias: Any, gate: Any = None
    ) -> tuple[Tensor, int]:
        """The module's own forward on samples, and how many of PyTorch's ops it took."""
        given = {self.formula.weight: weight, self.formula.bias: bias}
        tensors = {
            name: given[name] if name in given else x.new_ones(shape)
            for name, shape in self.standin.shapes.items()
        }
        inputs, sandbox = [x] if gate is None else [x, gate], Sandbox(len(self.row))
        with autocast_to(call.device, call.autocast):
            return self.standin.run_in_both_modes(sandbox, tensors, *inputs), sandbox.ops


class NormRecipe:
    """How the kernels give a norm's result in one kind of call."""

    def __init__(
        self, norm: KnownNorm, call: Call, options: NormOptions, rounds_offset: bool
    ) -> None:
        self.norm, self.call, self.options = norm, call, options
        # The module adds the offset in the weight's own dtype, a rounding that the kernels lack.
        self.rounds_offset = rounds_offset
        self.dtype = options.out_dtype or call.input
        self.operators = (layernorm if options.centered else rmsnorm).operators
        self._packed = (options._replace(weight_offset=0.0) if rounds_offset else options).pack()
        self.takes_columns = False  # Rows that lie across memory, as in a view of channels.
        self.stock_ops = 0  # How many of PyTorch's ops the module's own code takes.

    def takes(self, x: Tensor) -> bool:
        """False where the kernels would need a copy, or might not be right."""
        if not self.norm.knows(x.shape):
            return False
        if x.is_contiguous():
            return True
        # PyTorch's own ops treat channels-last tensors unlike any that we probe with.
        if x.dim() >= 4 and x.stride(1) == 1:
            return False
        # The kernels address three leading dimensions, once they have merged what they can.
        steps = strides(x)
        if x.stride(-1) == 1:
            return len(steps) <= 4
        is_simple = len(steps) <= 4 or x.movedim(-1, 1).is_contiguous()
        return self.takes_columns and is_simple and 1 in steps and x.shape[-1] <= _MOST_COLUMNS

    def run(self, x: Tensor, weight: Any, bias: Any, gate: Tensor | None) -> Tensor:
        return self.operators.norm(x, self.factor(weight), bias, gate, *self._packed)

    def factor(self, weight: Any) -> Any:
        """The weight as the operators take it."""
        return weight + self.options.weight_offset if self.rounds_offset else weight

    def pack(self, stepwise: bool, dtype: MaybeDtype, offset: float | None = None) -> Packed:
        """Its options as part of a fusion, which may round and offset in a way of its own."""
        offset = self._packed[1] if offset is None else offset
        return self.options._replace(
            stepwise=stepwise, out_dtype=dtype, weight_offset=offset, keeps_layout=False
        ).pack()

    def run_stock(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return self.norm.run_stock(self.call, x, weight, bias)[0]


def _find_recipe(norm: KnownNorm, call: Call) -> NormRecipe:
    formula, sampler = norm.formula, Sampler()
    if any(dtype is not None and dtype not in checks.FLOATS for dtype in call[1:]):
        raise Skip("it has a dtype that the kernels lack")
    weight, bias = (
        None if name is None or dtype is None else sampler.normal(norm.standin.shapes[name], dtype)
        for name, dtype in ((formula.weight, call.weight), (formula.bias, call.bias))
    )
    leading = leading_sizes(norm.rank, norm.row)
    x = sampler.rows(leading, norm.row, formula.row_magnitudes(call.input)).to(call.input)
    gate = None if call.gate is None else sampler.normal(x.shape, call.gate)
    try:
        check_inputs(x, weight, bias, None, None, gate, formula.options.eps)
    except ValueError as error:
        raise Skip(f"for the kernels, {error}") from None

    def run_and_count(x: Tensor, gate: Tensor | None) -> tuple[Tensor, int]:
        placed: Any = [None if t is None else t.to(call.device) for t in (x, weight, bias, gate)]
        return norm.run_stock(call, *placed)

    def run(x: Tensor, gate: Tensor | None) -> Tensor:
        return run_and_count(x, gate)[0]

    result, stock_ops = run_and_count(x, gate)
    if result.dtype not in checks.FLOATS:
        raise Skip(_NO_KERNEL)
    once = formula.options._replace(
        keeps_layout=_keeps_layout(run, x, gate), out_dtype=result.dtype
    )

    def score(recipe: NormRecipe) -> float:
        factor, options = weight, recipe.options
        if recipe.rounds_offset and weight is not None:
            factor, options = weight + options.weight_offset, options._replace(weight_offset=0.0)
        return agreement(result, formulas.norm(x, factor, bias, gate, options, call.input)[0])

    choices = [(once, False), (once._replace(stepwise=True), False), (once, True)]
    best = max((NormRecipe(norm, call, *choice) for choice in choices), key=score)
    if score(best) < ENOUGH:
        raise Skip(_NO_KERNEL)
    best.stock_ops = stock_ops
    if gate is None and len(norm.row) == 1 and result.dtype == x.dtype and x.dim() > 1:
        columns = x.movedim(-1, 0).contiguous().movedim(0, -1)
        best.takes_columns = strides(run(columns, None)) == strides(
            columns if once.keeps_layout else x
        )
    return best


def _keeps_layout(
    run: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, gate: Tensor | None
) -> bool:
    """Elementwise code gives its result the input's layout, and fused code a contiguous one."""
    if gate is not None and not run(x, _transposed(gate)).is_contiguous():
        raise Skip(_NO_KERNEL)
    transposed = _transposed(x)
    result = run(transposed, gate)
    if not result.is_contiguous() and strides(result) != strides(transposed):
        raise Skip(_NO_KERNEL)
    return not result.is_contiguous()


def _transposed(tensor: Tensor) -> Tensor:
    """The same values, with the first two dimensions swapped in memory."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor
