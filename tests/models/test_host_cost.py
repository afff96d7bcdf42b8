"""A patched layer costs the host no more than the stock one. Python calls stand in for a clock."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn

import normkern as nk
from normkern.patching import payoff

from . import expressions, zoo
from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH, Scaled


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
def thresholds(monkeypatch):
    """Those of a GPU, on the CPU too."""
    monkeypatch.setitem(payoff.THRESHOLDS, "cpu", payoff.THRESHOLDS["cuda"])
    return payoff.THRESHOLDS["cuda"]


def launches(stock, patched, *inputs):
    for _ in range(2):
        with Launches() as seen:
            assert_same(patched(*inputs), stock(*inputs))
    return seen.total


@pytest.mark.real_thresholds
@torch.no_grad()
def test_a_norm_that_is_one_op_runs_as_it_is_until_its_input_is_large(thresholds, device):
    small = normal(9, WIDTH, device=device)
    large = normal(thresholds[False].elements // WIDTH + 1, WIDTH, device=device)
    stock, patched, report = twins(nn.LayerNorm(WIDTH).to(device, torch.bfloat16))
    assert launches(stock, patched, large) == 1 and not report.fallbacks
    assert launches(stock, patched, small) == 0 and "as fast" in report.fallbacks[""]
    assert launches(*twins(Scaled().to(device, torch.bfloat16))[:2], small) == 1


@pytest.mark.real_thresholds
@pytest.mark.parametrize(("cls", "in_training"), [("PostNorm", 0), ("PreNorm", 1)])
def test_a_gradient_needs_a_larger_saving(cls, in_training, thresholds, device):
    stock, patched, _ = twins(getattr(expressions, cls)().to(device, torch.bfloat16))
    inputs = [normal(*expressions.ROWS, device=device, seed=seed) for seed in (0, 1)]
    assert launches(stock, patched, *inputs) == in_training
    with torch.no_grad():
        assert launches(stock, patched, *inputs) == 1
