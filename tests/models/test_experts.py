"""The gates of a mixture of experts run the kernel on each of transformers' paths."""

import pytest
import torch

from .compare import Launches
from .parity import Twins
from .tiny import language

pytestmark = pytest.mark.usefixtures("plain_backends")

MODELS = ["MixtralForCausalLM", "Qwen3MoeForCausalLM", "GptOssForCausalLM"]


@pytest.mark.parametrize("path", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_gates(name, path, device):
    twins = Twins(language.build(name), device)
    for model in (twins.stock, twins.patched):
        model.set_experts_implementation(path)
    twins.check_answers()

    # The path is chosen in each call, so it can change after `patch`.
    tokens = twins.tiny.inputs(torch.bfloat16)["input_ids"].to(device)
    rows = twins.patched.model.embed_tokens(tokens).flatten(0, 1)
    chosen = torch.tensor([[0, 1]], device=device).repeat(len(rows), 1)
    for index, layer in enumerate(twins.patched.model.layers):
        with Launches() as seen:
            layer.mlp.experts(rows, chosen, torch.full_like(chosen, 0.5, dtype=rows.dtype))
        assert seen.counts == {"act_and_mul": 2 if path == "eager" else 1}
        assert "routed experts" in twins.report.patched[f"model.layers.{index}.mlp.experts"]
