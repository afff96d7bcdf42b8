"""The sizes of the transformers models, as their published configurations give them."""

from typing import Any

Config = dict[str, Any]

QWEN3_1_7B: Config = {
    "family": "qwen3",
    "num_hidden_layers": 28,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_8B: Config = {
    **QWEN3_1_7B,
    "num_hidden_layers": 36,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
}
LLAMA_8B: Config = {
    "family": "llama",
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# The two MoE models have a quarter of their blocks. Whole, they take 57 and 39 GiB.
QWEN3_30B_A3B: Config = {
    "family": "qwen3_moe",
    "num_hidden_layers": 12,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
GPT_OSS_20B: Config = {
    "family": "gpt_oss",
    "num_hidden_layers": 6,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
BERT_BASE: Config = {
    "family": "bert",
    "num_hidden_layers": 12,
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
}
WHISPER_LARGE_V3: Config = {
    "family": "whisper",
    "encoder_layers": 32,
    "decoder_layers": 32,
    "vocab_size": 51866,
    "num_mel_bins": 128,
    "max_source_positions": 1500,
    "d_model": 1280,
    "encoder_ffn_dim": 5120,
    "decoder_ffn_dim": 5120,
    "encoder_attention_heads": 20,
    "decoder_attention_heads": 20,
    # Unlike the real special tokens, these are also in the toy's vocabulary.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
    "begin_suppress_tokens": None,
}

# Each replaces the setting of that name in a configuration that has one.
TOY: Config = {
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_local_experts": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "max_source_positions": 8,
    "d_model": 80,
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
}


def sized(config: Config, toy: bool) -> Config:
    return {name: TOY.get(name, value) for name, value in config.items()} if toy else config
