"""One check for each op. It runs the op where its inputs lie, and raises unless the CPU agrees."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

import torch
from torch import Tensor

from ..formats import FP8, MXFP4, MXFP8, NVFP4, Format
from ..ops import activation, experts, groupnorm, layernorm, linear, modulation, rmsnorm, rope
from ..ops.cache import write_cache
from ..ops.linear.operators import decode_weight
from ..ops.linear.weights import DTYPES, packed
from ..ops.modulation.fused import modulated_norm
from ..ops.quantize import operators as quantizing
from ..ops.quantize.elements import encode_e4m3, encode_e4m3fnuz
from ..quantized import Quantized
from .compare import require_close, require_identical
from .samples import Inputs

Check = Callable[[Inputs], None]

_STATIC_SCALE = 0.02  # Small enough for the largest values to saturate.
_LARGEST_BLOCK = 128
_HEAD_WIDTH = 128
_FIELDS = ("data", "scale", "block_scale")
_WEIGHT_ROWS = 40  # More than a tile, and few enough for the CPU.
_EXPERTS, _SLOTS = 3, 2
_EVERY_GATE_OPTION: dict[str, Any] = {
    "gate": "even",
    "limit": 1.5,
    "alpha": 1.702,
    "up_offset": 1.0,
}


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
        formats_on_cpu = _formats(rows)
        for name, format in _formats(inputs.x).items():
            actual, expected = (
                fused(inputs, format),
                quantizing.quantize(rows, formats_on_cpu[name]),
            )
            for field in _FIELDS:
                if (tensor := getattr(expected, field)) is not None:
                    require_identical(f"the {field} of {name}", getattr(actual, field), tensor)

    return check


def _check_silu_and_mul_quant(inputs: Inputs) -> None:
    both, scale = torch.cat((inputs.x, inputs.other), -1), _static_scale(inputs.x)
    scaled = activation.silu_and_mul(both).cpu().float() * scale.cpu().reciprocal()
    encoders = {torch.float8_e4m3fn: encode_e4m3, torch.float8_e4m3fnuz: encode_e4m3fnuz}
    for dtype, encode in encoders.items():
        out = inputs.x.new_empty(inputs.x.shape, dtype=dtype)
        activation.silu_and_mul_quant(out, both, scale)
        require_identical(str(dtype), out.view(torch.uint8), encode(scaled))


def _check_modulated_norm(inputs: Inputs) -> None:
    """Only `patch` calls this operator. It has the bits of its two steps."""
    x, weight, bias, scale = inputs.x, inputs.weight, inputs.bias, inputs.other
    expected = modulation.modulate(layernorm.layernorm(x, weight, bias, 1e-6), scale, bias)
    norm = (x, weight, bias, None, None, 1e-6, 0.0, 0, True)
    actual, _ = modulated_norm(*norm, scale, bias, 1.0, False)
    require_identical("a modulated norm", actual, expected)


def _check_write_cache(inputs: Inputs) -> None:
    """Only `cudagraph` calls this operator, on keys that have just been rotated."""
    key, value = inputs.x[None, :, None], inputs.other[None, :, None]
    caches = key.new_zeros(2, 1, len(inputs.x), 3, key.shape[3])
    expected = caches.cpu().clone()
    expected[0, :, :, 2:], expected[1, :, :, 2:] = key.cpu(), value.cpu()
    write_cache(*caches, key, value, torch.tensor([7], device=key.device), 5)
    require_identical("a cache that was written", caches, expected)


def _check_quantized_linear(inputs: Inputs) -> None:
    """The decoded weight stands for the gradient, whose matmul follows the caller's settings."""
    x, matrix = inputs.x, inputs.other[:_WEIGHT_ROWS].cpu()
    codes = quantizing.quantize(x.cpu(), FP8())
    for name, format in _formats(matrix).items():
        on_cpu = quantizing.quantize(matrix, format)
        weight, bias = _moved(on_cpu, x.device), inputs.bias[: len(on_cpu.data)]
        require_close(
            f"the product with {name}",
            linear.quantized_linear(x, weight, bias),
            linear.quantized_linear(x.cpu(), on_cpu, bias.cpu()),
        )
        require_close(
            f"the product of codes with {name}",
            linear.quantized_linear(_moved(codes, x.device), weight),
            linear.quantized_linear(codes, on_cpu),
        )
        decoded = decode_weight(*packed(weight), 0, len(weight.data), DTYPES[x.dtype])
        require_identical(f"decoded {name}", decoded, on_cpu.dequantize(x.dtype))


