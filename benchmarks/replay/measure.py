"""Times calls of `generate` by the wall clock."""

import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

from benchmarks.models import wall

from .subjects import Variant

EAGER_TOKENS, TOKENS, SHORT_CALL, HUGE_LIMIT = 6, 24, 8, 32768
# A larger prompt would take most of the run, so random keys and values stand for it.
MOST_PROMPT_TOKENS = 8192
REPEATS = 3  # At the size that has targets. The best counts, since a shared host has slow spells.
WHOLE_CALL_SECONDS = 4.0  # For which the three kinds of short call take turns.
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
        """A short call, the same without a graph, and where only a stopping criterion ends it."""

        def stop(ids: torch.Tensor, scores: Any) -> torch.Tensor:
            return ids.new_full((len(ids),), ids.shape[1] == self._ids.shape[1] + SHORT_CALL).bool()

        call = partial(self._call, stopping_criteria=[stop])
        calls: dict[str, Any] = {
            "short": partial(call, SHORT_CALL),
            "eager": partial(call, SHORT_CALL, may_replay=False),
            "unlimited": partial(call, HUGE_LIMIT),
        }
        found: dict[str, Any] = {}
        for name, warm_up in calls.items():
            if self._ids.is_cuda:
                torch.cuda.reset_peak_memory_stats()
            warm_up()
            found[f"{name}_call_bytes"] = self._ids.is_cuda and torch.cuda.max_memory_allocated()
        seconds = WHOLE_CALL_SECONDS if self._ids.is_cuda else 0
        timings = wall.measure(calls, self._ids.device.type, seconds, steps_per_turn=1)
        return found | {f"{name}_call_ms": timing.wall_ms for name, timing in timings.items()}

    def _call(
        self, tokens: int, may_replay: bool = True, **settings: Any
    ) -> tuple[float, list[float]]:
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
        # `cudagraph` sets a method on the instance, so the class still has the eager one.
        generate = model.generate if may_replay else partial(type(model).generate, model)
        start = time.perf_counter()
        generate(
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
