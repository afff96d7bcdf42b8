"""A patched layer costs the host no more than the stock one. Python calls stand in for a clock."""

import copy
import sys

import pytest
import torch
import transformers

import normkern as nk

from . import zoo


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
