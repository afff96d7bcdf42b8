"""Formats and `Quantized` results inside compiled and exported programs."""

import io

import pytest
import torch

import normkern as nk
from ops.families.norm.cases import ADD_RMSNORM
from ops.support.compare import assert_identical
from ops.support.formats import ALL_FORMATS, format_on
from ops.support.placement import dirty_quantized
from ops.support.tensors import BF16, randn, tensors_of
from ops.support.tracing import KeywordCall, PositionalCall, compile_whole, exported

from .cases import RMSNORM_QUANT

SHAPE = (2, 5, 256)


def test_inductor_takes_every_format(device):
    def serve(input, residual, weight):
        return [nk.rmsnorm_quant(input, weight, f, residual=residual) for f in formats]

    formats = [format_on(device, format) for format in ALL_FORMATS.values()]
    arguments = ADD_RMSNORM.arguments(SHAPE, device)
    results = compile_whole(serve, "inductor")(**arguments)
    for name, result, expected in zip(ALL_FORMATS, results, serve(**arguments)):
        assert_identical(result, expected, name)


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


def test_a_producer_fills_buffers_beside_a_trainable_weight(device):
    def fill(input, weight, out):
        nk.rmsnorm_quant(input, weight, out.format, out=out)

    input, weight, format = RMSNORM_QUANT.arguments(SHAPE, device).values()
    expected = nk.rmsnorm_quant(input, weight, format)
    for function in (fill, compile_whole(fill)):
        out, buffers = dirty_quantized(expected)
        function(input, torch.nn.Parameter(weight), out)
        assert_identical(out, expected)
        assert not any(buffer.requires_grad for buffer in buffers.values())


def test_formats_are_built_and_decoded_inside_a_graph(device):
    def round_trips(x, scale):
        formats = [nk.FP8(scale=scale), nk.FP8(group_size=64), nk.NVFP4(swizzled=True), nk.MXFP4()]
        return {i: nk.quantize(x, format).dequantize(BF16) for i, format in enumerate(formats)}

    x, scale = randn(SHAPE, BF16, device), torch.tensor([0.02], device=device)
    assert_identical(compile_whole(round_trips)(x, scale), round_trips(x, scale))


def test_a_strict_export_survives_saving(device):
    def produce(input, weight):
        return nk.rmsnorm_quant(input, weight, nk.NVFP4(swizzled=True))

    tensors = tensors_of(RMSNORM_QUANT.arguments(SHAPE, device))
    file = io.BytesIO()
    torch.export.save(torch.export.export(KeywordCall(produce, {}), (tensors,), strict=True), file)
    file.seek(0)
    result = torch.export.load(file).module()(tensors)
    assert result.format == nk.NVFP4(swizzled=True)
    assert_identical(result, produce(**tensors))


def test_an_exported_producer_does_not_overwrite_what_needs_a_gradient(device):
    def produce(x, residual):
        return nk.rmsnorm_quant(x, None, nk.FP8(), residual=residual, inplace=True).data

    x, residual = (randn(SHAPE, BF16, device) for _ in range(2))
    program = exported(PositionalCall(produce), (x, residual))
    tracked = residual.clone().requires_grad_().clone()
    with pytest.raises(ValueError, match="residual requires a gradient"):
        program(x, tracked)
    assert_identical(tracked, residual)
