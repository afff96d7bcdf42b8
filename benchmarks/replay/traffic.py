"""The bytes that a step has to read. On a GB10 they decide its time."""

from typing import Any

CACHE_ELEMENT_BYTES = 2


def bytes_per_step(model: Any, streams: int, context: int) -> int:
    """Each weight that some stream uses, once, and each stream's keys and values."""
    config, embedding = model.config, model.get_input_embeddings()
    share_of_experts = 1.0
    if chosen := getattr(config, "num_experts_per_tok", 0):
        experts = getattr(config, "num_local_experts", 0) or config.num_experts
        share_of_experts = 1 - (1 - chosen / experts) ** streams  # If all are equally likely.
    weights = sum(
        tensor.nbytes * (share_of_experts if "experts" in name.split(".") else 1.0)
        for name, module in model.named_modules()
        if module is not embedding  # Only a row of it is read.
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    tokens = sum(
        min(context, config.sliding_window) if kind == "sliding_attention" else context
        for kind in kinds
    )
    token_bytes = 2 * config.num_key_value_heads * config.head_dim * CACHE_ELEMENT_BYTES
    return round(weights) + streams * tokens * token_bytes
