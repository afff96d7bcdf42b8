"""torch.compile, torch.export and meta tensors: a traced op gives the eager one's bits."""

import io

import pytest
import torch

import normkern as nk

from .backward import gradients, incoming_for
from .cases import (
    ALL_FORMATS,
    BF16,
    BROADCASTS,
    DIFFERENTIABLE,
    OPS,
    PRODUCERS,
    QUANTIZE,
    RMSNORM_QUANT,
    VARIANTS,
    each,
    format_on,
    randn,
    tensors_of,
)
from .compare import assert_identical, assert_same_kind, named
from .placement import dirty_quantized

# No two sizes are equal, or a trace would give them one symbol.
SHAPES = [(2, 5, 256), (3, 47, 384)]
STANCES = ["default", "fail_on_recompile"]
EVERY_FORMAT = {name: QUANTIZE.but(format=format) for name, format in ALL_FORMATS.items()}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_whole(function, backend="aot_eager", **options):
    # A cached graph would hide a change to an op's fake or backward, and a pool of compile
    # workers takes longer to start than these graphs take to build.
    if backend == "inductor":
        options["options"] = {"fx_graph_cache": False, "compile_threads": 1}
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@each("case", {**OPS, **EVERY_FORMAT})
def test_one_graph_serves_every_shape(case, device):
    compiled = compile_whole(case.op, dynamic=True)
    for shape, stance in zip(SHAPES, STANCES):
        arguments = case.arguments(shape, device)
        with torch.compiler.set_stance(stance):
            assert_identical(compiled(**arguments), case.op(**arguments), f"shape {shape}")


@each(
    "case",
    {
        **DIFFERENTIABLE,
        "modulated": BROADCASTS["add_layernorm-modulated"],
        "fp32-residual": VARIANTS["add_rmsnorm-fp32-residual"],
    },
)
def test_one_backward_graph_serves_every_shape(case, device):
    compiled = compile_whole(case.op, dynamic=True)
    for shape, stance in zip(SHAPES, STANCES):
        arguments = case.arguments(shape, device)
        incoming = incoming_for(case.op(**arguments))
        expected = gradients(case.op, arguments, incoming)
        with torch.compiler.set_stance(stance):
            assert_identical(gradients(compiled, arguments, incoming), expected, f"shape {shape}")


def write_into_views(qkv, residual, weight, fp8, scale, quantized):
    q, k, v = qkv.view(-1, 3, 2, 128).unbind(1)
    nk.inplace_rms_norm(q, weight, 1e-6)
    nk.rmsnorm(k.transpose(0, 1), k.transpose(0, 1), weight, 1e-5)
    nk.add_layernorm(v, residual[:, :2], weight, inplace=True)
    nk.gelu_and_mul(q, k, out=residual[:, 2:])
    nk.silu_and_mul_quant(fp8, qkv, scale)
    nk.rmsnorm_quant(
        q, weight, quantized.format, residual=residual[:, 2:], inplace=True, out=quantized
    )
    return nk.layernorm(qkv)


# MX stays off Inductor, which cannot write a caller's e8m0 tensor on the CPU by any means.
@pytest.mark.parametrize(
    ("format", "backend"),
    [(nk.MXFP8(), "aot_eager"), (nk.FP8(group_size=64), "inductor")],
    ids=["aot_eager", "inductor"],
)
def test_writes_into_views(format, backend, device):
    def run(function):
        torch.manual_seed(0)
        qkv, residual = randn((7, 768), BF16, device), randn((7, 4, 128), BF16, device)
        weight, scale = randn((128,), BF16, device), torch.tensor([0.02], device=device)
        fp8 = torch.empty(7, 384, dtype=torch.float8_e4m3fn, device=device)
        quantized, buffers = dirty_quantized(nk.quantize(residual[:, 2:], format))
        result = function(qkv, residual, weight, fp8, scale, quantized)
        return {"result": result, "qkv": qkv, "residual": residual, "fp8": fp8, **buffers}

    assert_identical(run(compile_whole(write_into_views, backend)), run(write_into_views))


