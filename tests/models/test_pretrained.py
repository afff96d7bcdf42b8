"""Real weights, which have the outliers that random ones lack."""

import copy

import pytest
import torch
import transformers

import normkern as nk

from .compare import Launches, relative_error
from .pretrained import SMOLLM, folder_of

TEXT = "translate English to German: The river rose all night, and by morning the bridge was gone."
# The class that loads each, and the operators in one inference.
MODELS = {
    SMOLLM: (
        "AutoModelForCausalLM",
        {"rmsnorm": 31, "add_rmsnorm": 30, "rope": 60, "act_and_mul": 30},
    ),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", {"rmsnorm": 32}),
    "openai-community/gpt2": ("AutoModelForCausalLM", {"layernorm": 13, "add_layernorm": 12}),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_same_answers(name, device):
    folder = folder_of(name)
    loader, operators = MODELS[name]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    model = getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32)
    model, inputs = model.to(device), inputs.to(device)
    narrow = copy.deepcopy(model).bfloat16()
    extra = {"decoder_input_ids": inputs.input_ids} if model.config.is_encoder_decoder else {}

    def answers():
        """Log-probabilities in fp32 and bf16, and a greedy continuation."""
        scores = [m(**inputs, **extra).logits.float().log_softmax(-1) for m in (model, narrow)]
        return *scores, model.generate(**inputs, max_new_tokens=8, do_sample=False)

    exact, rounded, continuation = answers()
    assert nk.patch(model) == nk.patch(narrow)
    with Launches() as seen:
        narrow(**inputs, **extra)
    assert seen.counts == operators

    our_exact, our_rounded, our_continuation = answers()
    assert torch.equal(our_continuation, continuation)
    assert relative_error(our_exact, exact) < 1e-5
    assert relative_error(our_rounded, exact) < 2 * relative_error(rounded, exact)
