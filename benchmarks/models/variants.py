"""The versions of a model that are compared. Making one leaves the others as they are."""

import copy
import sys
from collections import Counter
from importlib import import_module, util
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkern as nk
from benchmarks.models.subject import Subject
from normkern.models.selection import select
from normkern.quantization.recipes import recipe_for

NAMES = (
    STOCK := "stock",
    PATCHED := "patched",
    COMPILE := "compile",
    PATCHED_COMPILE := "patched+compile",
    RMS_NORM := "F.rms_norm",
    LIGER := "liger",
    CHANNELS_LAST := "channels-last",
    PATCHED_CHANNELS_LAST := "patched+channels-last",
    FP8 := "fp8",
    FP8_WEIGHT_ONLY := "fp8-weight-only",
    NVFP4 := "nvfp4",
    TORCHAO_COMPILE := "torchao+compile",
)
TORCHAO = "torchao"
# The arguments of `quantize_model`.
QUANTIZATIONS: dict[str, dict[str, Any]] = {
    FP8: {"format": nk.FP8()},
    FP8_WEIGHT_ONLY: {"format": nk.FP8(), "weight_only": True},
    NVFP4: {"format": nk.NVFP4(), "weight_only": True},
}
WEIGHT_ONLY = (FP8_WEIGHT_ONLY, NVFP4)
QUANTIZED = (*QUANTIZATIONS, TORCHAO_COMPILE)
# Each waits for Inductor or Triton before its first result.
COMPILING = (COMPILE, PATCHED_COMPILE, LIGER, TORCHAO_COMPILE)
GPU_PACKAGES = {LIGER: "liger_kernel", TORCHAO_COMPILE: "torchao"}


def is_available(name: str, device: str) -> bool:
    package = GPU_PACKAGES.get(name)
    return package is None or (device == "cuda" and util.find_spec(package) is not None)


def is_patched(name: str) -> bool:
    return name in QUANTIZATIONS or PATCHED in name.split("+")


def make(name: str, subject: Subject, backend: str) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and the fields of its Result that tell what `patch` did.

    A name is the changes that it makes to the stock model, joined by plus signs.
    """
    changes, coverage = name.split("+"), {}
    if CHANNELS_LAST in changes:
        model: Any = copy.deepcopy(subject.model)
        model.to(memory_format=torch.channels_last)
    else:
        shared = {id(parameter): parameter for parameter in subject.model.parameters()}
        model = copy.deepcopy(subject.model, shared)
    if RMS_NORM in changes:
        _use_rms_norm(model)
    if LIGER in changes:
        _use_liger(model)
    if TORCHAO in changes:
        _use_torchao(model)
    if is_patched(name):
        options = QUANTIZATIONS.get(name)
        report = nk.quantize_model(model, **options).patch if options else nk.patch(model)
        coverage = {"patched": len(report.patched), "skipped": _count(report.skipped)}
    if COMPILE in changes:
        subject.compile(model, backend)
    return model, coverage


def _count(reasons: dict[str, str]) -> dict[str, int]:
    return dict(Counter(reasons.values()))


def _use_rms_norm(model: nn.Module) -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, (x.shape[-1],), self.weight, self.variance_epsilon)

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = MethodType(forward, module)


def _use_torchao(model: nn.Module) -> None:
    """The layers that `quantize_model` takes, with the same scale for each row of both operands."""
    torchao = import_module("torchao.quantization")
    chosen = select(dict(model.named_modules()), recipe_for(nk.FP8()), skipped=set()).chosen
    # By default it would change Inductor's settings for the other variants too.
    config = torchao.Float8DynamicActivationFloat8WeightConfig(
        granularity=torchao.PerRow(), set_inductor_config=False
    )
    torchao.quantize_(model, config, filter_fn=lambda _, name: name in chosen)


def _use_liger(model: Any) -> None:
    """Liger replaces globals of the model's source file. Here they last only for its forward."""
    liger = import_module("liger_kernel.transformers")
    apply = getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")
    namespace = vars(sys.modules[type(model).__module__])
    before = dict(namespace)
    try:
        apply(model=model, rope=True, rms_norm=True, swiglu=True, fused_linear_cross_entropy=False)
        theirs = {name: namespace[name] for name in before if namespace[name] is not before[name]}
    finally:
        namespace.update(before)
    stock = {name: before[name] for name in theirs}
    model.register_forward_pre_hook(lambda *_: namespace.update(theirs))
    model.register_forward_hook(lambda *_: namespace.update(stock), always_call=True)
