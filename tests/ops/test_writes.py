"""`out=` and the in-place forms: they write the result, nothing else, and tell autograd."""

import dataclasses

import pytest
import torch

import normkern as nk

from .cases import (
    ADD_LAYERNORM,
    ADD_RMSNORM,
    ALL_FORMATS,
    BF16,
    FP32,
    GELU_AND_MUL,
    KINDS_OF_WIDTH,
    LAYERNORM,
    LAYERNORM_QUANT,
    OPS,
    PER_SAMPLE,
    PRODUCERS,
    RMSNORM,
    RMSNORM_QUANT,
    ROWS,
    SILU_AND_MUL,
    each,
    map_tensors,
    randn,
    tensors_of,
)
from .compare import assert_identical
from .placement import (
    DENSE,
    LAYOUTS,
    READ_IN_PLACE,
    Layout,
    assert_guards_intact,
    dirty,
    dirty_quantized,
    place,
)
from .probes import allocated_bytes

WITH_OUT = {
    "rmsnorm": RMSNORM,
    "rmsnorm-widening": RMSNORM.but(out_dtype=FP32),
    "layernorm-fp32": LAYERNORM.but(FP32),
    "silu_and_mul": SILU_AND_MUL,
    "gelu_and_mul": GELU_AND_MUL,
}
WITH_INPLACE = {
    "add_rmsnorm": ADD_RMSNORM,
    "add_rmsnorm-fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32)),
    "add_layernorm-scaled": ADD_LAYERNORM.but(input_scale=PER_SAMPLE),
}
AWKWARD_WIDTHS = (1, 13, 72, 769, 2880, 3584, 8191, 41_088, 70_001, 262_147, 262_152)
PLACEMENTS = [
    *(((3, width), "dense", DENSE) for width in AWKWARD_WIDTHS),
    *(((3, width), "offset-1", Layout(1)) for width in KINDS_OF_WIDTH),
    *(((2, 3, 2, 5, width), *item) for width in (13, 136) for item in LAYOUTS.items()),
]


def placed_calls(case, device):
    """Arguments among guards, the result that they should give, their layout, and a label."""
    for shape, name, layout in PLACEMENTS:
        (width,) = case.widths(shape[-1:])
        arguments = case.arguments((*shape[:-1], width), device)
        placed = map_tensors(lambda t, layout=layout: place(t, layout), arguments)
        yield placed, case.op(**arguments), layout, f"width {width}, {name}"


@pytest.mark.kernels_ci
@each("case", WITH_OUT)
def test_out_is_filled(case, device):
    for arguments, expected, layout, where in placed_calls(case, device):
        out = dirty(expected, layout)
        assert case.op(**arguments, out=out) is out
        assert_identical(out, expected, where)
        assert_guards_intact({"out": out}, where)


@each("case", {"rmsnorm": RMSNORM, "layernorm": LAYERNORM, "gelu_and_mul": GELU_AND_MUL})
def test_out_may_be_the_input(case, device):
    for arguments, expected, _, where in placed_calls(case, device):
        case.op(**arguments, out=arguments["input"])
        assert_identical(arguments["input"], expected, where)
        assert_guards_intact(tensors_of(arguments), where)


@pytest.mark.parametrize("half", [0, 1], ids=["gate", "up"])
def test_an_activation_may_replace_half_of_its_input(half, device):
    x = randn((5, 2 * 136), BF16, device)
    expected = list(x.clone().chunk(2, -1))
    expected[half] = nk.silu_and_mul(x)
    nk.silu_and_mul(x, out=x.chunk(2, -1)[half])
    assert_identical(x, torch.cat(expected, -1))


@pytest.mark.kernels_ci
def test_inplace_rms_norm_is_rmsnorm_into_its_input(device):
    x, weight, bias = LAYERNORM.arguments((5, 4096), device).values()
    options = {"bias": bias, "weight_offset": 1.0, "rounding": "stepwise"}
    expected = nk.rmsnorm(x, weight, 0.5, **options)
    assert nk.inplace_rms_norm(x, weight, 0.5, **options) is x
    assert_identical(x, expected)


@each("case", WITH_INPLACE)
def test_inplace_writes_the_norm_to_input_and_the_sum_to_residual(case, device):
    for arguments, expected, _, where in placed_calls(case, device):
        normed, summed = case.op(**arguments, inplace=True)
        assert normed is arguments["input"] and summed is arguments["residual"]
        assert_identical((normed, summed), expected, where)
        assert_guards_intact(tensors_of(arguments), where)


@each("case", {"rmsnorm": RMSNORM_QUANT.but(residual=ROWS), "layernorm": LAYERNORM_QUANT})
def test_an_inplace_producer_writes_the_sum_and_leaves_the_input(case, device):
    for arguments, expected, _, where in placed_calls(case, device):
        original = arguments["input"].clone()
        result = case.op(**arguments, inplace=True)
        assert result.residual is arguments["residual"]
        assert_identical(result, expected, where)
        assert_identical(arguments["input"], original, where)
        assert_guards_intact(tensors_of(arguments), where)