def _check_routed_experts(inputs: Inputs) -> None:
    """It takes only the first columns, for the CPU's sake, but an odd width stays odd."""
    x = inputs.x[:, : _LARGEST_BLOCK + inputs.x.shape[1] % _LARGEST_BLOCK]
    (tokens, width), generator = x.shape, torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values / shape[-1] ** 0.5).to(x.dtype)

    # One index in four names no expert.
    index = torch.randint(_EXPERTS + 1, (tokens, _SLOTS), generator=generator, device="cpu")
    routing = index, normal(tokens, _SLOTS)
    plain = normal(_EXPERTS, 2 * _LARGEST_BLOCK, width), normal(_EXPERTS, width, _LARGEST_BLOCK)
    biases = {"gate_up_bias": normal(*plain[0].shape[:2]), "down_bias": normal(_EXPERTS, width)}
    kinds: dict[str, list[Any]] = {
        "plain weights": list(plain),
        "transposed weights": [stack.mT.contiguous().mT for stack in plain],
    }
    for name, format in _formats(plain[0]).items():
        format = replace(format, pad_rows_to=1) if isinstance(format, FP8) else format
        kinds[name] = [quantizing.quantize(stack, format) for stack in plain]

    def run(stacks: list[Any], is_gpt_oss: bool, device: torch.device) -> Tensor:
        options: dict[str, Any] = {name: bias.to(device) for name, bias in biases.items()}
        options = options | _EVERY_GATE_OPTION if is_gpt_oss else {}
        arguments = (_moved(each, device) for each in (x, *routing, *stacks))
        return experts.routed_experts(*arguments, **options)

    for number, (name, stacks) in enumerate(kinds.items()):
        actual, expected = (run(stacks, number % 2 == 1, d) for d in (x.device, index.device))
        require_close(f"the mixture with {name}", actual, expected)


def _moved(operand: Any, device: torch.device) -> Any:
    if isinstance(operand, Tensor):
        return operand.to(device)
    parts = {field: getattr(operand, field) for field in _FIELDS}
    return replace(operand, **{f: t.to(device) for f, t in parts.items() if t is not None})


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
    return activation.act_and_mul(_interleaved(inputs), **_EVERY_GATE_OPTION)


def _act_and_mul_quant(inputs: Inputs, format: Format) -> Quantized:
    return activation.act_and_mul_quant(_interleaved(inputs), format, **_EVERY_GATE_OPTION)


def _formats(rows: Tensor) -> dict[str, Format]:
    """The formats that can hold `rows`."""
    scale = _static_scale(rows)
    formats: dict[str, Format] = {"static FP8": FP8(scale=scale), "FP8 per row": FP8()}
    if rows.shape[-1] % _LARGEST_BLOCK == 0:
        formats |= {
            "FP8 per 128": FP8(group_size=128, pad_rows_to=4),
            "FP8 per 64": FP8(group_size=64, power_of_two=True, scale_layout="row"),
            "NVFP4": NVFP4(),
            "static, swizzled NVFP4": NVFP4(scale=scale, swizzled=True),
            "swizzled MXFP8": MXFP8(swizzled=True),
            "MXFP4": MXFP4(),
        }
    return formats


def _static_scale(beside: Tensor) -> Tensor:
    return beside.new_full((1,), _STATIC_SCALE, dtype=torch.float32)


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
    "rope": _in_turn(_differentiable(_rope), _check_write_cache),
    "rmsnorm_rope": _differentiable(_rmsnorm_rope),
    "modulate": _in_turn(
        _differentiable(lambda i: modulation.modulate(i.x, i.weight, i.bias, rounding="stepwise")),
        _check_modulated_norm,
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
    "quantized_linear": _check_quantized_linear,
    "routed_experts": _check_routed_experts,
}
