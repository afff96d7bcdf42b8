"""Drawn calls of `quantized_linear`."""

from __future__ import annotations

import dataclasses

import torch
from hypothesis import strategies as st

import normkern as nk
from ops.drawn.draws import Draws
from ops.drawn.values import EXTREME, ORDINARY, Values
from ops.support.checklist import Checklist
from ops.support.compare import named
from ops.support.placement import DENSE, LAYOUTS, Layout, assert_guards_intact, dirty, place
from ops.support.quantized import map_parts, weight_parts
from ops.support.shapes import PLANS
from ops.support.tensors import BF16, DTYPES, FP16, FP32, map_tensors, randn

from .bounds import assert_exact, assert_gradients_within_bounds, assert_result_within_bounds
from .paths import CODES, FEW_TOKENS, MANY_TOKENS, as_input, small_integers
from .weights import WEIGHT_FORMATS, dyadic_weight, fitting, random_weight

# The most values of a weight, and of an input.
MOST_ELEMENTS = {"cpu": 2**14, "cuda": 2**18}
EXACT = "small integers"  # Beside `dyadic_weight`, so that the bound is zero at any width.


@dataclasses.dataclass
class DrawnProduct:
    format: str
    kind: torch.dtype | str
    shape: tuple[int, ...]  # The input's.
    weight_rows: int
    values: str
    bias_dtype: torch.dtype | None
    out_dtype: torch.dtype | None
    layouts: dict  # Without one for "out", the op allocates it.
    plan: str
    seed: int = 0


def mostly_dense(layouts):
    """A call takes the fast kernels only if the input and the weight are both aligned."""
    return st.sampled_from([DENSE] * 2 * len(layouts) + layouts)


def up_to(most):
    return st.integers(1, min(most, 160)) | st.integers(1, most)


@st.composite
def products(draw, most):
    format = draw(st.sampled_from(list(WEIGHT_FORMATS)))
    tokens = draw(st.one_of(*(st.integers(1, n) for n in (8, 40, FEW_TOKENS, 2 * MANY_TOKENS))))
    leading = draw(st.sampled_from([(tokens,), (1, tokens), (2, -(-tokens // 4), 2)]))
    step = draw(st.sampled_from([32, 32, 16, 1]))
    width = fitting(step * draw(up_to(max(most // max(tokens, 8) // step, 1))), format)
    dtypes = st.none() | st.sampled_from(list(DTYPES.values()))
    anywhere = [*LAYOUTS.values(), Layout(16), Layout(gaps=(0, 48))]
    layouts = {name: mostly_dense(anywhere) for name in ("input", "weight", "bias")}
    return DrawnProduct(
        format,
        draw(st.sampled_from([BF16, BF16, FP16, FP16, FP32, CODES])),
        (*leading, width),
        draw(up_to(max(most // max(width, tokens // 4), 1))),
        draw(st.just(EXACT) | st.sampled_from([*ORDINARY, *EXTREME, "nan"])),
        draw(dtypes),
        draw(dtypes),
        draw(st.fixed_dictionaries(layouts, optional={"out": mostly_dense(anywhere)})),
        draw(st.sampled_from(list(PLANS))),
    )


def arguments_of(call, device):
    sizes, layouts = (call.format, call.weight_rows, call.shape[-1], device), call.layouts
    if call.values == EXACT:
        input = small_integers(call.shape, call.kind, device, layouts["input"])
        weight = dyadic_weight(*sizes)
    else:
        values = Values(call.shape, BF16 if call.kind == CODES else call.kind, call.values)
        input = as_input(values.make("cpu"), call.kind, device, layouts["input"])
        weight = random_weight(*sizes)
    if layouts["weight"] != DENSE:
        weight = map_parts(lambda part: place(part, layouts["weight"]), weight)
    arguments = {"input": input, "weight": weight, "out_dtype": call.out_dtype}
    if call.bias_dtype:
        rows = (len(weight.data),)
        arguments["bias"] = small_integers(rows, call.bias_dtype, device, layouts["bias"])
    return arguments


def check_product(call, device):
    torch.manual_seed(call.seed)
    arguments, checklist = arguments_of(call, device), Checklist()
    read = {**named(arguments["input"]), **weight_parts(arguments)}
    originals = map_tensors(torch.clone, read)
    out = (assert_exact if call.values == EXACT else assert_result_within_bounds)(arguments)
    if "out" in call.layouts:
        given = nk.quantized_linear(**arguments, out=dirty(out, call.layouts["out"]))
        checklist.identical({"out": given}, {"out": out}, "with out=")
        assert_guards_intact({"out": given})
    if call.kind != CODES or call.bias_dtype:
        assert_gradients_within_bounds(arguments, randn(out.shape, out.dtype, device))
    checklist.identical(read, originals, "an argument")
    checklist.assert_passed()


DRAWS = {
    "quantized_linear": Draws(
        lambda device: products(MOST_ELEMENTS[device.type]), check_product, shards=12, share=0.25
    )
}
