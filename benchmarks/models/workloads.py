"""What is timed: eager steps of bf16 models with random weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Step:
    """`run` is timed. `reset` is not, and makes the next run the same work again."""

    run: Callable[[], Tensor]
    reset: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Workload:
    name: str
    shape: str
    prepare: Callable[[nn.Module], Step]
    rounds: int


def qwen3(device: torch.device, toy: bool) -> tuple[nn.Module, list[Workload]]:
    """Qwen3-1.7B's shape."""
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=256 if toy else 151936,
        num_hidden_layers=2 if toy else 28,
        hidden_size=64 if toy else 2048,
        intermediate_size=128 if toy else 6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=8 if toy else 128,
        tie_word_embeddings=True,
    )
    with _creating_on(device):
        model = transformers.Qwen3ForCausalLM(config).eval()
    context, length = (8, 16) if toy else (128, 2048)
    tokens = torch.randint(config.vocab_size, (4, length), device=device)
    return model, [
        Workload("decode", f"1 token after {context}", partial(_decode, tokens[:1, :context]), 90),
        Workload("prefill", f"4×{length}", partial(_prefill, tokens), 12),
        Workload("training", f"2×{length}", partial(_training, tokens[:2]), 6),
    ]


def ltx_video(device: torch.device, toy: bool) -> tuple[nn.Module, list[Workload]]:
    """LTX-Video 2B, on the latents of 121 frames of 704×480."""
    import diffusers

    small = {"num_layers": 2, "num_attention_heads": 2, "cross_attention_dim": 128}
    frames, height, width = (2, 3, 4) if toy else (16, 15, 22)
    tokens = frames * height * width
    with _creating_on(device):
        model: Any = diffusers.LTXVideoTransformer3DModel(**(small if toy else {}))
        inputs = {
            "hidden_states": torch.randn(1, tokens, model.config.in_channels),
            "encoder_hidden_states": torch.randn(1, 128, model.config.caption_channels),
            "encoder_attention_mask": None,
            "timestep": torch.tensor([500]),
            "num_frames": frames,
            "height": height,
            "width": width,
        }

    def denoise(variant: nn.Module) -> Step:
        return Step(torch.no_grad()(lambda: variant(**inputs).sample))

    return model.eval(), [Workload("ltx-video", f"{tokens} tokens", denoise, 9)]


MODELS = {"qwen3": qwen3, "ltx-video": ltx_video}


def _decode(prompt: Tensor, model: nn.Module) -> Step:
    with torch.no_grad():
        cache = model(prompt, use_cache=True).past_key_values
    token = prompt[:, -1:]
    run = torch.no_grad()(lambda: model(token, past_key_values=cache, use_cache=True).logits)
    # At a new length, attention might build a plan, and the first variant would pay for all three.
    return Step(run, reset=lambda: cache.crop(-1))


def _prefill(tokens: Tensor, model: nn.Module) -> Step:
    return Step(torch.no_grad()(lambda: model(tokens, use_cache=True, logits_to_keep=1).logits))


def _training(tokens: Tensor, model: nn.Module) -> Step:
    # A rate of zero does an update's work and leaves the shared weights as they are.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def run() -> Tensor:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Step(run, reset=optimizer.zero_grad)


@contextmanager
def _creating_on(device: torch.device) -> Iterator[None]:
    """Initialising billions of weights on the host would take longer than the benchmark."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(dtype)
