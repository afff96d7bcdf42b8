"""Language models, and their steps: prefill, training and three ways to decode."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.models.subject import Step, Subject
from benchmarks.models.weights import transformers_model
from benchmarks.timing import CaptureError

Config = dict[str, Any]

# A few blocks under a real vocabulary would mostly time the head and the loss.
VOCABULARY = 4096
QWEN3_1_7B: Config = {
    "family": "qwen3",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
WHOLE_QWEN3_1_7B: Config = {
    **QWEN3_1_7B,
    "num_hidden_layers": 28,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
LLAMA_8B: Config = {
    "family": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_30B_A3B: Config = {
    "family": "qwen3_moe",
    "num_hidden_layers": 2,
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
    "num_hidden_layers": 2,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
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
}

BATCH = (4, 2048)
CONTEXT, CACHE_LENGTH, NEW_TOKENS = 128, 256, 32


def prefill(
    config: Config, device: torch.device, toy: bool, batch: tuple[int, int] = BATCH
) -> Subject:
    model = _model(config, device, toy)
    tokens = _tokens(model, *((2, 16) if toy else batch))

    def step(variant: Any) -> Step:
        # With a cache, each block would be compiled again for its own index.
        run = torch.no_grad()(lambda: variant.model(tokens, use_cache=False).last_hidden_state)
        return Step(run)

    return Subject(model, _shape(model, "{}×{} tokens".format(*tokens.shape)), step)


def training(config: Config, device: torch.device, toy: bool) -> Subject:
    model = _model(config, device, toy).train()
    tokens = _tokens(model, *((2, 16) if toy else BATCH))

    def step(variant: Any) -> Step:
        def run() -> Tensor:
            variant(tokens, labels=tokens, use_cache=False).loss.backward()
            # The loss of random weights is the same for any model. This gradient has passed
            # through every block in both directions.
            return variant.get_input_embeddings().weight.grad

        variant.zero_grad()
        return Step(run, reset=variant.zero_grad)

    return Subject(model, _shape(model, "{}×{} tokens".format(*tokens.shape)), step)


def eager_decode(config: Config, device: torch.device, toy: bool) -> Subject:
    model = _model(config, device, toy)
    prompt, token = _tokens(model, 1, CONTEXT), _tokens(model, 1, 1)

    def step(variant: Any) -> Step:
        with torch.no_grad():
            cache = model(prompt, use_cache=True, logits_to_keep=1).past_key_values
        run = torch.no_grad()(lambda: variant(token, past_key_values=cache, use_cache=True).logits)
        # At a new length attention might build a plan, which only the first variant would pay for.
        return Step(run, reset=lambda: cache.crop(-1))

    return Subject(model, _shape(model, f"1 token after {CONTEXT}"), step)


def graph_decode(config: Config, device: torch.device, toy: bool) -> Subject:
    model = _model(config, device, toy)
    token, cache = _tokens(model, 1, 1), _static_cache(model)
    with torch.no_grad():
        model(_tokens(model, 1, CONTEXT), past_key_values=cache, use_cache=True, logits_to_keep=1)

    def rewind() -> None:
        # A static cache keeps its length on the device. The position and the mask are computed
        # from it there, so the step never waits for the GPU and can be captured.
        for layer in cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    def step(variant: Any) -> Step:
        rewind()
        run = torch.no_grad()(lambda: variant(token, past_key_values=cache, use_cache=True).logits)
        eager = Step(run, reset=rewind)
        return _captured(eager) if device.type == "cuda" else eager

    return Subject(model, _shape(model, f"1 token, cache of {CACHE_LENGTH}"), step)


def generate(config: Config, device: torch.device, toy: bool) -> Subject:
    import transformers

    model = _model(config, device, toy)
    model.generation_config.disable_compile = True
    prompt, new_tokens = _tokens(model, 1, CONTEXT), 3 if toy else NEW_TOKENS
    # A new cache for each call would have new addresses, and its CUDA graph recorded again.
    cache = _static_cache(model)
    # Random weights leave near ties, after which the variants would continue different texts.
    scores = torch.randn(1, model.config.vocab_size, device=device)
    settings = {
        "attention_mask": torch.ones_like(prompt),
        "past_key_values": cache,
        "max_new_tokens": new_tokens,
        "do_sample": False,
        "logits_processor": transformers.LogitsProcessorList([lambda tokens, logits: scores]),
        "output_logits": True,
        "return_dict_in_generate": True,
    }

    def step(variant: Any) -> Step:
        cache.reset()
        return Step(lambda: variant.generate(prompt, **settings).logits[-1], reset=cache.reset)

    def let_generate_compile(variant: Any, backend: str) -> None:
        variant.generation_config.disable_compile = False
        if device.type != "cuda":
            options: Any = transformers.CompileConfig(backend=backend, mode="default")
            options._compile_all_devices = True
            variant.generation_config.compile_config = options

    shape = _shape(model, f"{new_tokens} tokens after {CONTEXT}")
    return Subject(model, shape, step, compile=let_generate_compile)


def _captured(step: Step) -> Step:
    # Compiling, tuning and loading kernels cannot be captured, so they have to be over.
    for _ in range(3):
        step.run()
        step.reset()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            output = step.run()
    except Exception as error:
        raise CaptureError(str(error)) from error

    def replay() -> Tensor:
        graph.replay()
        return output

    # The graph reads the model's buffers and the compiled kernels, so `step` has to outlive it.
    return Step(replay, reset=lambda: step.reset())


def _model(config: Config, device: torch.device, toy: bool) -> Any:
    settings = {"vocab_size": VOCABULARY, **config}
    if toy:
        settings = {name: TOY.get(name, value) for name, value in settings.items()}
    return transformers_model(device=device, **settings)


def _static_cache(model: Any) -> Any:
    import transformers

    return transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def _shape(model: Any, work: str) -> str:
    return f"{model.config.num_hidden_layers} blocks, {work}"
