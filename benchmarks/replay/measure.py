"""Times calls of `generate` by the wall clock."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
import transformers

from .subjects import Variant

EAGER_TOKENS, TOKENS, SHORT_CALL, HUGE_LIMIT = 6, 24, 8, 32768
# A larger prompt would take most of the run, so random keys and values stand for it.
MOST_PROMPT_TOKENS = 8192
REPEATS = 3  # At the size that has targets. The best counts, since a shared host has slow spells.
PREFILL_CHUNK = 2048  # For attention that keeps its scores in memory, as gpt-oss's does.


class _Clock:
    """A streamer. It gets the prompt, and then each token once it is on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Caller:
    def __init__(self, variant: Variant, streams: int, context: int) -> None:
        self._variant, model = variant, variant.model
        self._ids = torch.randint(model.config.vocab_size, (streams, context), device=model.device)
        self._has_prompt = streams * context <= MOST_PROMPT_TOKENS
        self._static_cache: Any = None
        if variant.name == "compiled":
            self._static_cache = transformers.StaticCache(model.config, context + TOKENS)

    def steady(self, repeats: int) -> dict[str, Any]:
        """The first call warms up at the same lengths, for each of which cuDNN makes a plan."""
        is_eager = self._variant.report is None and self._static_cache is None
        tokens = EAGER_TOKENS if is_eager else TOKENS
        first_call, _ = self._call(tokens if is_eager else 4)
        calls = (self._call(tokens)[1] for _ in range(repeats))
        gaps = min(calls, key=lambda each: statistics.median(each[1:]))
        return {
            "token_ms": statistics.median(gaps[1:]),
            "first_token_ms": gaps[0] if self._has_prompt else None,
            "longest_step_ms": max(gaps[1:]),
            "first_call_ms": first_call,
        }

    def whole_calls(self) -> dict[str, Any]:
        """A short call, and the same call where only a stopping criterion keeps it short."""

        def stop(ids: torch.Tensor, scores: Any) -> torch.Tensor:
            return ids.new_full((len(ids),), ids.shape[1] == self._ids.shape[1] + SHORT_CALL).bool()

        limits = {"short": SHORT_CALL} | ({"unlimited": HUGE_LIMIT} if self._variant.report else {})
        found: dict[str, Any] = {}
        for name, limit in REPEATS * list(limits.items()):
            if self._ids.is_cuda:
                torch.cuda.reset_peak_memory_stats()
            total, _ = self._call(limit, stopping_criteria=[stop])
            found[f"{name}_call_ms"] = min(total, found.get(f"{name}_call_ms", total))
            found[f"{name}_call_bytes"] = self._ids.is_cuda and torch.cuda.max_memory_allocated()
        return found

    def _call(self, tokens: int, **settings: Any) -> tuple[float, list[float]]:
        """Its time, and the wait for each token, in ms."""
        model, clock = self._variant.model, _Clock()
        if self._static_cache is not None:
            self._static_cache.reset()
            settings["past_key_values"] = self._static_cache
        elif not self._has_prompt:
            settings["past_key_values"] = self._random_cache()
        elif model.config._attn_implementation == "eager" and self._ids.shape[1] > PREFILL_CHUNK:
            settings["prefill_chunk_size"] = PREFILL_CHUNK
        mask = torch.ones_like(self._ids)
        mask.sum().item()  # Waits for the GPU.
        start = time.perf_counter()
        model.generate(
            self._ids,
            attention_mask=mask,
            max_new_tokens=tokens,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            streamer=clock,
            **settings,
        )
        total = time.perf_counter() - start
        return 1e3 * total, [1e3 * (b - a) for a, b in pairwise([start, *clock.times[1:]])]

    def _random_cache(self) -> Any:
        config, (streams, context) = self._variant.model.config, self._ids.shape
        shape = (streams, config.num_key_value_heads, context - 1, config.head_dim)
        states = torch.randn(shape, device=self._ids.device, dtype=torch.bfloat16)
        cache = transformers.DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(states, states, layer)
        return cache
