"""One check for each op. It runs the op where its inputs lie, and raises unless the CPU agrees."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..formats import Format
from ..ops import activation, groupnorm, layernorm, modulation, rmsnorm, rope
from ..ops.cache import write_cache
from ..ops.modulation.fused import modulated_norm
from ..ops.quantize import operators as quantizing
from ..ops.quantize.elements import encode_e4m3, encode_e4m3fnuz
from ..quantized import Quantized
from . import matmuls
from .compare import require_close, require_identical
from .samples import EVERY_GATE_OPTION, FIELDS, Inputs, formats_for, static_scale

Check = Callable[[Inputs], None]

_HEAD_WIDTH = 128


def _differentiable(op: Callable[[Inputs], Any]) -> Check:
    """Results and gradients may differ from the CPU's by a rounding."""

    def run(inputs: Inputs) -> dict[str, Tensor]:
        with torch.no_grad():  # Inference may take other kernels than training.
            found = {f"result {n}": result for n, result in enumerate(_as_tuple(op(inputs)))}
        names = ("x", "other", "weight", "bias")
        leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in names}
        results = _as_tuple(op(inputs._replace(**leaves)))
        torch.autograd.backward(results, [inputs.gradient] * len(results))
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                found[f"the gradient of {name}"] = leaf.grad
        return found

    def check(inputs: Inputs) -> None:
        actual = run(inputs)
        for name, expected in run(inputs.on_cpu()).items():
            require_close(name, actual[name], expected)

    return check


def _producer(fused: Callable[[Inputs, Format], Quantized], plain: Callable[..., Tensor]) -> Check:
    """Every format has the very bytes that the CPU makes of the device's unquantised rows.

    The CPU's own rows would not do: one rounding in them can change a code.
    """

    def check(inputs: Inputs) -> None:
        rows = plain(inputs).cpu()
        formats_on_cpu = formats_for(rows)
        for name, format in formats_for(inputs.x).items():
            actual, expected = (
                fused(inputs, format),
                quantizing.quantize(rows, formats_on_cpu[name]),
            )
            for field in FIELDS:
                if (tensor := getattr(expected, field)) is not None:
                    require_identical(f"the {field} of {name}", getattr(actual, field), tensor)

    return check


def _check_silu_and_mul_quant(inputs: Inputs) -> None:
    both, scale = torch.cat((inputs.x, inputs.other), -1), static_scale(inputs.x)
    scaled = activation.silu_and_mul(both).cpu().float() * scale.cpu().reciprocal()
    encoders = {torch.float8_e4m3fn: encode_e4m3, torch.float8_e4m3fnuz: encode_e4m3fnuz}
    for dtype, encode in encoders.items():
        out = inputs.x.new_empty(inputs.x.shape, dtype=dtype)
        activation.silu_and_mul_quant(out, both, scale)
        require_identical(str(dtype), out.view(torch.uint8), encode(scaled))


def _check_modulated_norm(inputs: Inputs) -> None:
    """It has the bits of its two steps."""
    x, weight, bias, scale = inputs.x, inputs.weight, inputs.bias, inputs.other
    expected = modulation.modulate(layernorm.layernorm(x, weight, bias, 1e-6), scale, bias)
    norm = (x, weight, bias, None, None, 1e-6, 0.0, 0, True)
    actual, _ = modulated_norm(*norm, scale, bias, 1.0, False)
    require_identical("a modulated norm", actual, expected)


def _check_write_cache(inputs: Inputs) -> None:
    key, value = inputs.x[None, :, None], inputs.other[None, :, None]
    caches = key.new_zeros(2, 1, len(inputs.x), 3, key.shape[3])
    expected = caches.cpu().clone()
    expected[0, :, :, 2:], expected[1, :, :, 2:] = key.cpu(), value.cpu()
    write_cache(*caches, key, value, torch.tensor([7], device=key.device), 5)
    require_identical("a cache that was written", caches, expected)


def _on_columns(norm: Callable[[Tensor], Tensor]) -> Check:
    """Rows that lie across memory take other kernels, which have the same bits."""

    def check(inputs: Inputs) -> None:
        require_identical(
            "a transposed input's result", norm(inputs.x.T), norm(inputs.x.T.contiguous())
        )

    return check


def _over_channels(norm: Callable[[Tensor, Tensor | None, Tensor | None], Tensor]) -> Check:
    """The rows serve as samples, as the channels of an image, and as its pixels."""
    return _in_turn(
        _differentiable(lambda i: norm(i.x, i.weight, i.bias)),
        _differentiable(lambda i: norm(i.x[None], None, None)[0]),
        _differentiable(lambda i: norm(i.x.T[None], i.weight, i.bias)[0].T),
    )


def _in_turn(*checks: Check) -> Check:
    def check(inputs: Inputs) -> None:
        for part in checks:
            part(inputs)

    return check


