"""The op that makes a layer's input also writes its codes, once for all the layers that read it."""

import copy
import weakref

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
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.first, self.second = nn.Linear(IN, IN), nn.Linear(IN, IN)

    def forward(self, x):
        y = self.first(x)
        self.write(x)
        return y + self.second(x)


class Block(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.norm, self.reader = nn.RMSNorm(IN, 1e-6), Reader(write)

    def forward(self, x):
        return self.reader(self.norm(x))


WRITES = {
    "view": lambda x: x[0].neg_(),
    "our own op": lambda x: nk.layernorm(x, out=x),
    "assigned data": lambda x: setattr(x, "data", -x),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_rows_that_were_overwritten_are_quantised_again(mode, write, fp8, device):
    blocks = nn.Sequential(Block(WRITES[write]), Block(WRITES[write]))
    fused, unfused = quantized_twins(blocks.to(device, torch.bfloat16), fp8)
    x = uneven(5, IN, device=device)
    with mode(), Launches() as seen:
        result = fused(x)
    assert torch.equal(result, unfused(x))
    assert (seen.counts["rmsnorm_quant"], seen.counts["quantize"]) == (2, 2)


def test_a_layers_hook_may_write_through_data(fp8, device):
    blocks = nn.Sequential(Block(len), Block(len))
    fused, unfused = quantized_twins(blocks.to(device, torch.bfloat16), fp8)

    def negate(_, args):
        args[0].data.neg_()

    for model in (fused, unfused):
        model[0].reader.first.register_forward_pre_hook(negate)
    x = uneven(5, IN, device=device)
    assert torch.equal(fused(x), unfused(x))


class Recurrent(Block):
    def forward(self, x):
        for _ in range(4):
            x = self.reader(self.norm(x))
        return x


def test_rows_are_freed_when_the_model_drops_them(fp8, device):
    earlier, alive = [], []

    def watch(rows):
        alive.append(sum(reference() is not None for reference in earlier))
        earlier.append(weakref.ref(rows))

    blocks = nn.Sequential(Recurrent(watch), Recurrent(watch))
    fused, _ = quantized_twins(blocks.to(device, torch.bfloat16), fp8)
    with Launches() as seen:
        fused(uneven(5, IN, device=device))
    assert seen.counts["rmsnorm_quant"] == 8
    assert alive == [0] * 8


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
