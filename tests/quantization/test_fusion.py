"""The op that makes a layer's input also writes its codes, once for all the layers that read it."""

import copy

import pytest
import torch
from models import zoo
from models.compare import Launches, randomised
from torch import nn

import normkern as nk
from normkern.patching import slots

from .formats import IN, uneven


def quantized_twins(model, format):
    """The second has a patched norm wherever the first has, but runs its blocks as written."""
    fused = randomised(model)
    unfused = copy.deepcopy(fused)
    for each in (fused, unfused):
        nk.quantize_model(each, format)
    for module in unfused.modules():
        if module._modules:
            slots.remove(module)
    return fused, unfused


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decoder_layer_quantises_only_the_attentions_result(mode, format, device):
    fused, unfused = quantized_twins(zoo.qwen3().to(device, torch.bfloat16), format)
    with mode(), Launches() as seen:
        logits = zoo.run_text(fused)
    layers = zoo.TEXT["num_hidden_layers"]
    counts = {name: count / layers for name, count in seen.counts.items() if "quant" in name}
    assert counts == {"rmsnorm_quant": 2, "act_and_mul_quant": 1, "quantize": 1}
    assert torch.equal(logits, zoo.run_text(unfused))


def test_a_hook_gets_ordinary_rows(fp8, device):
    fused, unfused = quantized_twins(zoo.llama().to(device, torch.bfloat16), fp8)
    for name in ("self_attn.k_proj", "mlp", "mlp.down_proj"):
        inputs = []
        for model in (fused, unfused):
            module = model.model.layers[0].get_submodule(name)
            with module.register_forward_pre_hook(lambda _, args, to=inputs: to.append(args[0])):
                zoo.run_text(model)
        assert type(inputs[0]) is torch.Tensor and torch.equal(*inputs)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(IN, IN), nn.Linear(IN, IN)

    def forward(self, x):
        y = self.first(x)
        x[0].neg_()
        return y + self.second(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.reader = nn.RMSNorm(IN, 1e-6), Reader()

    def forward(self, x):
        return self.reader(self.norm(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rows_that_were_overwritten_are_quantised_again(mode, fp8, device):
    fused, unfused = quantized_twins(
        nn.Sequential(Block(), Block()).to(device, torch.bfloat16), fp8
    )
    x = uneven(5, IN, device=device)
    with mode(), Launches() as seen:
        result = fused(x)
    assert seen.counts == {"rmsnorm_quant": 2, "quantize": 2}
    assert torch.equal(result, unfused(x))


def test_a_backward_pass_is_still_refused(fp8, device):
    fused, _ = quantized_twins(zoo.llama().to(device, torch.bfloat16), fp8)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
        zoo.run_text(fused).sum().backward()


def test_a_diffusion_block(fp8, device):
    fused, unfused = quantized_twins(zoo.ltx_video().to(device, torch.bfloat16), fp8)
    with Launches() as seen:
        result = zoo.run_ltx_video(fused)
    assert seen.counts["rmsnorm_quant"] > 0
    assert torch.equal(result, zoo.run_ltx_video(unfused))