@each("case", {**WITH_INPLACE, "layernorm_quant": LAYERNORM_QUANT})
def test_a_streamed_row_is_not_added_twice_in_place(case, device, plans):
    for width in KINDS_OF_WIDTH[2:]:
        arguments = case.arguments((3, width), device)
        expected = case.op(**arguments)
        for plan in plans():
            result = case.op(**map_tensors(torch.clone, arguments), inplace=True)
            assert_identical(result, expected, f"width {width}, {plan}")


@each("case", PRODUCERS)
def test_a_producer_fills_the_callers_buffers(case, device):
    for name, format in ALL_FORMATS.items():
        variant = case.but(format=format)
        for width in variant.widths((13, 769, 2880, 41_000)):
            arguments = variant.arguments((3, 1, width), device)
            expected = case.op(**arguments)
            for offset in (0, 1):
                out, buffers = dirty_quantized(expected, offset)
                where = f"{name}, width {width}, offset {offset}"
                assert case.op(**arguments, out=out) is out, where
                assert_identical(out, expected, where)
                assert_guards_intact(buffers, where)


def test_rms_is_optional_in_the_callers_buffers(device):
    arguments = RMSNORM_QUANT.arguments((3, 128), device)
    expected = dataclasses.replace(nk.rmsnorm_quant(**arguments), rms=None)
    out, _ = dirty_quantized(expected)
    assert_identical(nk.rmsnorm_quant(**arguments, out=out), expected)


@each("case", OPS)
def test_other_calls_leave_their_arguments_alone(case, device):
    for width in KINDS_OF_WIDTH:
        arguments = case.arguments((2, width), device)
        originals = map_tensors(torch.clone, tensors_of(arguments))
        case.op(**arguments)
        assert_identical(tensors_of(arguments), originals, f"width {width}")


def writing_calls(device, layout=DENSE):
    """Each way to write into a caller's tensors: a name, the call, and the tensors written."""

    def prepare(case):
        arguments = case.arguments((2, 3, 2, 5, 128), device)
        return map_tensors(lambda t: place(t, layout), arguments), case.op(**arguments)

    def call(op, *positional, **keywords):
        return lambda: op(*positional, **keywords)

    for name, case in WITH_OUT.items():
        arguments, result = prepare(case)
        out = dirty(result, layout)
        yield name, call(case.op, **arguments, out=out), [out]
    for name, case in {"add_rmsnorm": ADD_RMSNORM, "add_layernorm": ADD_LAYERNORM}.items():
        arguments, _ = prepare(case)
        written = [arguments["input"], arguments["residual"]]
        yield name, call(case.op, **arguments, inplace=True), written
    for name, case in PRODUCERS.items():
        arguments, result = prepare(case)
        out, buffers = dirty_quantized(result)
        yield name, call(case.op, **arguments, out=out), list(buffers.values())

    arguments, result = prepare(LAYERNORM_QUANT)
    out, _ = dirty_quantized(dataclasses.replace(result, residual=None))
    in_place = call(nk.layernorm_quant, **arguments, inplace=True, out=out)
    yield "layernorm_quant in place", in_place, [arguments["residual"]]

    x, weight = prepare(RMSNORM)[0].values()
    yield "inplace_rms_norm", call(nk.inplace_rms_norm, x, weight, 1e-6), [x]

    arguments, result = prepare(SILU_AND_MUL)
    out, scale = torch.empty_like(result, dtype=torch.float8_e4m3fn), torch.ones(1, device=device)
    yield "silu_and_mul_quant", call(nk.silu_and_mul_quant, out, arguments["input"], scale), [out]


def test_writes_bump_the_version_counter(device):
    for name, call, written in writing_calls(device):
        before = [tensor._version for tensor in written]
        call()
        assert all(t._version > version for t, version in zip(written, before)), name


def test_a_backward_pass_notices_that_its_tensor_was_overwritten(device):
    x = randn((3, 64), FP32, device)
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    nk.inplace_rms_norm(x, None, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_writes_work_in_inference_mode(device):
    expected = [(call(), written)[1] for _, call, written in writing_calls(device)]
    torch.manual_seed(0)
    with torch.inference_mode():
        for (name, call, written), tensors in zip(writing_calls(device), expected):
            call()
            assert_identical(dict(enumerate(written)), dict(enumerate(tensors)), name)


@each("layout", {"dense": DENSE, **READ_IN_PLACE})
def test_writes_allocate_nothing(layout, cuda):
    for name, call, _ in writing_calls(cuda, layout):
        assert allocated_bytes(call) == 0, name


def test_broadcast_parameters_are_read_where_they_lie(cuda):
    x, residual = randn((2, 3, 17, 128), BF16, cuda)
    shift, scale, gate = randn((3, 1, 3 * 128), BF16, cuda).chunk(3, -1)

    def modulate():
        nk.add_layernorm(x, residual, scale, shift, input_scale=gate, inplace=True)

    assert allocated_bytes(modulate) == 0
