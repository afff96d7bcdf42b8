"""Tiny models, each with something that a checkpoint has to get right.

The program that runs llmcompressor imports this too, so it needs nothing of normkern.
"""

import torch
import transformers

TEXT = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
}
ENCODER = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
ENCODER["num_hidden_layers"] = 1
ROUTING = {"num_experts_per_tok": 2}


def llava_config():
    vision = transformers.CLIPVisionConfig(**ENCODER, image_size=16, patch_size=8)
    text = transformers.LlamaConfig(**TEXT)
    return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_id=95)


# The class of each, and the arguments of its config.
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {**TEXT, "num_hidden_layers": 2}),
    "tied": ("Qwen2ForCausalLM", {**TEXT, "tie_word_embeddings": True}),  # It has biases too.
    "vision": ("LlavaForConditionalGeneration", llava_config),  # Its keys are renamed.
    "conv1d": ("GPT2LMHeadModel", {"vocab_size": 96, "n_embd": 128, "n_layer": 1, "n_head": 2}),
    "joined": ("NomicBertModel", {**ENCODER, "vocab_size": 96}),  # Q, K and V are stored as one.
    "bert": ("BertForMaskedLM", {**ENCODER, "vocab_size": 96}),
    # Eleven experts, since "10" sorts before "2".
    "moe": (
        "Qwen3MoeForCausalLM",
        {**TEXT, **ROUTING, "num_experts": 11, "moe_intermediate_size": 128},
    ),
    "mixtral": ("MixtralForCausalLM", {**TEXT, **ROUTING, "num_local_experts": 3}),  # w1, w2, w3
    # normkern leaves its stacked experts, and llmcompressor makes Linear layers of them.
    "llama4": ("Llama4ForCausalLM", {**TEXT, "num_local_experts": 2, "intermediate_size_mlp": 128}),
    # Its experts are transposed and interleaved, and have biases.
    "gpt_oss": (
        "GptOssForCausalLM",
        {**TEXT, **ROUTING, "num_local_experts": 3, "intermediate_size": 128},
    ),
}


def class_of(name):
    return getattr(transformers, ARCHITECTURES[name][0])


def build(name, dtype=torch.bfloat16, **changes):
    cls, settings = class_of(name), ARCHITECTURES[name][1]
    config = settings() if callable(settings) else cls.config_class(**{**settings, **changes})
    model = cls._from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("bias"):
                weight.normal_(std=0.1)
            elif weight.dim() > 1:  # So that a scale in the wrong place shows.
                weight.mul_(torch.rand(*weight.shape[:-1], 1).add_(0.5))
                weight.mul_(torch.rand(weight.shape[-1]).add_(0.5))
    return model


def tokens():
    return torch.randint(1, 90, (2, 12), generator=torch.Generator().manual_seed(0))


def run(model):
    return model(input_ids=tokens().to(model.device))[0]
