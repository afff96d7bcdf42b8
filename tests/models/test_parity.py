"""The checks of `test_every_model.py` fail on the faults that they are there to find."""

import pytest
import torch

import normkern as nk

from .blocks import block_names, fused_blocks
from .parity import Twins
from .tiny import diffusion, language


@pytest.fixture(scope="module")
def llama():
    return language.build("LlamaForCausalLM")


@pytest.fixture
def twins(llama):
    return Twins(llama, torch.device("cpu"))


def test_another_eps(twins):
    twins.stock.model.norm.variance_epsilon = 1e-3
    with pytest.raises(AssertionError):
        twins.check_answers(in_bf16=False)


def test_one_slightly_wrong_gradient(twins):
    twins.patched.model.layers[1].input_layernorm.weight.register_hook(lambda grad: grad * 1.001)
    with pytest.raises(AssertionError):
        twins.check_answers(in_bf16=False)


def test_a_missing_rounding(twins):
    norm = twins.stock.model.norm
    norm.forward = lambda x: nk.rmsnorm(x, norm.weight, norm.variance_epsilon, rounding="once")
    with pytest.raises(AssertionError, match="other roundings"):
        twins.check_answers()


def test_a_patch_that_does_nothing(twins):
    nk.unpatch(twins.patched)
    with pytest.raises(AssertionError):
        twins.check_kernels_run()


def test_a_reported_module_that_runs_as_written(twins):
    twins.report.patched["lm_head"] = "fused"
    with pytest.raises(AssertionError, match="ran no operator"):
        twins.check_kernels_run()


def test_an_unsuited_module_of_which_the_report_says_nothing(twins):
    twins.report.patched["lm_head"] = "fused"
    with pytest.raises(AssertionError, match="does not say why"):
        twins.check_kernels_run(unsuited="lm_head")


def test_a_block_counts_as_fused_only_if_its_own_forward_launches():
    twins = Twins(
        diffusion.build("FluxTransformer2DModel", num_single_layers=1), torch.device("cpu")
    )
    blocks = ["transformer_blocks.0", "transformer_blocks.1", "single_transformer_blocks.0"]
    assert block_names(twins.patched) == blocks
    del twins.patched.transformer_blocks[0].forward  # Its norms and attention stay patched.
    twins.check_kernels_run()
    assert fused_blocks(twins.patched, twins.launchers) == blocks[1:]
