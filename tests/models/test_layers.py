"""The Hub layers, loaded and bound by `kernels` from a local variant."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

import normkern as nk

from . import zoo
from .compare import (
    Launches,
    assert_same,
    assert_same_gradients,
    check_call,
    normal,
    randomised,
    relative_error,
    transposed,
)
from .kernel_config import pretend_gpu

kernels = pytest.importorskip("kernels")

pytestmark = pytest.mark.usefixtures("local_repository")

REPOSITORY = "org/normkern"
# Given `version`, kernelize asks the Hub for its branch even when the repository is local.
OPTIONS = {"revision": "v1", "trust_remote_code": True}
WIDTH = 96


@kernels.use_kernel_forward_from_hub("LayerNorm")
class TaggedLayerNorm(nn.LayerNorm):
    pass


@kernels.use_kernel_forward_from_hub("RMSNorm")
class TaggedOlmo2RMSNorm(Olmo2RMSNorm):
    """transformers 5.17 tags this norm, and 5.27 does not."""


@kernels.use_kernel_forward_from_hub("SiluAndMul")
class TaggedSiluAndMul(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def of(model, name, **attributes):
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    norm = getattr(module, name)(WIDTH)
    vars(norm).update(attributes)
    return norm


MODULES = {
    "Llama": lambda: of("llama", "LlamaRMSNorm"),
    "OLMo 2": lambda: TaggedOlmo2RMSNorm(WIDTH),
    "Qwen3.5": lambda: of("qwen3_5", "Qwen3_5RMSNorm"),
    "Qwen3-Next gated": lambda: of("qwen3_next", "Qwen3NextRMSNormGated"),
    "sigmoid gated": lambda: of("qwen3_next", "Qwen3NextRMSNormGated", activation="sigmoid"),
    "Kimi gated": lambda: of("kimi_linear", "KimiLinearRMSNormGated"),
    "LayerNorm": lambda: TaggedLayerNorm(WIDTH),
    "LayerNorm in 2-D": lambda: TaggedLayerNorm((9, WIDTH), bias=False),
    "SiluAndMul": TaggedSiluAndMul,
}


def kernelized(module, device):
    mapping = {
        name: {device.type: kernels.LayerRepository(REPOSITORY, layer_name=name, **OPTIONS)}
        for name in nk.layers.__all__
    }
    mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        return kernels.kernelize(copy.deepcopy(module), mode=mode, device=device.type)


def inputs_for(name, device):
    return [normal(4, 9, WIDTH, device=device, seed=i) for i in range(2 if "gated" in name else 1)]


@pytest.mark.parametrize("name", MODULES)
def test_kernelize(name, device):
    stock = randomised(MODULES[name]()).to(device)
    ours, inputs = kernelized(stock, device), inputs_for(name, device)
    assert_same_gradients(ours, stock, *(x.float() for x in inputs))
    if "LayerNorm" not in name:
        check_call(stock, ours, *inputs, launches=1)  # Under an fp32 weight.
    check_call(stock.bfloat16(), ours.bfloat16(), *inputs, launches=1)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(ours(*inputs), stock(*inputs))
    if name != "SiluAndMul":
        check_call(stock, ours, *map(transposed, inputs), launches=1)


@pytest.mark.parametrize("name", MODULES)
def test_compiles_from_the_first_call(name, device):
    stock = randomised(MODULES[name]()).to(device)
    torch.compiler.reset()
    compiled = torch.compile(kernelized(stock, device), backend="aot_eager", fullgraph=True)
    assert_same_gradients(compiled, stock, *(x.float() for x in inputs_for(name, device)))


def test_an_unknown_gate_is_refused():
    ours = kernelized(
        of("qwen3_next", "Qwen3NextRMSNormGated", activation="relu"), torch.device("cpu")
    )
    with pytest.raises(ValueError, match="activation must be one of"):
        ours(*inputs_for("gated", "cpu"))


def test_a_layer_used_on_its_own():
    stock, layer = randomised(MODULES["Llama"]()).bfloat16(), nk.layers.RMSNorm()
    layer.weight, layer.variance_epsilon = stock.weight, stock.variance_epsilon
    check_call(stock, layer, normal(36, WIDTH), launches=1)


@torch.no_grad()
def test_kernel_config(device, monkeypatch):
    stock = randomised(zoo.qwen3()).to(device).eval()
    ours = copy.deepcopy(stock)
    layer = (f"{REPOSITORY}:RMSNorm", OPTIONS)
    config = transformers.KernelConfig({"RMSNorm": layer}, inherit_mapping=False)
    if device.type == "cpu":
        pretend_gpu(ours, monkeypatch)
    ours.set_use_kernels(True, config)
    monkeypatch.undo()
    with Launches() as seen:
        logits = zoo.run_text(ours)
    assert seen.counts == {"rmsnorm": 9}
    assert relative_error(logits, zoo.run_text(stock)) < 2e-5
