"""The operator that `patch` calls for a norm and its modulation equals those two steps."""

import itertools

import normkern as nk
from normkern.ops.modulation.fused import modulated_norm
from normkern.ops.norm.options import NormOptions
from ops.support.backward import gradients, incoming_for
from ops.support.compare import assert_identical, named
from ops.support.marks import each
from ops.support.placement import LAYOUTS, place
from ops.support.probes import count_launches
from ops.support.row_case import PER_SAMPLE, PER_TOKEN, ROWS, SHARED, RowCase
from ops.support.tensors import BF16, DTYPES, FP32, randn, tensors_of
from ops.support.tracing import TRACERS, assert_trace_has_eager_gradients


def fused(input, scale, shift, centered, rounding, norm_rounding="once", **tensors):
    """The call that `patch` makes for a norm that has parameters of its own."""
    norm = map(tensors.get, ("weight", "bias", "residual", "input_scale"))
    options = NormOptions(eps=1e-5, stepwise=norm_rounding == "stepwise").pack()
    stepwise = rounding == "stepwise"
    out, summed = modulated_norm(input, *norm, *options, centered, scale, shift, 1.0, stepwise)
    return out if summed is None else (out, summed)


def unfused(scale, shift, centered, rounding, norm_rounding="once", **tensors):
    name = ("add_" if "residual" in tensors else "") + ("layernorm" if centered else "rmsnorm")
    result = named(getattr(nk, name)(**tensors, eps=1e-5, rounding=norm_rounding))
    return {**result, "out": nk.modulate(result["out"], scale, shift, rounding=rounding)}


NORM = RowCase(fused, BF16, weight=SHARED, scale=PER_SAMPLE, shift=PER_SAMPLE, rounding="stepwise")
NORMS = {
    "rmsnorm": NORM.but(centered=False, shift=None, norm_rounding="stepwise"),
    "rmsnorm-and-add": NORM.but(centered=False, shift=PER_TOKEN, rounding="once"),
    "layernorm": NORM.but(centered=True, bias=SHARED),
    "fp32-parameters": NORM.but(centered=True, weight=SHARED.of(FP32), scale=PER_TOKEN.of(FP32)),
    "add_rmsnorm": NORM.but(centered=False, residual=ROWS, bias=SHARED),
    "add_layernorm": NORM.but(centered=True, residual=ROWS, input_scale=PER_SAMPLE, bias=SHARED),
    "fp32-residual": NORM.but(centered=True, residual=ROWS.of(FP32), rounding="once"),
}


@each("case", NORMS)
@each("dtype", DTYPES)
def test_a_modulated_norm_equals_its_two_steps(dtype, case, device, plans):
    for width in (13, 64, 769, 3072, 8192, 41_088):
        arguments = case.but(dtype).arguments((2, min(35, 2**12 // width + 2), width), device)
        expected = unfused(**arguments)
        for plan in plans():
            assert_identical(fused(**arguments), expected, f"width {width}, {plan}")


@each("case", NORMS)
def test_a_modulated_norm_in_any_layout_and_with_leaves(case, device):
    arguments = case.arguments((2, 5, 64), device)
    expected = unfused(**arguments)
    for (name, tensor), kind in itertools.product(tensors_of(arguments).items(), LAYOUTS):
        found = fused(**{**arguments, name: place(tensor, LAYOUTS[kind])})
        assert_identical(found, expected, f"{name}: {kind}")
    incoming = incoming_for(expected)
    assert_identical(gradients(fused, arguments, incoming), gradients(unfused, arguments, incoming))


def test_a_modulated_norms_results_are_contiguous(device):
    x, residual = (randn((5, 2, 64), BF16, device).transpose(0, 1) for _ in range(2))
    norm = (x, None, None, residual, None, *NormOptions(keeps_layout=True).pack(), False)
    assert all(result.is_contiguous() for result in modulated_norm(*norm, x, None, 1.0, False))


@each("case", NORMS)
def test_a_modulated_norm_of_no_rows(case, device):
    arguments = case.arguments((2, 0, 64), device)
    assert_identical(fused(**arguments), unfused(**arguments))


# `torch.jit.trace` raises on any operator that has an optional result.
@each("trace", {name: trace for name, trace in TRACERS.items() if name != "jit.trace"})
def test_a_traced_modulated_norm_has_the_eager_gradients(trace, device):
    case = NORMS["add_rmsnorm"].but(bias=None)
    assert_trace_has_eager_gradients(trace, case.op, case.arguments((2, 3, 64), device))


@each("case", NORMS)
def test_a_modulated_norm_is_one_launch(case, cuda):
    arguments = case.arguments((2, 35, 3072), cuda)
    assert count_launches(lambda: fused(**arguments)) == 1
