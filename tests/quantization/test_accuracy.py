"""Pretrained weights, which have the outliers that random ones lack."""

import runpy
import sys

import pytest
import torch
import transformers
from ci_tools import ROOT
from models.pretrained import SMOLLM, folder_of

from benchmarks import perplexity

from .formats import KINDS


@pytest.mark.parametrize(
    ("name", "limit"), [("fp8", 0.03), ("fp8_weight_only", 0.013), ("nvfp4_weight_only", 0.15)]
)
def test_it_stays_close_to_the_stock_model(name, limit, fp8, device):
    folder = folder_of(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = perplexity.windows(tokenizer, perplexity.TEXT, 2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stock = perplexity.predictions(model.to(device), tokens)
    assert len(KINDS[name].quantize(model).quantized) == 210
    accuracy = perplexity.score(perplexity.predictions(model, tokens), stock, tokens)
    assert 0 < accuracy.divergence <= limit


def test_the_example(fp8, device, monkeypatch, capsys):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["quantized_model.py", folder_of(SMOLLM)])
    runpy.run_path(str(ROOT / "examples/quantized_model.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "quantised 210 layers" in output and "Paris" in output
