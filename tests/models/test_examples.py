import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import GenerationMixin

from .pretrained import SMOLLM, folder_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(device, monkeypatch, capsys):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def differences(output):
    return [float(figure) for figure in re.findall(r"relative difference (\S+)", output)]


def test_transformers(run):
    output = run("transformers_model.py", folder_of(SMOLLM))
    assert "patched 151 modules" in output and "Paris" in output


def test_chat(run, device, monkeypatch):
    def briefly(model, **settings):
        return generate(model, **settings | {"max_new_tokens": 8})

    generate = GenerationMixin.generate
    monkeypatch.setattr(GenerationMixin, "generate", briefly)
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is the capital of France?\n"))
    output = run("chat.py", folder_of(SMOLLM))
    assert "Paris" in output
    assert ("runs eagerly" in output) == (device.type == "cpu")


def test_diffusers(run):
    pytest.importorskip("diffusers")
    output = run("diffusers_model.py")
    assert "(1 + scale) + shift" in output and differences(output)[0] < 2**-7
