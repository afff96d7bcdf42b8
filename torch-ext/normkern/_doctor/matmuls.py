"""The checks of the ops that multiply by a weight, in every format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formats import FP8
from ..ops import experts, linear
from ..ops.activation.options import Gating
from ..ops.linear import joined
from ..ops.linear.operators import decode_weight
from ..ops.linear.weights import DTYPES, packed
from ..ops.quantize import operators as quantizing
from ..quantization.linear import MOST_ROWS_FOR_OUR_KERNEL
from ..quantized import Quantized
from .compare import require_close, require_identical
from .samples import EVERY_GATE_OPTION, FIELDS, LARGEST_BLOCK, Inputs, formats_for

_WEIGHT_ROWS = 40  # More than a tile, and few enough for the CPU.
_EXPERTS, _SLOTS = 3, 2
_CPU = torch.device("cpu")


def check_quantized_linear(inputs: Inputs) -> None:
    """The decoded weight stands for the gradient, whose matmul follows the caller's settings."""
    x, matrix = inputs.x, inputs.other[:_WEIGHT_ROWS].cpu()
    codes = quantizing.quantize(x.cpu(), FP8())
    for name, format in formats_for(matrix).items():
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


def check_joined_linear(inputs: Inputs) -> None:
    x = _first_columns(inputs.x[:MOST_ROWS_FOR_OUR_KERNEL])
    for name, layers in _layers(x, count=3):
        actual, expected = (
            joined.joined_linear(*_all_moved((x, None, *layers, DTYPES[None]), device))
            for device in (x.device, _CPU)
        )
        for ours, theirs in zip(actual, expected):
            require_close(f"a product with {name}", ours, theirs)


def check_gated_linear(inputs: Inputs) -> None:
    x = _first_columns(inputs.x[:MOST_ROWS_FOR_OUR_KERNEL])
    for name, layers in _layers(x, count=2):
        actual, expected = (
            joined.gated_linear(*_all_moved((x, *layers, *Gating().pack()), device))
            for device in (x.device, _CPU)
        )
        require_close(f"the gated product with {name}", actual, expected)


def check_routed_experts(inputs: Inputs) -> None:
    x = _first_columns(inputs.x)
    (tokens, width), generator = x.shape, torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return _normal(shape, x.dtype, generator)

    # One index in four names no expert.
    index = torch.randint(_EXPERTS + 1, (tokens, _SLOTS), generator=generator, device="cpu")
    routing = index, normal(tokens, _SLOTS)
    plain = normal(_EXPERTS, 2 * LARGEST_BLOCK, width), normal(_EXPERTS, width, LARGEST_BLOCK)
    biases = {"gate_up_bias": normal(*plain[0].shape[:2]), "down_bias": normal(_EXPERTS, width)}
    kinds: dict[str, list[Any]] = {
        "plain weights": list(plain),
        "transposed weights": [stack.mT.contiguous().mT for stack in plain],
    }
    for name, format in formats_for(plain[0]).items():
        format = replace(format, pad_rows_to=1) if isinstance(format, FP8) else format
        kinds[name] = [quantizing.quantize(stack, format) for stack in plain]

    def run(stacks: list[Any], is_gpt_oss: bool, device: torch.device) -> Tensor:
        options: dict[str, Any] = {name: bias.to(device) for name, bias in biases.items()}
        options = options | EVERY_GATE_OPTION if is_gpt_oss else {}
        return experts.routed_experts(*_all_moved((x, *routing, *stacks), device), **options)

    for number, (name, stacks) in enumerate(kinds.items()):
        actual, expected = (run(stacks, number % 2 == 1, d) for d in (x.device, _CPU))
        require_close(f"the mixture with {name}", actual, expected)


def _first_columns(x: Tensor) -> Tensor:
    """Few enough for the CPU, but an odd width stays odd."""
    return x[:, : LARGEST_BLOCK + x.shape[1] % LARGEST_BLOCK]


def _normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Its rows have a length of about 1, so that their products cannot overflow."""
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return (values / shape[-1] ** 0.5).to(dtype)


def _layers(x: Tensor, count: int) -> Iterator[tuple[str, list[Any]]]:
    """For each format, the weights and biases of `count` layers, and then their encoding."""
    generator = torch.Generator().manual_seed(0)
    matrices = _normal((count, _WEIGHT_ROWS, x.shape[1]), x.dtype, generator)
    biases = _normal((count, _WEIGHT_ROWS), x.dtype, generator)
    for name, format in formats_for(matrices).items():
        operands: list[Any] = []
        for matrix, bias in zip(matrices, biases):
            *weight, encoding = packed(quantizing.quantize(matrix, format))
            operands += *weight, bias
        yield name, [*operands, encoding]


def _all_moved(operands: Iterable[Any], device: torch.device) -> list[Any]:
    return [_moved(operand, device) for operand in operands]


def _moved(operand: Any, device: torch.device) -> Any:
    if not isinstance(operand, Quantized):
        return operand.to(device) if isinstance(operand, Tensor) else operand
    parts = {field: getattr(operand, field) for field in FIELDS}
    return replace(operand, **{f: t.to(device) for f, t in parts.items() if t is not None})
