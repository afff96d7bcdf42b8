"""The scales of an NVFP4 weight."""

import pytest
import torch
from models import zoo
from torch import nn

import normkern as nk
from normkern.quantization import search

from .formats import IN, OUT, assert_same_state, linear, stored_weight, uneven

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
SCALES = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def block_errors(actual, weight):
    return (actual.double() - weight.double()).square().view(-1, 16).sum(1)


@pytest.mark.parametrize("draw", [torch.randn, uneven], ids=["normal", "uneven"])
def test_no_scale_of_all_would_do_much_better(draw):
    stock = linear(torch.float32)
    stock.weight.copy_(draw(OUT, IN))
    state = nk.QuantizedLinear(stock, nk.NVFP4()).state_dict()
    errors = block_errors(stored_weight(state, nk.NVFP4()), stock.weight)

    magnitudes = stock.weight.double().abs().view(-1, 16, 1)
    grids = (GRID * scale * state["weight_scale"] for scale in SCALES)
    every = torch.stack([(magnitudes - grid).square().amin(2).sum(1) for grid in grids])
    assert errors.sum() <= 1.002 * every.amin(0).sum()
    usual = nk.quantize(stock.weight, nk.NVFP4(scale=state["weight_scale"])).dequantize()
    usual_errors = block_errors(usual, stock.weight)
    assert (errors <= usual_errors * 1.0001).all() and errors.sum() < 0.82 * usual_errors.sum()


def test_the_size_of_a_piece_changes_no_bit(monkeypatch):
    stock = linear()
    whole = nk.QuantizedLinear(stock, nk.NVFP4()).state_dict()
    for module in ("quantization.search", "ops.linear.search"):
        monkeypatch.setattr(f"normkern.{module}._PIECE", 5 * IN)
    assert_same_state(nk.QuantizedLinear(stock, nk.NVFP4()).state_dict(), whole)


@pytest.mark.parametrize("size", [1e-37, 1, 1e30])
def test_a_gpu_finds_the_same_bits_without_being_waited_for(size, cuda):
    stock = nn.Linear(2048, 2100, bias=False)
    stock.weight.copy_(uneven(2100, 2048).float() * size)
    expected = nk.QuantizedLinear(stock, nk.NVFP4()).state_dict()
    stock.to(cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer = nk.QuantizedLinear(stock, nk.NVFP4())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_state(layer.state_dict(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_agrees_on_ties_zeros_and_values_that_are_not_finite(dtype, cuda):
    """Its rows lie across memory, as a Conv1D's do."""
    weight = (torch.randint(-24, 25, (IN, 301)) / 4).to(dtype).t()
    weight[1], weight[2], weight[3] = 0.0, -0.0, weight[3] * 2**-12
    weight[4, 3], weight[5, 17], weight[6, 40] = torch.nan, torch.inf, -torch.inf
    for scale in (torch.ones(1), search.global_scale(weight), torch.full((1,), 1e-4)):
        found = search.encode(weight.to(cuda), scale.to(cuda))
        assert all(map(torch.equal, (part.cpu() for part in found), search.encode(weight, scale)))


@pytest.mark.parametrize("skip_at_first", [(), ("*.k_proj", "*.up_proj")])
def test_layers_that_vllm_joins_share_a_global_scale(skip_at_first, device):
    model = zoo.qwen3().to(device)
    block = model.model.layers[1]
    block.self_attn.v_proj.weight *= 3
    block.mlp.gate_proj.weight *= 5
    needed = [search.global_scale(x.weight) for x in (block.self_attn.v_proj, block.mlp.gate_proj)]
    nk.quantize_model(model, nk.NVFP4(), skip=skip_at_first)
    nk.quantize_model(model, nk.NVFP4())
    scales = {name.split(".")[1]: x for name, x in block.state_dict().items() if "t_scale" in name}
    assert all(torch.equal(scales[f"{name}_proj"], needed[0]) for name in "qkv")
    assert all(torch.equal(scales[f"{name}_proj"], needed[1]) for name in ("gate", "up"))
    assert scales["o_proj"] < needed[0] and scales["down_proj"] < needed[1]
    assert len({scale.data_ptr() for scale in scales.values()}) == 7  # safetensors needs that.
