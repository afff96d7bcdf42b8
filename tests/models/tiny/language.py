"""Builds any causal LM or text encoder of transformers at a tiny size: `build(name)`."""

import inspect

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from .language_configs import VOCABULARY, shrunk
from .model import Tiny, random_model

BATCH, TOKENS = 2, 12


def _architectures():
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # A text encoder that also has a masked LM is the body of that model.
    encoders = {
        **modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    return sorted({*causal.values(), *encoders.values()})


NAMES = _architectures()
LEFT_OUT = {
    "Gemma3nForConditionalGeneration": "its vision tower needs timm",
    "Gemma4AssistantForCausalLM": "it runs only on another model's keys and values",
    "Gemma4UnifiedAssistantForCausalLM": "it runs only on another model's keys and values",
}
# These share a configuration class with a model that needs the opposite.
ROLES = {
    "ReformerModelWithLMHead": {"is_decoder": True},
    "T5GemmaEncoderModel": {"is_encoder_decoder": False},
}


def skip_if_it_cannot_import(name):
    """In transformers 5.17 these models use `torch.jit.script`, which torch 2.16 lacks."""
    is_old = transformers.__version__.startswith("5.17.")
    if is_old and name.startswith(("Deberta", "GPTBigCode")) and not hasattr(torch.jit, "script"):
        pytest.skip("the stock model needs torch.jit.script")


def build(name, **changes):
    """The `Tiny` of a model class. `changes` go to its configuration."""
    skip_if_it_cannot_import(name)
    return of_class(getattr(transformers, name), **changes)


def of_class(cls, **changes):
    config = shrunk(cls.config_class(), **ROLES.get(cls.__name__, {}) | changes)
    accepted = inspect.signature(cls.forward).parameters

    def inputs(dtype):
        # The lowest ids are left to the special tokens.
        ids = torch.randint(16, VOCABULARY, (BATCH, TOKENS))
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if config.is_encoder_decoder:
            arguments["decoder_input_ids"] = ids.flip(1)
        return {key: value for key, value in arguments.items() if key in accepted}

    model = random_model(lambda: cls(config))
    # Reformer's reversible layers refuse a backward pass in eval mode.
    model.train(config.model_type == "reformer")
    return Tiny(model, inputs, list(model._keep_in_fp32_modules_strict or ()))
