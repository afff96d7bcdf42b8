"""A patched layer costs the host no more than the stock one. Python calls stand in for a clock."""

import copy
import math
import sys

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import normkern as nk
from normkern.patching import payoff

from . import expressions, zoo
from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH


def python_calls(function, *args, **kwargs):
    """The CPU path takes the place of a launch, so the calls inside it do not count.

    No function mode is at work, so the calls take the route that they take for users.
    """
    calls, launches, inside = 0, 0, None

    def profile(frame, event, _):
        nonlocal calls, launches, inside
        if inside is not None:
            inside = None if event == "return" and frame is inside else inside
        elif event == "call" and frame.f_code.co_name == "fallback":
            inside, launches = frame, launches + 1
        elif event == "call":
            calls += 1

    sys.setprofile(profile)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return calls, launches


def call_of(model, name, run):
    """A layer of the model, with the arguments that the model gives it."""
    layer, calls = model.get_submodule(name), []
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        run(model)
    return layer, *calls[0]


def bert_layer():
    config = transformers.BertConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
    model = transformers.BertModel(config).eval()
    return call_of(model, "encoder.layer.0", lambda model: model(zoo.tokens("cpu")))


def sdxl_block():
    attention = pytest.importorskip("diffusers.models.attention")
    block = attention.BasicTransformerBlock(64, 2, 32, cross_attention_dim=48)
    return block, (torch.randn(2, 9, 64),), {"encoder_hidden_states": torch.randn(2, 5, 48)}


LAYERS = {
    "Llama": (lambda: call_of(zoo.llama(), "model.layers.0", zoo.run_text), 5),
    "Qwen3": (lambda: call_of(zoo.qwen3(), "model.layers.0", zoo.run_text), 5),
    "BERT": (bert_layer, 2),
    "FLUX": (lambda: call_of(zoo.flux(), "transformer_blocks.0", zoo.run_flux), 10),
    "FLUX single": (lambda: call_of(zoo.flux(), "single_transformer_blocks.0", zoo.run_flux), 4),
    "SDXL": (sdxl_block, 4),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_patched_layer_makes_at_most_a_tenth_more_python_calls(name):
    build, expected_launches = LAYERS[name]
    stock, args, kwargs = build()
    patched = copy.deepcopy(stock)
    nk.patch(patched)
    for layer in (stock, patched):
        layer(*args, **kwargs)
    theirs, _ = python_calls(stock, *args, **kwargs)
    ours, launches = python_calls(patched, *args, **kwargs)
    print(f"\n{name}: {ours} Python calls, and {theirs} in the stock layer")
    assert launches == expected_launches
    assert ours <= 1.1 * theirs


@pytest.fixture
def large_rows(monkeypatch, device):
    """How many bf16 rows are a large tensor. The CPU gets a limit as a GPU has one."""
    monkeypatch.setitem(payoff.LARGE_BYTES, -1, 2**16)
    large_bytes = payoff.LARGE_BYTES[torch.empty(0, device=device).get_device()]
    assert 2**16 <= large_bytes <= 2**24
    return math.ceil(large_bytes / (2 * WIDTH))


def launches(stock, patched, *inputs, **keywords):
    for _ in range(2):
        with Launches() as seen:
            assert_same(patched(*inputs, **keywords), stock(*inputs, **keywords))
    return seen.total


@pytest.mark.real_thresholds
@torch.no_grad()
def test_a_norm_that_is_one_op_runs_as_it_is_until_its_input_is_large(large_rows, device):
    small, large = (normal(rows, WIDTH, device=device) for rows in (large_rows - 1, large_rows))
    stock, patched, report = twins(nn.LayerNorm(WIDTH).to(device, torch.bfloat16))
    assert launches(stock, patched, large) == 1 and not report.fallbacks
    assert launches(stock, patched, small) == 0 and "as fast" in report.fallbacks[""]
    assert launches(stock, patched, input=small) == 0
    nk.patch(patched, fuse_small=True)
    assert launches(stock, patched, small) == 1


@pytest.mark.real_thresholds
@pytest.mark.parametrize(("cls", "when_small"), [("PostNorm", 0), ("PreNorm", 1)])
def test_a_small_input_is_fused_only_around_a_norm_of_many_ops(cls, when_small, large_rows, device):
    stock, patched, _ = twins(getattr(expressions, cls)().to(device, torch.bfloat16))
    for rows, expected in ((9, when_small), (large_rows, 1)):
        inputs = [normal(rows, WIDTH, device=device, seed=seed) for seed in (0, 1)]
        assert launches(stock, patched, *inputs) == expected


@pytest.mark.real_thresholds
def test_an_mlp_is_judged_by_its_inner_width_and_only_with_a_gradient(large_rows, device):
    config = transformers.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=1
    )
    stock, patched, _ = twins(LlamaMLP(config).to(device, torch.bfloat16))
    small, large = (normal(rows, WIDTH, device=device) for rows in (9, large_rows // 4 + 1))
    assert (launches(stock, patched, small), launches(stock, patched, large)) == (0, 1)
    with torch.no_grad():
        assert launches(stock, patched, small) == 1


@pytest.mark.real_thresholds
@pytest.mark.usefixtures("large_rows")
def test_a_copy_of_the_dict_uses_its_own_weights_on_a_small_input(device):
    _, patched, _ = twins(nn.LayerNorm(WIDTH).to(device, torch.bfloat16))
    twin = object.__new__(nn.LayerNorm)
    vars(twin).update(vars(patched), _parameters=copy.deepcopy(patched._parameters))
    nn.init.zeros_(twin.weight), nn.init.ones_(twin.bias)
    assert (twin(normal(9, WIDTH, device=device)) == 1).all()
