"""Strides and alignment. The sums are exact, so every layout must give the same values."""

import dataclasses
import functools

import pytest
import torch

import normkern as nk
from normkern._dispatch.limits import impose_limits
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each
from ops.support.placement import LAYOUTS, Layout, assert_guards_intact, dirty, place
from ops.support.probes import allocated_bytes, count_launches, has_tiled_kernels
from ops.support.quantized import map_parts
from ops.support.shapes import PLANS_WITH_GB10
from ops.support.tensors import BF16, FP16, FP32

from .bounds import assert_exact
from .paths import CODES, FEW_TOKENS, MANY_TOKENS, Failures, in_layout, small_integers
from .weights import KINDS, dyadic_weight

LEADING = {"few tokens": (2, 3, 2, 2), "many tokens": (2, 3, 2, MANY_TOKENS // 12)}
OF_MATRICES = {
    **{name: LAYOUTS[name] for name in ("offset-1", "offset-4", "odd-stride", "transposed")},
    "every-other-column": LAYOUTS["every-other-column"],
    "offset-16": Layout(16),
    "aligned-stride": Layout(gaps=(0, 48)),
}


def exact_call(leading, kind, format, device):
    return {
        "input": small_integers((*leading, 128), kind, device),
        "weight": dyadic_weight(format, 70, 128, device),
        "bias": small_integers((70,), BF16, device),
    }


@pytest.mark.kernels_ci
@each("leading", LEADING)
@each("kind", {"bf16": BF16, "fp16": FP16, CODES: CODES})
def test_the_input_the_bias_and_out_in_any_layout(kind, leading, device):
    arguments, failures = exact_call(leading, kind, "fp8-rows", device), Failures()
    expected = assert_exact(arguments)
    for name, layout in LAYOUTS.items():
        placed = {
            "input": (in_layout if kind == CODES else place)(arguments["input"], layout),
            "bias": place(arguments["bias"], layout),
            "out": dirty(expected, layout),
        }
        for moved in [*({key: value} for key, value in placed.items()), placed]:
            bits(placed["out"]).fill_(-1)
            with failures.noted():
                found, where = (
                    nk.quantized_linear(**{**arguments, **moved}),
                    f"{list(moved)} {name}",
                )
                assert_identical(found, expected, where)
                assert found is placed["out"] if "out" in moved else found.is_contiguous(), where
                assert_guards_intact({"out": placed["out"]}, where)
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
@pytest.mark.parametrize("tokens", [5, MANY_TOKENS])
def test_each_part_of_the_weight_in_any_layout(tokens, format, device):
    arguments, failures = exact_call((tokens,), BF16, format, device), Failures()
    expected, weight = assert_exact(arguments), arguments["weight"]
    for name, layout in OF_MATRICES.items():
        placed = map_parts(functools.partial(place, layout=layout), weight)
        for part, tensor in named(placed).items():
            moved = {**arguments, "weight": dataclasses.replace(weight, **{part: tensor})}
            with failures.noted():
                assert_identical(nk.quantized_linear(**moved), expected, f"{part} {name}")
    failures.assert_none()


@pytest.mark.parametrize("tokens", [5, MANY_TOKENS])
def test_expanded_operands(tokens, device):
    arguments = exact_call((tokens,), BF16, "nvfp4", device)
    for name in ("input", "bias"):
        tensor = arguments[name]
        for part in (tensor.flatten()[0], tensor[:1], tensor[..., :1]):
            assert_exact({**arguments, name: part.expand_as(tensor)}, f"{name} expanded")
    repeated = map_parts(lambda part: part[:1].expand_as(part), arguments["weight"])
    assert_exact({**arguments, "weight": repeated})


def test_an_input_of_any_rank(device):
    for leading in [(), (1,), (2, 1, 3), (2, 3, 1, 2, 2, 3), (2, 1, MANY_TOKENS // 2)]:
        for kind in (BF16, FP32, CODES):
            assert assert_exact(exact_call(leading, kind, "fp8-rows", device)).is_contiguous()


@pytest.mark.parametrize("format", KINDS)
def test_a_few_tokens_take_one_launch_and_no_copy_of_the_weight(format, cuda):
    for tokens, kind in [(1, BF16), (FEW_TOKENS, FP16), (9, FP32), (9, CODES)]:
        arguments = exact_call((tokens,), kind, format, cuda)
        out = nk.quantized_linear(**arguments)
        call = functools.partial(nk.quantized_linear, **arguments, out=out)
        assert (allocated_bytes(call), count_launches(call)) == (0, 1), f"{tokens} of {kind}"


def test_many_tokens_go_through_pytorchs_matmul_or_through_tiles(cuda, pytestconfig, suite_limits):
    """Or the tests that are meant for those paths would not reach them."""
    call = functools.partial(nk.quantized_linear, **exact_call((MANY_TOKENS,), FP16, "nvfp4", cuda))
    major, _ = torch.cuda.get_device_capability()
    if major in (9, 10) and not pytestconfig.getoption("--gb10"):
        assert count_launches(call) >= 3
    if has_tiled_kernels():
        anchor = torch.empty(1, device=cuda)
        impose_limits(anchor, *PLANS_WITH_GB10["GB10's plan"])
        try:
            assert count_launches(call) == 1
        finally:
            impose_limits(anchor, *suite_limits)


def test_a_chain_of_products_reads_each_result_after_it_is_written(cuda):
    """Each kernel lets the next one start early."""
    weight = dyadic_weight("fp8-rows", 256, 256, cuda)
    weight.scale.mul_(2**-6)
    for tokens in (1, 17, MANY_TOKENS):
        chained = waited = small_integers((tokens, 256), BF16, cuda)
        torch.cuda._sleep(10_000_000)  # The launches queue up behind it.
        for _ in range(8):
            chained = nk.quantized_linear(chained, weight)
        for _ in range(8):
            torch.cuda.synchronize()
            waited = nk.quantized_linear(waited, weight)
        assert_identical(chained, waited, f"{tokens} tokens")
