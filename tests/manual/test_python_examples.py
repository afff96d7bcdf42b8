"""Runs each Python example as it is written, given the names that it leaves to the reader."""

import re

import pytest
import torch
import transformers
from models import zoo
from models.kernel_config import pretend_gpu

import normkern as nk

from .pages import examples

kernels = pytest.importorskip("kernels")

pytestmark = [pytest.mark.xdist_group("manual"), pytest.mark.usefixtures("local_repository")]

ROWS, WIDTH = 6, 256
INLINE = [
    example._replace(code=code)
    for example in examples("sh")
    for code in re.findall(r"python -c '(.*?)'", example.code, re.S)
]


def names_for(code, device):
    shapes = {
        "input residual gate out X cos sin": (ROWS, WIDTH),
        "weight bias W norm_weight input_scale": (WIDTH,),
        "x": (ROWS, WIDTH) if "_scaled_mm" in code else (2, ROWS, WIDTH),
        "scale shift": (2, WIDTH),
        "heads": (ROWS, 4, 64),
        "per_head_weight": (4, 64),
        "linear_weight": (128, WIDTH),
        "router_logits": (ROWS, 4),
        "gate_up": (4, 64, WIDTH),
        "down": (4, WIDTH, 32),
    }
    names = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=device)
        for group, shape in shapes.items()
        for name in group.split()
    }
    if "nk.modulate(input" in code:
        names["scale"] = names["weight"]
    if "silu_and_mul_quant" in code:
        names["out"] = torch.empty(ROWS, WIDTH // 2, dtype=torch.float8_e4m3fn, device=device)
        names["scale"] = torch.ones(1, device=device)
    if "model" in code:
        names["model"] = zoo.qwen3().to(device)
        names["input_ids"] = torch.tensor([[1, 2, 3]], device=device)
    modules = {"nk": nk, "torch": torch, "transformers": transformers}
    return {**names, **modules, "get_kernel": kernels.get_kernel, "format": nk.FP8(), "eps": 1e-6}


def checkpoint_names(code, folder):
    zoo.qwen3().save_pretrained(folder / "original")
    names = {"cls": transformers.AutoModel, "name": folder / "original", "folder": folder / "saved"}
    if "diffusers" in code:
        diffusers = pytest.importorskip("diffusers")
        others = dict.fromkeys(
            ["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"]
        )
        others["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.FluxPipeline(transformer=zoo.flux(), **others)
        names |= {"diffusers": diffusers, "pipeline": pipeline, "other_parts": others}
    return names


@pytest.mark.parametrize("example", [*examples("python"), *INLINE], ids=lambda each: each.place)
def test_it_runs(example, device, monkeypatch, tmp_path):
    code = example.code.replace('"cuda"', f'"{device}"')
    if "_scaled_mm" in code:
        major = torch.cuda.get_device_capability()[0] if device.type == "cuda" else 0
        if not (major >= 10 if "NVFP4" in code else major == 9):
            device = "meta"  # PyTorch has no such product here, but checks its shapes.
    if kernels.__version__.startswith("0.16."):
        code = code.replace('"version": 1', '"revision": "v1"')  # As the page advises offline.
    names = names_for(code, device)
    if "nk.from_pretrained" in code:
        names |= checkpoint_names(code, tmp_path)
    if "KernelConfig" in code and device.type == "cpu":
        pretend_gpu(names["model"], monkeypatch)
    if "doctor" in code:
        with pytest.raises(SystemExit, match="False"):
            exec(code.replace("doctor()", f"doctor('{device}')"), {})
    else:
        exec(code, names)
