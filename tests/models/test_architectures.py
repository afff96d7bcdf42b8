"""Whole models with random weights, forward and backward."""

import copy

import pytest
import torch

from . import zoo
from .compare import Launches, normal, relative_error, twins

pytestmark = pytest.mark.usefixtures("plain_backends")

# How to build and run each, and the operators in one inference.
TEXT = {"add_rmsnorm": 2, "act_and_mul": 2}
MODELS = {
    "Llama": (zoo.llama, zoo.run_text, {**TEXT, "rmsnorm": 3, "rope": 4}),
    "Qwen3": (zoo.qwen3, zoo.run_text, {**TEXT, "rmsnorm": 3, "rmsnorm_rope": 4}),
    "Gemma 3": (zoo.gemma3, zoo.run_text, {**TEXT, "rmsnorm": 7, "rmsnorm_rope": 4}),
    "Qwen3-Next": (
        zoo.qwen3_next,
        zoo.run_text,
        {**TEXT, "rmsnorm": 4, "rmsnorm_rope": 2, "routed_experts": 2},
    ),
    "LTX-Video": (
        zoo.ltx_video,
        zoo.run_ltx_video,
        {"rmsnorm": 6, "add_rmsnorm": 2, "rmsnorm_rope": 4, "scaled_add": 4, "layernorm": 1},
    ),
    "FLUX": (
        zoo.flux,
        zoo.run_flux,
        {
            "layernorm": 4,
            "add_layernorm": 2,
            "rmsnorm_rope": 2,
            "rmsnorm_rope_out": 4,
            "scaled_add": 3,
        },
    ),
}


def step(model, run):
    """The result, and all parameters' gradients as one vector."""
    y = run(model)
    loss = (y.float() * normal(*y.shape, device=y.device, seed=3)).sum()
    found = torch.autograd.grad(loss, list(model.parameters()))
    return y, torch.cat([gradient.flatten().float() for gradient in found])


@pytest.mark.parametrize("name", MODELS)
def test_same_results_and_gradients(name, device):
    build, run, operators = MODELS[name]
    stock, patched, _ = twins(build().to(device, torch.bfloat16))
    with Launches() as seen, torch.no_grad():
        run(patched)
    assert seen.counts == operators

    wide_stock, wide_patched = (copy.deepcopy(model).float() for model in (stock, patched))
    exact = step(wide_stock, run)
    for ours, truth in zip(step(wide_patched, run), exact):
        assert relative_error(ours, truth) < 2e-5
    for ours, theirs, truth in zip(step(patched, run), step(stock, run), exact):
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["Qwen3", "FLUX"])
def test_mixed_precision_training(name, device):
    build, run, *_ = MODELS[name]
    stock, patched, _ = twins(build().to(device))
    exact = step(stock, run)
    mixed = torch.autocast(device.type, torch.bfloat16)(run)
    for ours, theirs, truth in zip(step(patched, mixed), step(stock, mixed), exact):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)


def test_gradient_checkpointing(device):
    """The first call probes, which must not count among the tensors that a checkpoint saves."""
    stock, patched, _ = twins(zoo.qwen3().to(device).train())
    patched.gradient_checkpointing_enable()
    for ours, theirs in zip(step(patched, zoo.run_text), step(stock, zoo.run_text)):
        assert relative_error(ours, theirs) < 2e-5
