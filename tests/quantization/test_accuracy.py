"""Pretrained weights, which have the outliers that random ones lack."""

import runpy
import sys

import torch
import transformers
from ci_tools import ROOT
from models.pretrained import SMOLLM, folder_of

import normkern as nk
from benchmarks import perplexity


def test_fp8_stays_close_to_the_stock_model(fp8, device):
    folder = folder_of(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = perplexity.windows(tokenizer, perplexity.TEXT, 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    stock = perplexity.predictions(model.to(device), tokens)
    assert len(nk.quantize_model(model, fp8).quantized) == 210
    assert (
        0
        < perplexity.score(perplexity.predictions(model, tokens), stock, tokens).divergence
        <= 0.03
    )


def test_the_example(fp8, device, monkeypatch, capsys):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["quantized_model.py", folder_of(SMOLLM)])
    runpy.run_path(str(ROOT / "examples/quantized_model.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "quantised 210 layers" in output and "Paris" in output
