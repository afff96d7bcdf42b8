"""Every mixture of experts in transformers: patched against stock, and quantised against a twin."""

import copy
from contextlib import ExitStack

import pytest
import torch
import transformers
from quantization.formats import WEIGHT_FORMATS, decoded_twin

import normkern as nk

from .compare import Launches, relative_error
from .parity import Twins
from .tiny import mixtures

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("plain_backends")]

IS_OLDEST = transformers.__version__.startswith("5.17.")
# Neither `patch` nor `quantize_model` takes these, and both reports say so.
LEFT = {
    # No gate, a norm after each expert, or a gate with a soft limit.
    *("nemotron_h", "ergo", "muse_spark", "inkling2", "inkling2_loop"),
    # Their experts are not called with an index and weights.
    *("dbrx", "jetmoe", "llama4"),
    *(("aria", "longcat_flash") if IS_OLDEST else ()),
}
# Each of their experts is a module of Linear layers.
UNSTACKED = {"nllb_moe", "switch_transformers"}
# They compute in fp32 where the op rounds, or add in 16 bits, so `patch` takes them in fp32 only.
ROUND_OTHERWISE = {"beam", "openai_privacy_filter", *(["step3p7"] if IS_OLDEST else [])}
FP32_ONLY = {"deepseek_v4"} if IS_OLDEST else set()  # The stock model raises in bf16.
FORMATS = [WEIGHT_FORMATS[name] for name in ("nvfp4", "mxfp4", "fp8", "mxfp8")]


@pytest.mark.parametrize("name", mixtures.NAMES)
@torch.no_grad()
def test_architecture(name, device):
    tiny = mixtures.build(name)
    stacked = [
        path
        for path, module in tiny.model.named_modules()
        if "experts" in path.split(".")
        and any(each.dim() > 1 for each in module.parameters(recurse=False))
        and not (isinstance(module, torch.nn.Linear) or path.endswith("norm"))
    ]
    assert bool(stacked) != (name in UNSTACKED)
    check_patched(name, Twins(tiny, device), stacked)
    check_quantized(name, tiny, device, stacked)


def check_patched(name, twins, stacked):
    tiny = twins.tiny
    with Launches() as seen:
        actual = tiny.run(twins.patched)[0]
    assert relative_error(actual, tiny.run(twins.stock)[0]) < 2e-5
    assert (seen.counts["routed_experts"] > 0) == (name not in LEFT | UNSTACKED)
    if name in FP32_ONLY:
        return
    tiny.to_bf16(twins.stock)
    tiny.to_bf16(twins.patched)
    if name != "jetmoe":  # On a GPU it adds three terms with atomics, so its own bits vary.
        twins.check_roundings()
    calls, launches = calls_and_launches(tiny, twins.patched, stacked)
    assert launches == (0 if name in LEFT | ROUND_OTHERWISE else calls)
    explained = twins.report.skipped.keys() | twins.report.fallbacks.keys()
    assert launches or explained >= {p for p in stacked if p.endswith(".experts")}


def check_quantized(name, tiny, device, stacked):
    model = copy.deepcopy(tiny.model).to(device)
    format = FORMATS[mixtures.NAMES.index(name) % len(FORMATS)]
    report = nk.quantize_model(model, format, weight_only=True)
    if name in LEFT:
        assert not report.experts and report.skipped.keys() >= set(stacked)
    else:
        assert list(report.experts) == stacked
        calls, launches = calls_and_launches(tiny, model, stacked)
        assert launches == calls
    twin = decoded_twin(tiny.model, model, report, format).to(device)
    assert relative_error(tiny.run(model)[0], tiny.run(twin)[0]) < 2e-5


def calls_and_launches(tiny, model, paths):
    calls = []
    with ExitStack() as hooks, Launches() as seen:
        for module in map(model.get_submodule, paths):
            hooks.enter_context(module.register_forward_hook(lambda *_: calls.append(None)))
        tiny.run(model)
    return len(calls), seen.counts["routed_experts"]


def test_nine_in_ten_of_those_with_transformers_interface_run_the_op():
    """`test_architecture` holds each of them to these lists. docs/models.md has the counts."""
    names = set(mixtures.WITH_INTERFACE)
    patched, quantized = names - LEFT - ROUND_OTHERWISE, names - LEFT
    print(f"\nOf {len(names)}, {len(patched)} are patched and {len(quantized)} quantised")
    assert len(names) > 50 and len(patched) >= 0.9 * len(names)
