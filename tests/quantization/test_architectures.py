"""Real architectures, against the same model with each projection's operands rounded by hand."""

import copy

import pytest
import torch
from models.tiny import diffusion, language, pipelines

import normkern as nk

from .formats import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")

# Each is here for what it does with its layers.
MODELS = {
    "LlamaForCausalLM": language,
    "Qwen2ForCausalLM": language,  # Has biases.
    "T5EncoderModel": language,  # Casts its rows to `wo.weight.dtype`.
    "BertForMaskedLM": language,  # Has layers called `output` in its blocks.
    "AlbertForMaskedLM": language,  # Runs one block many times.
    "Zamba2ForCausalLM": language,  # Ties its blocks' weights.
    "DbrxForCausalLM": language,  # Has its attention in a module called `norm_attn_norm`.
    "DeepseekV3ForCausalLM": language,  # Has latent attention and shared experts.
    "Qwen3NextForCausalLM": language,  # Has layers of every width.
    "FluxTransformer2DModel": diffusion,
    "QwenImageTransformer2DModel": diffusion,
    "ZImageTransformer2DModel": diffusion,
    "HiDreamImageTransformer2DModel": diffusion,  # Its experts may get no rows.
    "Wan": pipelines,  # Keeps some modules in fp32.
}


def rounded(rows):
    scale = (rows.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30)
    return (rows * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale


def round_by_hand(model, names):
    for name in names:
        layer = model.get_submodule(name)
        layer.weight.copy_(rounded(layer.weight))
        layer.register_forward_pre_hook(lambda _, arguments: rounded(*arguments))


@pytest.mark.parametrize("name", MODELS)
def test_it_costs_what_rounding_by_hand_does(name, fp8, device):
    tiny = MODELS[name].build(name)
    model = tiny.model.to(device)
    by_hand, exact = copy.deepcopy(model), tiny.run(model)[0]
    tiny.to_bf16(model)
    dtype, stock = model.dtype, tiny.run(model)[0]

    report = nk.quantize_model(model, fp8)
    actual = tiny.run(model)[0]
    assert report.quantized and model.dtype == dtype and actual.dtype == stock.dtype
    round_by_hand(by_hand, report.quantized)
    for experts in report.experts:
        for weight in by_hand.get_submodule(experts).parameters():
            weight.copy_(rounded(weight))
    # The codes differ wherever bf16 has moved a value, so only the errors' sizes can be compared.
    # Independent errors add as squares, and two draws of them differ by less than a half.
    errors = relative_error(tiny.run(by_hand)[0], exact), relative_error(stock, exact)
    assert relative_error(actual, exact) < 1.5 * torch.tensor(errors).norm()


def test_a_model_that_multiplies_by_a_weight_itself(fp8, device):
    tiny = language.build("MambaForCausalLM", time_step_rank=16, state_size=16)
    model = tiny.model.to(device)
    exact, by_hand = tiny.run(model)[0], copy.deepcopy(model)
    names = nk.quantize_model(model, fp8).quantized
    assert "backbone.layers.0.mixer.dt_proj" in names
    round_by_hand(by_hand, names)
    expected_error = relative_error(tiny.run(by_hand)[0], exact)
    assert relative_error(tiny.run(model)[0], exact) < 1.5 * expected_error


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "QwenImageTransformer2DModel"])
def test_the_layers_that_see_tokens_are_chosen_and_the_conditioning_is_not(name):
    tiny, sees_tokens = diffusion.build(name), {}
    for path, module in tiny.model.named_modules():
        if isinstance(module, torch.nn.Linear) and "blocks" in path:
            module.register_forward_pre_hook(
                lambda _, arguments, path=path: sees_tokens.update({path: arguments[0].dim() == 3})
            )
    tiny.run(tiny.model)
    chosen = nk.quantize_model(tiny.model, nk.FP8()).quantized
    assert {path: path in chosen for path in sees_tokens} == sees_tokens
    assert set(sees_tokens.values()) == {False, True}
