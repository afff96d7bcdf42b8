"""Bad stacks and bad routing. The CPU path and the binding must name the same argument."""

import dataclasses
import math

import pytest
import torch

import normkern as nk
from ops.families.linear.test_errors import spoilt
from ops.support.compare import named
from ops.support.quantized import map_parts, quantized_on
from ops.support.refusals import another_device, assert_raises_untouched
from ops.support.tensors import BF16, FP16

from .mixtures import KINDS, PLAIN, Experts, Routing

pytestmark = pytest.mark.kernels_ci

SUFFIXES = {"data": "", "scale": "_scale", "block_scale": "_block_scale"}
STACKS = pytest.mark.parametrize("stack", ["gate_up", "down"])


def good_call(kind, device, hidden=256):
    return Experts(kind, BF16, hidden, 256, bias_dtype=BF16).arguments(Routing(5, 2, 3), device)


def assert_refuses(name, why, arguments, **bad):
    __tracebackhide__ = True
    arguments = {**arguments, **bad}
    for form in (arguments, {**arguments, "out": torch.zeros_like(arguments["input"])}):
        assert_raises_untouched(nk.routed_experts, form, f"^{name} ", why, frozen=bad)


def test_bad_tokens(device):
    good = good_call("plain", device)
    x, index, weights = (good[name] for name in ("input", "index", "routing_weights"))
    for why, bad in {"a vector": x[0], "a batch": x[None]}.items():
        assert_refuses("input", why, good, input=bad)
    for why, bad in {
        "a token short": index[1:],
        "a vector": index[:, 0],
        "floats": index.float(),
        "bytes": index.to(torch.uint8),
        "booleans": index > 0,
    }.items():
        assert_refuses("index", why, good, index=bad)
    for why, bad in {"a slot short": weights[:, 1:], "integers": index}.items():
        assert_refuses("routing_weights", why, good, routing_weights=bad)


@STACKS
def test_a_bad_plain_stack(stack, device):
    good = good_call("plain", device)
    given, bias = good[stack], good[f"{stack}_bias"]
    for why, bad in {
        "nothing": None,
        "a list of experts": list(given),
        "a matrix": given[0],
        "no experts": given[:0],
        "no rows": given[:, :0],
        "a row short": given[:, 1:],
        "a column short": given[..., 1:],
        "fp16": given.to(FP16),
        "fp32": given.float(),
        "codes": given.to(torch.float8_e4m3fn),
    }.items():
        assert_refuses(stack, why, good, **{stack: bad, f"{stack}_bias": None})
    for why, bad in {"one for all": bias[0], "an expert short": bias[1:]}.items():
        assert_refuses(f"{stack}_bias", why, good, **{f"{stack}_bias": bad})


def test_stacks_that_do_not_agree(device):
    plain, quantized = (good_call(kind, device, hidden=64) for kind in ("plain", "nvfp4"))
    assert_refuses("down", "only down is quantised", plain, down=quantized["down"])
    assert_refuses("down", "only gate_up is quantised", quantized, down=plain["down"])
    assert_refuses("down", "an expert short", plain, down=plain["down"][1:], down_bias=None)
    assert_refuses("down", "not transposed", plain, down=plain["down"].mT, down_bias=None)
    assert_refuses("gate_up", "the width of the bytes", quantized, input=plain["input"][:, :32])


@STACKS
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in PLAIN])
def test_a_bad_part_of_a_quantised_stack(kind, stack, device):
    good = good_call(kind, device)
    for field, suffix in SUFFIXES.items():
        part = getattr(good[stack], field)
        versions = {"unwanted": torch.ones(1, device=device)} if part is None else spoilt(part)
        if part is not None and field != "data" and part.numel() > 1:
            versions["an expert or a row short"] = part[:-1]
        if field == "data":
            versions["other bytes"] = part.view(torch.float8_e5m2)
        for why, bad in versions.items():
            changed = {stack: dataclasses.replace(good[stack], **{field: bad})}
            assert_refuses(stack + suffix, f"{field}: {why}", good, **changed)


@STACKS
def test_a_quantised_stack_that_is_no_stack_of_whole_blocks(stack, device):
    good = good_call("nvfp4", device)
    given = good[stack]
    for why, bad in {
        "a matrix": map_parts(lambda part: part[0], given),
        "half a block": dataclasses.replace(given, data=given.data[..., :-4]),
        "no format": dataclasses.replace(given, format="nvfp4"),
        "elsewhere": quantized_on(another_device(device), given),
    }.items():
        assert_refuses(stack, why, good, **{stack: bad})


def test_bad_options_of_the_gate(device):
    good = good_call("plain", device)
    for name, values in {
        "gate": ["odd", None],
        "limit": [0.0, -1.0, math.nan, "7"],
        "alpha": [None, "1"],
        "up_offset": [None, "1"],
    }.items():
        for value in values:
            assert_refuses(name, repr(value), good, **{name: value})
    assert_refuses("alpha", "beside GELU", good, alpha=1.702, activation="gelu")


@STACKS
def test_out_may_not_be_the_input_or_lie_in_a_stack(stack, device):
    good = good_call("nvfp4", device)
    x = good["input"]
    assert_raises_untouched(nk.routed_experts, {**good, "out": x}, "^out overlaps input")
    for field, part in named(good[stack]).items():
        out = part.flatten().view(torch.uint8).view(BF16)[: x.numel()].view_as(x)
        pattern = rf"^out overlaps {stack}{SUFFIXES[field]}\b"
        assert_raises_untouched(nk.routed_experts, {**good, "out": out}, pattern)