def _rope(inputs: Inputs) -> Tensor:
    turned = inputs.x.shape[-1] // 2 * 2
    cos, sin = inputs.other[..., :turned], inputs.bias[:turned]
    return rope.rope(inputs.x, cos, sin, rotary_dim=turned, rounding="stepwise")


def _rmsnorm_rope(inputs: Inputs) -> Tensor:
    """A partial rotation by fp32 tables. They are frozen, so that the fused backward pass runs."""
    width = inputs.x.shape[-1]
    heads = inputs.x.unflatten(-1, (-1, width if width % _HEAD_WIDTH else _HEAD_WIDTH))
    pairs = heads.shape[-1] // 4
    cos, sin = (t.detach()[..., None, :pairs].float() for t in (inputs.other, inputs.bias))
    options: dict[str, Any] = {"across_heads": True, "pairing": "adjacent", "rotary_dim": 2 * pairs}
    return rope.rmsnorm_rope(heads, inputs.weight, cos, sin, **options).flatten(-2)


def _interleaved(inputs: Inputs) -> Tensor:
    return torch.stack((inputs.x, inputs.other), -1).flatten(-2)


def _act_and_mul(inputs: Inputs) -> Tensor:
    return activation.act_and_mul(_interleaved(inputs), **EVERY_GATE_OPTION)


def _act_and_mul_quant(inputs: Inputs, format: Format) -> Quantized:
    return activation.act_and_mul_quant(_interleaved(inputs), format, **EVERY_GATE_OPTION)


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


CHECKS: dict[str, Check] = {
    "rmsnorm": _in_turn(
        _differentiable(lambda i: rmsnorm.rmsnorm(i.x, i.weight)), _on_columns(rmsnorm.rmsnorm)
    ),
    "inplace_rms_norm": _differentiable(
        lambda i: rmsnorm.inplace_rms_norm(i.x.clone(), i.weight, 1e-6, rounding="stepwise")
    ),
    "layernorm": _in_turn(
        _differentiable(lambda i: layernorm.layernorm(i.x, i.weight, i.bias)),
        _on_columns(layernorm.layernorm),
    ),
    "add_rmsnorm": _differentiable(lambda i: rmsnorm.add_rmsnorm(i.x, i.other, i.weight)),
    "add_layernorm": _differentiable(
        lambda i: layernorm.add_layernorm(i.x, i.other, i.weight, i.bias)
    ),
    "gated_rmsnorm": _differentiable(lambda i: rmsnorm.gated_rmsnorm(i.x, i.other, i.weight)),
    "groupnorm": _over_channels(
        lambda x, weight, bias: groupnorm.groupnorm(x, 1, weight, bias, activation="silu")
    ),
    "channel_rmsnorm": _over_channels(
        lambda x, weight, bias: groupnorm.channel_rmsnorm(x, weight, bias=bias, activation="silu")
    ),
    "silu_and_mul": _differentiable(lambda i: activation.silu_and_mul(i.x, i.other)),
    "gelu_and_mul": _differentiable(lambda i: activation.gelu_and_mul(i.x, i.other)),
    "act_and_mul": _differentiable(_act_and_mul),
    "rope": _differentiable(_rope),
    "rmsnorm_rope": _differentiable(_rmsnorm_rope),
    "modulate": _differentiable(
        lambda i: modulation.modulate(i.x, i.weight, i.bias, rounding="stepwise")
    ),
    "scaled_add": _differentiable(lambda i: modulation.scaled_add(i.x, i.other, i.weight)),
    "quantize": _producer(lambda i, format: quantizing.quantize(i.x, format), lambda i: i.x),
    "rmsnorm_quant": _producer(
        lambda i, format: rmsnorm.rmsnorm_quant(i.x, i.weight, format),
        lambda i: rmsnorm.rmsnorm(i.x, i.weight),
    ),
    "layernorm_quant": _producer(
        lambda i, format: layernorm.layernorm_quant(i.x, i.weight, i.bias, format),
        lambda i: layernorm.layernorm(i.x, i.weight, i.bias),
    ),
    "act_and_mul_quant": _in_turn(
        _producer(
            lambda i, format: activation.act_and_mul_quant(i.x, format, up=i.other),
            lambda i: activation.silu_and_mul(i.x, i.other),
        ),
        _producer(_act_and_mul_quant, _act_and_mul),
    ),
    "silu_and_mul_quant": _check_silu_and_mul_quant,
    "quantized_linear": matmuls.check_quantized_linear,
    "routed_experts": matmuls.check_routed_experts,
    # Only `patch` and `cudagraph` call these.
    "modulated_norm": _check_modulated_norm,
    "joined_linear": matmuls.check_joined_linear,
    "gated_linear": matmuls.check_gated_linear,
    "write_cache": _check_write_cache,
}
