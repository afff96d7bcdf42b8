"""The operators of the producers. Each starts with DESTINATION and ends with an `Encoding`.

The buffers have the shapes that the format asks for; producers.py sees to that.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._options import Encoding
from .._reference import activations, norms
from .._reference.formats import encode_into
from . import activation as activation_ops
from . import checks
from . import norm as norm_ops
from .library import kernel_op
from .overlap import check_writes

DESTINATION = "Tensor(a!) data, Tensor(b!)? scale, Tensor(c!)? block_scale"
ENCODING = (
    "int scheme, Tensor? given_scale, int group_size, float divisor, bool power_of_two,"
    " bool swizzled"
)


class _Call:
    """The arguments of a quantising operator, sorted by their role."""

    def __init__(self, args: tuple[Any, ...], extra_outputs: tuple[str, ...] = ()) -> None:
        names = ("data", "scale", "block_scale", *extra_outputs)
        options = len(Encoding._fields)
        self.outputs = {f"out.{name}": tensor for name, tensor in zip(names, args)}
        self.inputs = args[len(names) : -options]
        self.encoding = Encoding(*args[-options:])
        for name, tensor in {**self.outputs, "scale": self.encoding.given_scale}.items():
            checks.has_device(name, tensor, self.inputs[0].device)

    def check_writes(self, inputs: checks.Named, residual: Tensor | None = None) -> None:
        others = {**inputs, "scale": self.encoding.given_scale}
        check_writes(self.outputs, {"residual": residual}, others)

    def store(self, rows: Tensor) -> None:
        data, scale, block_scale, *_ = self.outputs.values()
        encode_into(data, scale, block_scale, rows, self.encoding)


def _check_quantize(*args: Any) -> None:
    checks.rows(*_Call(args).inputs)


@kernel_op(f"({DESTINATION}, Tensor input, {ENCODING}) -> ()", _check_quantize)
def quantize(*args: Any) -> None:
    _check_quantize(*args)
    call = _Call(args)
    (input,) = call.inputs
    call.check_writes({"input": input})
    call.store(input)


def _check_act_and_mul_quant(*args: Any) -> None:
    checks.gate_and_up(*_Call(args).inputs[:2])


@kernel_op(f"({DESTINATION}, {activation_ops.INPUTS}, {ENCODING}) -> ()", _check_act_and_mul_quant)
def act_and_mul_quant(*args: Any) -> None:
    call = _Call(args)
    input, up, activation = call.inputs
    gate, up = checks.gate_and_up(input, up)
    call.check_writes({"input": gate, "up": up})
    call.store(activations.act_and_mul(gate, up, activation))


_NORM_OUTPUTS = ("rms", "normed", "residual")


def _check_norm_quant(*args: Any) -> None:
    input, weight, bias, residual, eps, *_ = _Call(args, _NORM_OUTPUTS).inputs
    norm_ops.check_inputs(input, weight, bias, residual, None, None, eps)


@kernel_op(
    f"({DESTINATION}, Tensor(d!)? rms, Tensor(e!)? normed, Tensor(f!)? summed, Tensor input,"
    f" Tensor? weight, Tensor? bias, Tensor? residual, {norm_ops.OPTIONS}, {ENCODING}) -> ()",
    _check_norm_quant,
)
def norm_quant(*args: Any) -> None:
    _check_norm_quant(*args)
    call = _Call(args, _NORM_OUTPUTS)
    input, weight, bias, residual, eps, weight_offset, flags = call.inputs
    call.check_writes({"input": input, "weight": weight, "bias": bias}, residual)
    *_, rms, normed, summed = call.outputs.values()

    rows = norms.add_residual(summed, input, residual, None, flags)
    result, variance = norms.norm(rows, weight, bias, None, eps, weight_offset, flags, input.dtype)
    result = result.to(input.dtype)
    if rms is not None:
        rms.copy_(variance.sqrt())
    if normed is not None:
        normed.copy_(result)
    call.store(result)
