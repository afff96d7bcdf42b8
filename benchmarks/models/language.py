"""Models of transformers, and the calls that are timed: prefill, training and `generate`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models.configs import BERT_BASE, WHISPER_LARGE_V3, Config, sized
from benchmarks.models.subject import Subject, backpropagate
from benchmarks.models.weights import normal, transformers_model

PROMPT_TOKENS, NEW_TOKENS, TOY_NEW_TOKENS = 128, 16, 3
STATIC_CACHE_LENGTH = 256
TOY_BATCH = (2, 16)
FIRST_NEW_TOKEN = 7  # No model here takes it, or those that follow, for a special one.


def prefill(
    config: Config, batch: tuple[int, int], device: torch.device, toy: bool, cache: bool = False
) -> Subject:
    """Leave the cache out if blocks are compiled, or each is compiled again for its own index."""
    model = _causal_model(config, device, toy)
    tokens = _tokens(model, *(TOY_BATCH if toy else batch))

    @torch.no_grad()
    def run(variant: Any) -> Tensor:
        return variant(tokens, use_cache=cache, logits_to_keep=1).logits

    return Subject(model, _shape(model, tokens), run)


def training(config: Config, batch: tuple[int, int], device: torch.device, toy: bool) -> Subject:
    model = _causal_model(config, device, toy).train()
    tokens = _tokens(model, *(TOY_BATCH if toy else batch))

    def run(variant: Any) -> Tensor:
        loss = variant(tokens, labels=tokens, use_cache=False).loss
        return backpropagate(loss, variant, variant.model.layers[0].self_attn.q_proj.weight)

    return Subject(model, _shape(model, tokens), run)


def generate(config: Config, device: torch.device, toy: bool) -> Subject:
    model = _causal_model(config, device, toy)
    prompt, decoding = _tokens(model, 1, PROMPT_TOKENS), _Decoding(model, toy)
    mask = torch.ones_like(prompt)

    def run(variant: Any) -> Tensor:
        return decoding.run(variant, prompt, attention_mask=mask)

    return Subject(model, _generation_shape(model, decoding), run)


def compiled_generate(config: Config, device: torch.device, toy: bool) -> Subject:
    """With a static cache, `generate` compiles its one-token step and replays it as a graph."""
    import transformers

    model = _causal_model(config, device, toy)
    model.generation_config.disable_compile = True
    prompt, decoding = _tokens(model, 1, PROMPT_TOKENS), _Decoding(model, toy)
    mask = torch.ones_like(prompt)
    # A new cache for each call would have new addresses, and its CUDA graph recorded again.
    cache = transformers.StaticCache(config=model.config, max_cache_len=STATIC_CACHE_LENGTH)

    def run(variant: Any) -> Tensor:
        cache.reset()
        return decoding.run(variant, prompt, attention_mask=mask, past_key_values=cache)

    def let_generate_compile(variant: Any, backend: str) -> None:
        variant.generation_config.disable_compile = False
        if device.type != "cuda":
            options: Any = transformers.CompileConfig(backend=backend, mode="default")
            options._compile_all_devices = True
            variant.generation_config.compile_config = options

    return Subject(model, _generation_shape(model, decoding), run, compile=let_generate_compile)


def bert(batch: int, device: torch.device, toy: bool) -> Subject:
    model = transformers_model("AutoModel", device, **sized(BERT_BASE, toy))
    tokens = _tokens(model, batch, 16 if toy else 128)
    mask = torch.ones_like(tokens)

    @torch.no_grad()
    def run(variant: Any) -> Tensor:
        return variant(tokens, attention_mask=mask).last_hidden_state

    return Subject(model, _shape(model, tokens), run)


def whisper(device: torch.device, toy: bool) -> Subject:
    """Encodes one window of sound, which is 30 s long, and decodes from it."""
    model = transformers_model("AutoModelForSpeechSeq2Seq", device, **sized(WHISPER_LARGE_V3, toy))
    config, decoding = model.config, _Decoding(model, toy)
    features = normal(device, 1, config.num_mel_bins, 2 * config.max_source_positions)
    shape = f"{config.encoder_layers}+{config.decoder_layers} blocks, {decoding.length} new tokens"
    return Subject(model, shape, lambda variant: decoding.run(variant, features))


class _Decoding:
    """Makes every variant continue with the same tokens, and keeps the logits of each.

    Random weights leave near ties, after which the variants would otherwise write different texts.
    The tokens differ, so that a near tie between experts can spoil only one of the results.
    """

    def __init__(self, model: Any, toy: bool) -> None:
        self.length = TOY_NEW_TOKENS if toy else NEW_TOKENS
        tokens = torch.arange(self.length, device=model.device) + FIRST_NEW_TOKEN
        self._scores = F.one_hot(tokens, model.config.vocab_size).float().split(1)
        self._logits: list[Tensor] = []

    def run(self, variant: Any, inputs: Tensor, **settings: Any) -> Tensor:
        import transformers

        self._logits.clear()
        variant.generate(
            inputs,
            max_new_tokens=self.length,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList([self._replace]),
            **settings,
        )
        return torch.cat(self._logits)

    def _replace(self, tokens: Tensor, logits: Tensor) -> Tensor:
        self._logits.append(logits)
        return self._scores[len(self._logits) - 1]


def _causal_model(config: Config, device: torch.device, toy: bool) -> Any:
    """Its blocks are scaled down, so that each adds less than the embedding holds.

    As transformers initialises them, each block outweighs the embedding and amplifies the errors
    before it. After 32 blocks FP8's rounding would then look like a wrong result.
    """
    model = transformers_model("AutoModelForCausalLM", device, **sized(config, toy))
    if not toy:
        scale = model.config.initializer_range / model.config.num_hidden_layers**0.5
        for name, parameter in model.named_parameters():
            if {"o_proj", "down_proj"} & set(name.split(".")):
                parameter.detach().mul_(scale)
    return model


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def _shape(model: Any, tokens: Tensor) -> str:
    return "{} blocks, {}×{} tokens".format(model.config.num_hidden_layers, *tokens.shape)


def _generation_shape(model: Any, decoding: _Decoding) -> str:
    blocks = model.config.num_hidden_layers
    return f"{blocks} blocks, {decoding.length} new tokens after {PROMPT_TOKENS}"
