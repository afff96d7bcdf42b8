"""One `QuantizedLinear`."""

import copy
import io

import pytest
import torch
from torch import nn

import normkern as nk
from normkern.quantization.linear import MOST_ROWS_FOR_OUR_KERNEL

from .formats import (
    IN,
    OUT,
    WEIGHT_FORMATS,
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
def test_it_multiplies_the_rounded_operands(kind, dtype, bias, device):
    layer = kind.layer(linear(dtype, device, bias))
    for leading in [(), (1,), (4,), (3, 43), (2, 1, 128)]:
        x = uneven(*leading, IN, dtype=dtype, device=device)
        y = layer(x)
        assert y.dtype == dtype and y.is_contiguous()
        assert_rounds(y, exact_result(layer, x, kind.format))


def test_the_weight_is_as_close_as_its_format_allows(kind, device):
    stock = linear(device=device)
    stored = stored_weight(kind.layer(stock).state_dict(), kind.format)
    # On normal values, three mantissa bits cost 2.7%, NVFP4 8.1% and MXFP4 11.5%.
    limit = {nk.NVFP4(): 0.09, nk.MXFP4(): 0.13}.get(kind.format, 0.03)
    assert relative_error(stored, stock.weight) < limit


def test_a_weight_of_zeros_gives_the_bias(kind, device):
    stock = linear(device=device)
    stock.weight.zero_()
    y = kind.layer(stock)(uneven(4, IN, device=device))
    assert torch.equal(y, stock.bias.expand(4, OUT))


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_rows(kind, leading, device):
    layer = kind.layer(linear(device=device))
    y = layer(uneven(*leading, IN, device=device))
    assert (y.shape, y.dtype) == ((*leading, OUT), BF16)


def test_strided_rows(kind, device):
    layer = kind.layer(linear(device=device))
    x = uneven(5, 2, 2 * IN, device=device).transpose(0, 1)[..., IN:]
    assert torch.equal(layer(x), layer(x.contiguous()))


@pytest.mark.parametrize("leading", [(1,), (2, 7), (2, 8)])
def test_a_producers_codes_give_the_bits_of_its_rows(format, leading, device):
    layer = nk.QuantizedLinear(linear(device=device), format, weight_only=False)
    x, weight = uneven(*leading, IN, device=device), uneven(IN, device=device)
    codes = nk.rmsnorm_quant(x, weight, copy.copy(layer.input_format))
    assert torch.equal(layer(codes), layer(nk.rmsnorm(x, weight)))


def test_codes_in_another_layout_are_refused():
    layer = nk.QuantizedLinear(linear(), nk.NVFP4(), weight_only=False)
    with pytest.raises(ValueError, match=r"swizzled=True.*not in.*swizzled=False"):
        layer(nk.quantize(uneven(128, IN), nk.NVFP4()))


def test_a_weight_only_layer_refuses_codes():
    layer = nk.QuantizedLinear(linear(), nk.FP8(), weight_only=True)
    with pytest.raises(ValueError, match="must be a tensor for a weight-only layer"):
        layer(nk.quantize(uneven(4, IN), nk.FP8()))


def test_only_the_formats_of_4_bits_are_weight_only_unasked():
    layers = {name: nk.QuantizedLinear(linear(), each) for name, each in WEIGHT_FORMATS.items()}
    assert [name for name, layer in layers.items() if layer.weight_only] == ["nvfp4", "mxfp4"]


@pytest.mark.parametrize("out_features", [1, 24, 257])
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_a_weight_only_layer_has_any_number_of_outputs(name, out_features, device):
    stock, format = nn.Linear(IN, out_features).to(device, BF16), WEIGHT_FORMATS[name]
    layer, x = nk.QuantizedLinear(stock, format, weight_only=True), uneven(70, IN, device=device)
    assert_rounds(layer(x), exact_result(layer, x, format))


@pytest.mark.parametrize("count", [MOST_ROWS_FOR_OUR_KERNEL, 300])
def test_a_rows_result_does_not_depend_on_its_batch(kind, count, device):
    layer, x = kind.layer(linear(device=device)), uneven(count, IN, device=device)
    assert_rounds(layer(x)[:4], torch.stack([layer(row) for row in x[:4]]))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_an_input_that_is_not_finite_shows_in_its_own_row(kind, dtype, count, value, device):
    layer, x = kind.layer(linear(dtype, device)), uneven(count, IN, dtype=dtype, device=device)
    expected = layer(x)
    x[1, 70] = value
    y, others = layer(x), torch.arange(count, device=device) != 1
    assert not y[1].isfinite().any()
    assert torch.equal(y[others], expected[others])


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_shows_in_its_own_column(kind, value, device):
    stock, x = linear(device=device), uneven(40, IN, device=device)
    stock.weight[5, 70] = 0
    expected = kind.layer(stock)(x)
    stock.weight[5, 70] = value
    y, others = kind.layer(stock)(x), torch.arange(OUT, device=device) != 5
    assert not y[:, 5].isfinite().any()
    assert torch.equal(y[:, others], expected[:, others])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_rows(kind, layout, device):
    layer = kind.layer(linear(device=device))
    parts = [uneven(count, IN, device=device) for count in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    y = layer(x)
    assert y.layout == layout and (layout != torch.jagged or y.shape[1] == x.shape[1])
    for actual, part in zip(y.unbind(), parts):
        assert_rounds(actual, exact_result(layer, part, kind.format))


def test_autocast_chooses_the_results_dtype(kind, device):
    layer = kind.layer(linear(FP32, device))
    x = uneven(8, IN, dtype=FP32, device=device)
    with torch.autocast(device.type, BF16):
        y = layer(x)
        assert kind.weight_only or torch.equal(y, layer(nk.quantize(x, layer.input_format)))
    assert y.dtype == BF16
    assert_rounds(y, exact_result(layer, x.to(BF16) if kind.weight_only else x, kind.format))


def test_a_cast_changes_the_result_and_bias_but_not_the_weight(kind, device):
    layer = kind.layer(linear(FP32, device))
    before = layer.state_dict()
    for cast in (layer.half, lambda: layer.to(FP16), lambda: layer.type(FP16)):
        layer.float()
        cast()
        assert_same_state(layer.state_dict(), {**before, "bias": before["bias"].half()})
        y = layer(uneven(4, IN, dtype=FP16, device=device))
        assert layer.dtype == layer.weight.dtype == y.dtype == FP16


def test_it_moves_to_the_gpu_and_back(kind, cuda):
    layer, x = kind.layer(linear(FP32)), uneven(5, IN)
    before = layer.state_dict()
    assert_rounds(layer.to(cuda, BF16)(x.to(cuda)), exact_result(layer, x, kind.format))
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


@pytest.mark.parametrize("source", ["input", "bias", "both"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_those_of_the_decoded_weight(kind, source, compiled, device):
    if compiled and source != "both":
        pytest.skip("one compilation for each kind is enough")
    layer = kind.layer(linear(device=device)).requires_grad_(source != "input")
    x = uneven(2, 9, IN, device=device).requires_grad_(source != "bias")
    expected, grad = layer(x).neg(), uneven(2, 9, OUT, device=device)
    torch.compiler.reset()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with torch.enable_grad():
        y = call(x).neg_()
        y.backward(-grad)
    assert torch.equal(y, expected)
    grad = grad.cpu().double()
    if source != "bias":
        assert_rounds(x.grad, grad @ stored_weight(layer.state_dict(), kind.format))
    if source != "input":
        assert_rounds(layer.bias.grad, grad.sum((0, 1)))


def test_a_backward_pass_keeps_only_the_layers_own_tensors(kind):
    layer, x, saved = kind.layer(linear()), uneven(4, IN).requires_grad_(), []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        layer(x)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in layer.buffers()}


def test_it_compiles_whole(kind, device):
    layer = kind.layer(linear(device=device))
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), backend=backend, fullgraph=True, dynamic=True
    )
    for count in (6, 7):
        x = uneven(2, count, IN, device=device)
        assert_rounds(compiled(x), exact_result(layer, x, kind.format))


def test_it_exports(kind):
    layer, x = kind.layer(linear()), uneven(4, IN)
    program = torch.export.export(nn.Sequential(layer), (uneven(4, IN),))
    assert torch.equal(program.module()(x), layer(x))


@pytest.mark.parametrize("count", [1, 64])
def test_a_cuda_graph_follows_its_input_and_a_loaded_weight(kind, count, cuda):
    layer, other = (kind.layer(linear(device=cuda)) for _ in range(2))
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


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@torch.no_grad()
def test_a_forward_mode_derivative_is_refused(kind, device):
    layer, x = kind.layer(linear(device=device)), uneven(4, IN, device=device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
