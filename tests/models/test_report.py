"""The report lists what `patch` found and left, and the calls that ran as written."""

import pytest
import torch
from torch import nn

import normkern as nk

from . import expressions
from .compare import Launches, check_call, normal, twins
from .expressions import ROWS, Parts
from .specimens import WIDTH, Mlp, Scaled, rms


class Residual(Scaled):
    def forward(self, x, residual=None):
        if residual is None:
            return self.g * rms(x).to(x.dtype)
        return self.g * rms(x + residual).to(x.dtype), x + residual


def test_a_norm_that_also_takes_a_residual(device):
    stock, patched, report = twins(Residual().to(device, torch.bfloat16))
    assert "residual" in report.skipped[""]
    x = normal(9, WIDTH, device=device)
    check_call(stock, patched, x, launches=1)
    assert not report.fallbacks
    check_call(stock, patched, x, -2 * x, launches=0)
    assert "residual" in report.fallbacks[""] and report.fallbacks[""] in str(report)


def test_a_view_that_would_need_a_copy_runs_as_written(device):
    stock, patched, report = twins(Scaled().to(device, torch.bfloat16))
    x = normal(1, WIDTH, 2, 3, 8, device=device).movedim(1, -1)
    check_call(stock, patched, x, launches=1)
    assert not report.fallbacks
    check_call(stock, patched, x[..., ::2, :], launches=0)
    assert "copy" in report.fallbacks[""]


@pytest.mark.parametrize("case", expressions.CASES, ids=lambda case: case.cls.__name__)
@torch.no_grad()
def test_a_fusion_is_listed_once_it_has_run_as_written(case, device):
    _, patched, report = twins(case.cls().to(device))
    assert report.patched[""].startswith("fused") and not report.skipped
    patched(*case.inputs(device))
    assert not report.fallbacks
    patched(*(torch.stack([x.mT] * 2, -1)[..., 0].mT for x in case.inputs(device)))
    assert report.fallbacks


@pytest.mark.parametrize("cls", [expressions.Gate, expressions.ScaledAdd], ids=["gate", "add"])
def test_a_fusion_that_never_runs_for_its_dtype_is_listed(cls, device):
    case = next(case for case in expressions.CASES if case.cls is cls)
    stock, patched, report = twins(cls().to(device, torch.float64))
    check_call(stock, patched, *case.inputs(device, torch.float64), launches=0)
    assert "" in report.fallbacks


def test_a_fusion_that_a_call_in_between_prevents_is_listed(device):
    class Interrupted(Parts):
        def forward(self, a, b):
            total = a + b
            other = self.dropout(b)
            return self.norm(total), other

    _, patched, report = twins(Interrupted().to(device))
    with Launches() as seen:
        patched(*(normal(*ROWS, device=device, seed=seed).float() for seed in (0, 1)))
    assert seen.counts == {"add_rmsnorm": 1} or "" in report.fallbacks or "" in report.skipped


def test_a_hook_on_a_fused_norm_is_listed(device):
    _, patched, report = twins(expressions.PostNorm().to(device))
    patched.layer_norm.register_forward_hook(lambda *_: None)
    patched(*(normal(*ROWS, device=device, seed=seed).float() for seed in (0, 1)))
    assert "hooks" in report.fallbacks[""]


def test_a_gate_with_an_activation_that_the_kernels_lack_is_listed():
    assert "mish" in nk.patch(Mlp(nn.Mish())).skipped[""]