def test_inductor_trains_and_quantises(device):
    def block(input, residual, weight):
        normed, summed = nk.add_rmsnorm(input, residual, weight)
        return nk.silu_and_mul(normed), summed

    def serve(input, residual, weight):
        return [nk.rmsnorm_quant(input, weight, f, residual=residual) for f in formats]

    formats = [format_on(device, format) for format in ALL_FORMATS.values()]
    arguments = OPS["add_rmsnorm"].arguments(SHAPES[0], device)
    incoming = incoming_for(block(**arguments))
    assert_identical(
        gradients(compile_whole(block, "inductor", dynamic=True), arguments, incoming),
        gradients(block, arguments, incoming),
    )
    results = compile_whole(serve, "inductor")(**arguments)
    for name, result, expected in zip(ALL_FORMATS, results, serve(**arguments)):
        assert_identical(result, expected, name)


def test_formats_are_built_and_decoded_inside_a_graph(device):
    def round_trips(x, scale):
        formats = [nk.FP8(scale=scale), nk.FP8(group_size=64), nk.NVFP4(swizzled=True), nk.MXFP4()]
        return {i: nk.quantize(x, format).dequantize(BF16) for i, format in enumerate(formats)}

    x, scale = randn(SHAPES[0], BF16, device), torch.tensor([0.02], device=device)
    assert_identical(compile_whole(round_trips)(x, scale), round_trips(x, scale))


class Call(torch.nn.Module):
    def __init__(self, op, arguments):
        super().__init__()
        self.op = op
        self.options = {k: v for k, v in arguments.items() if not isinstance(v, torch.Tensor)}

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


def export_with_dynamic_rows(case, arguments):
    tensors, rows = tensors_of(arguments), case.row_operands()
    dynamic = {name: {1: torch.export.Dim.DYNAMIC} if name in rows else None for name in tensors}
    module = Call(case.op, arguments)
    return torch.export.export(module, (tensors,), dynamic_shapes=(dynamic,))


@each("case", {**OPS, **{name: EVERY_FORMAT[name] for name in ("nvfp4-static", "mxfp4-swizzled")}})
def test_export(case, device):
    program = export_with_dynamic_rows(case, case.arguments((2, 5, 256), device))
    arguments = case.arguments((2, 131, 256), device)
    assert_identical(program.module()(tensors_of(arguments)), case.op(**arguments))


def test_a_strict_export_survives_saving(device):
    def produce(input, weight):
        return nk.rmsnorm_quant(input, weight, nk.NVFP4(swizzled=True))

    tensors = tensors_of(RMSNORM_QUANT.arguments(SHAPES[0], device))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Call(produce, {}), (tensors,), strict=True), file)
    file.seek(0)
    result = torch.export.load(file).module()(tensors)
    assert result.format == nk.NVFP4(swizzled=True)
    assert_identical(result, produce(**tensors))


@each("case", {**VARIANTS, **PRODUCERS, **EVERY_FORMAT})
def test_meta_tensors_predict_the_result(case, device):
    real, meta = (case.arguments(SHAPES[0], where) for where in (device, "meta"))
    expected, predicted = named(case.op(**real)), named(case.op(**meta))
    assert_same_kind(predicted, expected)
    for name, tensor in predicted.items():
        assert tensor.is_meta and tensor.stride() == expected[name].stride(), name
    if case.formula is not None:
        assert_same_kind(gradients(case.op, meta, predicted), tensors_of(real))


@pytest.mark.parametrize(
    ("call", "operator"),
    [
        (lambda x, weight: nk.rmsnorm(x, weight), "rmsnorm"),
        (lambda x, weight: nk.add_rmsnorm(x, x, weight), "add_rmsnorm"),
        (lambda x, weight: nk.add_rmsnorm(x, x.clone(), weight, inplace=True), "rmsnorm_out"),
    ],
    ids=["rmsnorm", "add_rmsnorm", "in place"],
)
def test_a_subclass_of_the_weight_sees_the_operator(call, operator, device):
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    call(torch.ones(2, 8, device=device), torch.ones(8, device=device).as_subclass(Watching))
    assert f"{operator}.default" in seen
