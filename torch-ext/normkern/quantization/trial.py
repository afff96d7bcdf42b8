"""Tries a format's product on a GPU, against the dequantised one on the CPU.

Which products exist depends on the GPU, on torch and on cuBLAS. A product can also accept scales
in a layout that it does not read, and return wrong numbers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._threads import one_thread
from ..formats import Format
from ..ops.quantize.operators import quantize
from ..ops.quantize.product import scaled_product
from ..quantized import Quantized
from . import products
from .recipes import RECIPES, Recipe, recipe_for
from .weight import Weight

# One token, and a count that needs every kind of padding. The widths end in partial tiles.
_ROW_COUNTS = (1, 133)
_IN_FEATURES, _OUT_FEATURES = 384, 144
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16)
# Of each row, in relative L2 norm. A rounding to bf16 costs up to 0.4%, and NVFP4 has three.
_TOLERANCE = 0.015


class Failure(NamedTuple):
    is_refusal: bool  # If not, the product ran and was wrong.
    reason: str


def choose(
    format: Format,
    weight_only: bool | None,
    weights: Iterable[tuple[torch.device, torch.dtype]],
    argument: str = "format",
) -> Recipe:
    """For weights on those devices and in those dtypes. `None` gives way to any of their GPUs."""
    recipe = recipe_for(format, weight_only, argument)
    for device, dtype in weights:
        if weight_only is None and failure_on(recipe, device, dtype):
            return recipe_for(format, weight_only=True)
        require(recipe, device, dtype)
    return recipe


def require(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
    """Raises unless a layer can run on `device`."""
    if failure := failure_on(recipe, device, dtype):
        working = ", ".join(other.name for other in RECIPES if not attempt(other, device, dtype))
        raise RuntimeError(
            f"{recipe.name} with quantised inputs does not work on the "
            f"{torch.cuda.get_device_name(device)}: {failure.reason}. Give quantize_model "
            f"weight_only=True{f', or one of {working}' if working else ''}."
        )


def failure_on(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Failure | None:
    return None if recipe.weight_only or device.type != "cuda" else attempt(recipe, device, dtype)


@functools.cache
def attempt(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Failure | None:
    """Runs each form that a layer in `dtype` can use, since PyTorch has a kernel for each."""
    result_dtypes = dict.fromkeys((dtype, *_AUTOCAST_DTYPES))
    generator = torch.Generator().manual_seed(0)  # Our own, to leave the user's alone.
    with one_thread():
        weight = recipe.encode_weight(_draw(_OUT_FEATURES, generator).to(device, dtype))
        bias = _draw(1, generator)[0, :_OUT_FEATURES].to(device, dtype)
        for count in _ROW_COUNTS:
            rows = quantize(_draw(count, generator).to(device, dtype), recipe.format)
            for form in itertools.product((bias, None), result_dtypes):
                for product in _ways_to_call(recipe, form[1]):
                    if failure := _compare(product, rows, weight, *form):
                        return failure
    return None


def _ways_to_call(recipe: Recipe, dtype: torch.dtype) -> Iterator[products.Product]:
    """The operator comes last, since a refusal inside it would be printed and lose its reason."""
    assert recipe.product is not None
    yield recipe.product
    if recipe.product is products.with_row_scales and dtype != torch.float32:
        yield _by_the_operator


def _by_the_operator(
    rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    is_fp16 = dtype == torch.float16
    return scaled_product(rows.data, rows.scale, weight.codes, weight.scale, bias, is_fp16)


def _compare(
    product: products.Product,
    rows: Quantized,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Failure | None:
    try:
        actual = product(rows, weight, bias, dtype).cpu()
    except torch.OutOfMemoryError:
        raise  # That says nothing about the format, and must not be remembered.
    except (RuntimeError, ValueError) as error:
        first_line = str(error).partition("\n")[0].rstrip(".")
        return Failure(True, f"PyTorch refuses its product ({first_line})")
    rows = Quantized(rows.format, *_on_cpu(rows.data, rows.scale, rows.block_scale))
    bias_on_cpu = None if bias is None else bias.cpu()
    expected = products.dequantized(rows, Weight(*_on_cpu(*weight)), bias_on_cpu, torch.float32)
    worst = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not worst <= _TOLERANCE:  # Written so that a NaN fails.
        form = f"in {dtype} {'without' if bias is None else 'with'} a bias"
        return Failure(False, f"PyTorch's product is wrong {form}, with an error of {worst:.0%}")
    return None


def _draw(count: int, generator: torch.Generator) -> Tensor:
    """Rows whose runs of 16 columns differ in size, so that a misplaced scale shows."""
    values, exponents = (
        torch.randn(count, _IN_FEATURES // 16, run, generator=generator, device="cpu")
        for run in (16, 1)
    )
    return (values * exponents.exp2()).flatten(1)


def _on_cpu(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.cpu() for tensor in tensors]
