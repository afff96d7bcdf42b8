"""One `QuantizedLinear`."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkern as nk

from .formats import (
    IN,
    OUT,
    assert_rounds,
    assert_same_state,
    exact_result,
    linear,
    relative_error,
    stored_weight,
    uneven,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_it_multiplies_the_rounded_operands(format, dtype, bias, device):
    layer = nk.QuantizedLinear(linear(dtype, device, bias), format)
    for leading in [(), (1,), (4,), (3, 43), (2, 1, 128)]:
        x = uneven(*leading, IN, dtype=dtype, device=device)
        y = layer(x)
        assert y.dtype == dtype and y.is_contiguous()
        assert_rounds(y, exact_result(layer, x, format))


def test_the_weight_is_as_close_as_its_format_allows(format, device):
    stock = linear(device=device)
    stored = stored_weight(nk.QuantizedLinear(stock, format).state_dict(), format)
    # On normal values, three mantissa bits cost 2.7% and NVFP4 9.5%.
    assert relative_error(stored, stock.weight) < (0.1 if format == nk.NVFP4() else 0.03)


def test_a_weight_of_zeros_gives_the_bias(format, device):
    stock = linear(device=device)
    stock.weight.zero_()
    y = nk.QuantizedLinear(stock, format)(uneven(4, IN, device=device))
    assert torch.equal(y, stock.bias.expand(4, OUT))


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_rows(format, leading, device):
    layer = nk.QuantizedLinear(linear(device=device), format)
    y = layer(uneven(*leading, IN, device=device))
    assert (y.shape, y.dtype) == ((*leading, OUT), BF16)


def test_strided_rows(format, device):
    layer = nk.QuantizedLinear(linear(device=device), format)
    x = uneven(5, 2, 2 * IN, device=device).transpose(0, 1)[..., IN:]
    assert torch.equal(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize("leading", [(1,), (2, 7), (2, 8)])
def test_a_producers_codes_give_the_bits_of_its_rows(format, leading, device):
    layer = nk.QuantizedLinear(linear(device=device), format)
    x, weight = uneven(*leading, IN, device=device), uneven(IN, device=device)
    codes = nk.rmsnorm_quant(x, weight, copy.copy(layer.input_format))
    assert torch.equal(layer(codes), layer(nk.rmsnorm(x, weight)))


def test_codes_in_another_layout_are_refused():
    layer = nk.QuantizedLinear(linear(), nk.NVFP4())
    with pytest.raises(ValueError, match=r"swizzled=True.*not in.*swizzled=False"):
        layer(nk.quantize(uneven(128, IN), nk.NVFP4()))


def test_autocast_chooses_the_results_dtype(format, device):
    layer = nk.QuantizedLinear(linear(FP32, device), format)
    x = uneven(8, IN, dtype=FP32, device=device)
    with torch.autocast(device.type, BF16):
        y, from_codes = layer(x), layer(nk.quantize(x, layer.input_format))
    assert y.dtype == BF16 and torch.equal(y, from_codes)
    assert_rounds(y, exact_result(layer, x, format))


def test_a_cast_changes_the_result_and_bias_but_not_the_weight(format, device):
    layer = nk.QuantizedLinear(linear(FP32, device), format)
    before = layer.state_dict()
    for cast in (layer.half, lambda: layer.to(FP16), lambda: layer.type(FP16)):
        layer.float()
        cast()
        assert_same_state(layer.state_dict(), {**before, "bias": before["bias"].half()})
        y = layer(uneven(4, IN, dtype=FP16, device=device))
        assert layer.dtype == layer.weight.dtype == y.dtype == FP16


def test_it_moves_to_the_gpu_and_back(format, cuda):
    layer, x = nk.QuantizedLinear(linear(FP32), format), uneven(5, IN)
    before = layer.state_dict()
    assert_rounds(layer.to(cuda, BF16)(x.to(cuda)), exact_result(layer, x, format))
    assert_same_state(layer.cpu().state_dict(), {**before, "bias": before["bias"].bfloat16()})


def saved_whole(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_whole])
def test_a_copy_has_its_own_weight(fp8, clone, device):
    layer, x = nk.QuantizedLinear(linear(device=device), fp8), uneven(4, IN, device=device)
    twin, expected = clone(layer), layer(x)
    layer.load_state_dict(nk.QuantizedLinear(linear(device=device), fp8).state_dict())
    assert torch.equal(twin(x), expected) and not torch.equal(layer(x), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_like_an_ordinary_one(format, mode, device):
    layer = nk.QuantizedLinear(linear(device=device), format)
    expected = stored_weight(layer.state_dict(), format).to(device, BF16)
    x = uneven(4, IN, device=device)
    with mode():
        weight = layer.weight
        assert (weight.dtype, weight.shape, weight.device) == (BF16, (OUT, IN), x.device)
        assert torch.equal(F.linear(x, weight), F.linear(x, expected))
        assert torch.equal(weight.T[16:32].float().mul_(2), 2 * expected.T[16:32])


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.zero_()",
        "layer.weight[0] = 0",
        "layer.weight.data += 1",
        "layer.weight.data = x",
        "layer.weight.t()[2:].mul_(2)",
        "torch.add(x, x, out=layer.weight)",
        "layer.weight = torch.nn.Parameter(x)",
    ],
)
def test_a_write_to_the_weight_is_refused(write):
    layer = nk.QuantizedLinear(linear(), nk.FP8())
    with pytest.raises(RuntimeError, match=r"cannot be changed.*call quantize_model after"):
        exec(write, {"torch": torch, "layer": layer, "x": uneven(OUT, IN)})


@pytest.mark.parametrize("source", ["input", "bias"])
@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_backward_pass_is_refused(fp8, source, compiled, device):
    layer = nk.QuantizedLinear(linear(device=device, bias=source == "bias"), fp8)
    x = uneven(2, 4, IN, device=device).requires_grad_(source == "input")
    expected = layer(x).relu()
    torch.compiler.reset()
    with torch.enable_grad():
        y = (torch.compile(layer, backend="aot_eager") if compiled else layer)(x).relu_()
        assert torch.equal(y, expected)
        with pytest.raises(RuntimeError, match=r"no backward pass. Train the 16-bit model"):
            (y.sum() + x.sum()).backward()


def test_it_compiles_whole(format, device):
    layer = nk.QuantizedLinear(linear(device=device), format)
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), backend=backend, fullgraph=True, dynamic=True
    )
    for count in (6, 7):
        x = uneven(2, count, IN, device=device)
        assert_rounds(compiled(x), exact_result(layer, x, format))


def test_it_exports(format):
    layer, x = nk.QuantizedLinear(linear(), format), uneven(4, IN)
    program = torch.export.export(nn.Sequential(layer), (uneven(4, IN),))
    assert torch.equal(program.module()(x), layer(x))


@pytest.mark.parametrize("count", [1, 64])
def test_a_cuda_graph_follows_its_input_and_a_loaded_weight(format, count, cuda):
    layer, other = (nk.QuantizedLinear(linear(device=cuda), format) for _ in range(2))
    x, graph = uneven(count, IN, device=cuda), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(uneven(count, IN))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


def test_a_size_that_the_format_cannot_divide():
    with pytest.raises(ValueError, match="in_features to be a multiple of 32"):
        nk.QuantizedLinear(nn.Linear(48, 16), nk.NVFP4())
