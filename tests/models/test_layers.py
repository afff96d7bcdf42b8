"""The Hub layers, loaded and bound by `kernels` from a local variant."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3 import modeling_qwen3

import normkern as nk

from . import rotations, zoo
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
    mapping["rotary_pos_emb"] = mapping.pop("ApplyRotary")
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


def tagged_rotation(model):
    """A new one, since `kernelize` changes the object that all of a model's layers share."""
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    assert module.apply_rotary_pos_emb.kernel_layer_name == "rotary_pos_emb"
    return type(module.apply_rotary_pos_emb)()


# Llama's rotation, one in fp32, one with half-width tables, and that with adjacent pairs.
@pytest.mark.parametrize("model", ["llama", "modernbert", "gpt_oss", "openai_privacy_filter"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_function_behind_rotary_pos_emb(model, dtype, device):
    stock = tagged_rotation(model)
    ours = kernelized(tagged_rotation(model), device)
    args, expected = next(rotations.calls(stock, device, dtype, dtype))
    check_call(stock, ours, *args, launches=2)
    assert all(map(torch.equal, ours(*args), expected))
    q, k, cos, sin = args
    by_token = (q.transpose(1, 2), k.transpose(1, 2)[:, :, :2])
    check_call(stock, ours, *by_token, cos, sin, unsqueeze_dim=2, launches=2)
    assert_same_gradients(ours, stock, *(x.float() for x in args))
    torch.compiler.reset()
    assert_same(torch.compile(ours, backend="eager", fullgraph=True)(*args), expected)


def test_an_unknown_rotation_runs_as_written(device):
    @kernels.use_kernel_forward_from_hub("rotary_pos_emb")
    class Scaling(nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return q * cos.unsqueeze(unsqueeze_dim), k * sin.unsqueeze(unsqueeze_dim)

    args, _ = next(rotations.calls(Scaling(), device, torch.bfloat16, torch.bfloat16))
    check_call(Scaling(), kernelized(Scaling(), device), *args, launches=0)


@pytest.mark.parametrize("patch", [False, True])
@torch.no_grad()
def test_kernel_config_with_the_rotation(patch, device, monkeypatch):
    model = randomised(zoo.qwen3()).to(device).eval()
    expected = zoo.run_text(model)
    layer = (f"{REPOSITORY}:ApplyRotary", OPTIONS)
    config = transformers.KernelConfig({"rotary_pos_emb": layer}, inherit_mapping=False)
    if patch:
        nk.patch(model)
    if device.type == "cpu":
        pretend_gpu(model, monkeypatch)
    try:
        model.set_use_kernels(True, config)
        monkeypatch.undo()
        with Launches() as seen:
            logits = zoo.run_text(model)
    finally:
        # Every Qwen3 in the process shares this object.
        vars(modeling_qwen3.apply_rotary_pos_emb).pop("forward", None)
    assert seen.counts["rope"] + seen.counts["rmsnorm_rope"] == 4
    assert relative_error(logits, expected) < 2e-5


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
