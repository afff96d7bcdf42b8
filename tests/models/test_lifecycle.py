"""Patching, unpatching, copying and saving."""

import copy
import inspect
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import normkern as nk

from . import zoo
from .compare import Launches, normal, relative_error, twins
from .specimens import WIDTH, Scaled, block


def launches(module):
    with Launches() as seen:
        module(torch.ones(2, WIDTH))
    return seen.total


def test_the_report_is_a_short_table():
    model = nn.Sequential(*(block() for _ in range(12)), nn.LocalResponseNorm(2))
    report = nk.patch(model)
    assert len(report.patched) == 48 and list(report.skipped) == ["12"]
    assert str(report).splitlines() == [
        "normkern patched 48 modules and skipped 1",
        "patched   12  *.*  RMSNorm, eps 1e-06, rounded stepwise",
        "patched   12  *.*  fused silu(gate) * up",
        "patched   12  *.*  LayerNorm, eps 1e-05, bias, rounded once",
        "patched   12  *.*  RMSNorm, eps 1e-06, rounded once",
        "skipped    1  *    LocalResponseNorm: its forward uses local_response_norm, "
        "which no kernel does",
    ]


def test_patch_rmsnorm_leaves_the_rest():
    model = block()
    report = nk.patch_rmsnorm(model)
    assert list(report.patched) == ["0", "3"] and list(report.skipped) == ["2"]
    assert launches(model) == 2


def test_patching_twice_and_unpatching():
    model = block()
    before = [dict(vars(module)) for module in model.modules()]
    assert nk.patch(model) == nk.patch(model)
    assert launches(model) == 4
    nk.unpatch(model)
    assert launches(model) == 0
    assert [vars(module) for module in model.modules()] == before


def test_nothing_else_about_the_model_changes(device):
    model = block().to(device)

    def facts():
        return (
            [(n, id(p), p._version, p.grad, p.tolist()) for n, p in model.named_parameters()],
            list(model.state_dict()),
            [(type(m), m.training, inspect.signature(m.forward)) for m in model.modules()],
            torch.get_rng_state().tolist(),
            torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None,
            torch.get_num_threads(),
        )

    before = facts()
    nk.patch(model)
    model(torch.ones(2, WIDTH, device=device))
    assert facts() == before


def test_80_layers_on_the_meta_device_take_under_a_second():
    with torch.device("meta"):
        model = zoo.qwen3(num_hidden_layers=80, hidden_size=8192, intermediate_size=28672)
    start = time.process_time()
    report = nk.patch(model)
    seconds = time.process_time() - start
    print(f"\npatched {len(report.patched)} modules in {seconds:.2f} s")
    assert len(report.patched) == 80 * 7 + 1
    assert seconds < 1


def test_weights_loaded_after_patching_on_the_meta_device():
    stock, _, _ = twins(block())
    with torch.device("meta"):
        model = block()
        nk.patch(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    x = normal(9, WIDTH, dtype=torch.float32)
    assert launches(model) == 4 and relative_error(model(x), stock(x)) < 1e-6


def test_a_deep_copy_has_its_own_weights_and_its_own_patch():
    stock, patched, _ = twins(block())
    x = normal(9, WIDTH, dtype=torch.float32)
    duplicate, before = copy.deepcopy(patched), patched(x)
    with torch.no_grad():
        for parameter in [*duplicate.parameters(), *stock.parameters()]:
            parameter.mul_(-2)
    assert launches(duplicate) == 4 and relative_error(duplicate(x), stock(x)) < 1e-6
    nk.unpatch(duplicate)
    assert launches(duplicate) == 0 and torch.equal(patched(x), before)


def test_a_saved_model_loads_where_normkern_is_missing(tmp_path):
    stock, patched, _ = twins(block())
    x = normal(9, WIDTH, dtype=torch.float32)
    torch.save((patched, x, stock(x).detach()), tmp_path / "model.pt")
    code = (
        "import sys, torch; sys.modules['normkern'] = None;"
        "model, x, y = torch.load('model.pt', weights_only=False);"
        "torch.testing.assert_close(model(x), y)"
    )
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)

    loaded, *_ = torch.load(tmp_path / "model.pt", weights_only=False)
    assert len(nk.patch(loaded).patched) == launches(loaded) == 4


def test_someone_elses_forward_is_kept():
    module = Scaled()
    module.forward = theirs = lambda x: x
    assert "replaced its forward" in nk.patch(module).skipped[""]
    nk.unpatch(module)
    assert module.forward is theirs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_scripted_parts_are_passed_over():
    model = block()
    model[1].act, model[2] = torch.jit.script(model[1].act), torch.jit.script(model[2])
    assert list(nk.patch(model).patched) == ["0", "3"]
    nk.unpatch(model)
    assert launches(model) == 0


def test_a_pipeline_has_its_components_patched():
    diffusers = pytest.importorskip("diffusers")
    pipeline = diffusers.LTXPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=None,
        text_encoder=zoo.t5_encoder(),
        tokenizer=None,
        transformer=zoo.ltx_video(),
    )
    report = nk.patch(pipeline)
    assert {name.split(".")[0] for name in report.patched} == {"text_encoder", "transformer"}
    assert "(1 + scale) + shift" in report.patched["transformer.transformer_blocks.0"]
    nk.unpatch(pipeline)
    assert not any("forward" in vars(module) for module in pipeline.transformer.modules())


def test_skip_leaves_modules_and_all_that_is_in_them():
    model = zoo.qwen3()
    nk.patch(model)
    report = nk.patch(model, skip=["*.layers.0", "*.act_fn"])
    assert not [name for name in report.patched if "layers.0" in name or name.endswith("mlp")]
    assert set(report.skipped) == {"model.layers.0", "model.layers.1.mlp.act_fn"}
    with Launches() as seen:
        zoo.run_text(model)
    assert seen.counts == {"rmsnorm": 2, "add_rmsnorm": 1, "rmsnorm_rope": 2}
    with pytest.raises(ValueError, match="matches no module"):
        nk.patch(model, skip="decoder")


def as_pipeline(model):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    return transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")


def with_compiled_layers(model):
    model.model.layers = nn.ModuleList(map(torch.compile, model.model.layers))
    return model


@pytest.mark.parametrize(
    ("wrap", "prefix"), [(as_pipeline, "model."), (torch.compile, ""), (with_compiled_layers, "")]
)
def test_a_wrapped_model_is_taken_as_the_model_itself(wrap, prefix):
    assert list(nk.patch(wrap(zoo.llama())).patched) == [
        prefix + name for name in nk.patch(zoo.llama()).patched
    ]
    assert nk.quantize_model(wrap(zoo.llama()), nk.FP8()).quantized == [
        prefix + name for name in nk.quantize_model(zoo.llama(), nk.FP8()).quantized
    ]


def test_anything_else_is_refused():
    with pytest.raises(ValueError, match="model must be a module or a pipeline, not str"):
        nk.patch("gpt2")
