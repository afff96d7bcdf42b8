"""The benchmark of `cudagraph`: its bytes, its verdicts, and a run on toy models."""

import json

import pytest
import torch

from benchmarks.models.weights import transformers_model
from benchmarks.replay.__main__ import main
from benchmarks.replay.subjects import MODELS
from benchmarks.replay.table import tables
from benchmarks.replay.traffic import bytes_per_step


@pytest.mark.parametrize(
    ("name", "active_weights", "cache_bytes"),
    [
        # The published counts of active parameters, without the rows of the embedding.
        ("Llama-8B", 8.03e9 - 128256 * 4096, 32 * 8192 * 4096),
        ("Qwen3-30B-A3B", 3.35e9 - 151936 * 2048, 48 * 8192 * 2048),
        ("gpt-oss-20b", 3.61e9, 12 * (8192 + 128) * 2048),
    ],
)
def test_the_bytes_of_a_step(name, active_weights, cache_bytes):
    model = transformers_model("AutoModelForCausalLM", torch.device("meta"), **MODELS[name][0])
    assert bytes_per_step(model, 1, 0) == pytest.approx(2 * active_weights, rel=0.005)
    assert bytes_per_step(model, 1, 8192) - bytes_per_step(model, 1, 0) == cache_bytes


def test_verdicts_and_projections():
    machine = {"gpu": "G", "cpu": "C", "versions": {"torch": "2", "transformers": "5"}}
    common = {"model": "Llama-8B", "streams": 1, "context": 256, "bytes": 4.6e9, "reason": None}
    times = {"compiled": 7.0, "patch + cudagraph": 8.0, "NVFP4 + cudagraph": 4.0}
    text = tables([machine, *({**common, "variant": k, "token_ms": v} for k, v in times.items())])
    assert "| Llama-8B | NVFP4 + cudagraph | 250 |" in text
    assert "against compiled | 1.00× | 0.88× | no |" in text
    assert "against patch + cudagraph | 1.80× | 2.00× | yes |" in text
    assert "| Llama-8B | NVFP4 | 1 | 4.60 | 50 | 38.8 (TensorRT-LLM) |" in text


def test_a_short_call_is_judged_against_the_calls_that_took_turns_with_it():
    machine = {"gpu": "G", "cpu": "C", "versions": {"torch": "2", "transformers": "5"}}
    row = {"model": "Llama-8B", "variant": "FP8 + cudagraph", "streams": 1, "context": 256}
    row |= {"bytes": 1e9, "reason": None, "token_ms": 4.0, "unlimited_call_bytes": 0}
    row |= {"short_call_ms": 100.0, "eager_call_ms": 150.0, "unlimited_call_ms": 125.0}
    text = tables([machine, row])
    assert "eager call | 1.00× | 1.50× | yes |" in text
    assert "32768 | 0.91× | 0.80× | no |" in text


@pytest.mark.filterwarnings("ignore")
def test_a_toy_run_marks_what_did_not_replay(tmp_path, capsys):
    out = tmp_path / "results.jsonl"
    sizes = ["--streams", "1", "--contexts", "8"]
    main(["--toy", "--models", "Qwen3-1.7B", "--kinds", "stock", *sizes, "--out", str(out)])
    _, eager, replayed = map(json.loads, out.read_text().splitlines())
    assert eager["token_ms"] > 0 and "not on a CUDA GPU" in replayed["reason"]
    assert capsys.readouterr().out.count("(eager)") == 1
