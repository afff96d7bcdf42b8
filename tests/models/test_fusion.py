"""Gated MLPs and modulation are fused where the forward shows it safe, with eager's rounding."""

import copy
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normkern as nk

from .compare import assert_same_gradients, check_call, normal, transposed, twins
from .specimens import WIDTH, Mlp, Modulated, Scaled


class Elementwise(Mlp):
    """Without the last projection, which would spread one rounding over a whole row."""

    def forward(self, x):
        return self.act(self.a(x)) * self.b(x)


class UpFirst(Mlp):
    def forward(self, x):
        gate, up = self.a(x).chunk(2, dim=-1)
        return up * self.act(gate)


class Functional(Mlp):
    def forward(self, x, *, factor=2):
        return F.silu(self.a(x)) * self.b(x) * factor


class InSteps(Mlp):
    def forward(self, x):
        h = self.act(self.a(x))
        up = self.b(x)
        h = h * up
        return h


class Branching(Mlp):
    def forward(self, x, skip=None):
        if skip is not None:
            return x
        return self.act(self.a(x)) * self.b(x)


class ReadsTheActivation(Mlp):
    def forward(self, x):
        h = self.act(self.a(x))
        return h * self.b(x), h


class ReadsItInABranch(Mlp):
    def forward(self, x):
        h = self.act(self.a(x))
        y = h * self.b(x)
        if x.dim() == 3:
            return h
        return y


class ChangesTheGate(Mlp):
    def forward(self, x):
        gate = self.a(x)
        return self.act(gate) * gate.mul_(2)


class ChangesItInBetween(Mlp):
    def forward(self, x):
        gate = self.a(x)
        h = self.act(gate)
        gate += 1
        return h * gate


class LendsTheGate(Mlp):
    def __init__(self):
        super().__init__()
        self.b = nn.ReLU(inplace=True)

    def forward(self, x):
        gate = self.a(x)
        return self.act(gate) * self.b(gate)


class Broadcasts(Mlp):
    def forward(self, x):
        return self.act(self.a(x)) * self.b(x).mean(-1, keepdim=True)


class Transposes(Mlp):
    def forward(self, x):
        return self.act(self.a(x).transpose(0, 1)) * self.b(x).transpose(0, 1)


FUSED = [Elementwise, UpFirst, Functional, InSteps, Branching]
UNFUSED = [ReadsTheActivation, ReadsItInABranch, ChangesTheGate, ChangesItInBetween, LendsTheGate]


@pytest.mark.parametrize("cls", FUSED)
def test_fuses_a_gated_mlp(cls, device):
    stock, patched, report = twins(cls().to(device))
    assert report.patched == {"": "fused silu(gate) * up"}
    x = normal(4, 9, WIDTH, device=device)
    check_call(stock.bfloat16(), patched.bfloat16(), x, launches=1)
    assert_same_gradients(patched.float(), stock.float(), x.float())


@pytest.mark.parametrize("cls", [*UNFUSED, Broadcasts, Transposes])
@torch.no_grad()
def test_does_not_fuse_what_would_change(cls):
    stock, patched, _ = twins(cls().bfloat16())
    check_call(stock, patched, normal(4, 9, WIDTH), launches=0)


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (F.silu, "silu"),
        (nn.Mish(), None),
        (nn.SiLU(inplace=True), None),
    ],
    ids=["gelu", "gelu_tanh", "function", "mish", "in place"],
)
def test_activations(act, name, device):
    stock, patched, report = twins(Elementwise(copy.deepcopy(act)).to(device, torch.bfloat16))
    assert report.patched == ({"": f"fused {name}(gate) * up"} if name else {})
    check_call(stock, patched, normal(36, WIDTH, device=device), launches=int(bool(name)))


def test_an_activation_that_rounds_in_steps_is_reported():
    class Swish(nn.Module):
        def forward(self, x):
            return x * x.sigmoid()

    assert "rounds at steps" in nk.patch(Mlp(Swish())).skipped[""]


def test_branches_and_arguments_are_kept():
    stock, patched, _ = twins(Branching().bfloat16())
    check_call(stock, patched, normal(36, WIDTH), skip=True, launches=0)
    stock, patched, _ = twins(Functional().bfloat16())
    check_call(stock, patched, x=normal(36, WIDTH), factor=3, launches=1)


def test_an_activation_that_changes_or_gains_a_hook_still_runs():
    stock, patched, _ = twins(Elementwise(nn.GELU()).bfloat16())
    x = normal(36, WIDTH)
    handles = [m.act.register_forward_hook(lambda _, args, y: -y) for m in (stock, patched)]
    check_call(stock, patched, x, launches=0)
    for handle in handles:
        handle.remove()
    check_call(stock, patched, x, launches=1)
    stock.act.approximate = patched.act.approximate = "tanh"
    check_call(stock, patched, x, launches=1)
    stock.act = patched.act = nn.ReLU()
    check_call(stock, patched, x, launches=0)
    del stock.act, patched.act
    stock.act = patched.act = torch.tanh
    check_call(stock, patched, x, launches=0)


def test_source_that_is_stale_or_missing_is_not_used(tmp_path):
    text = (
        "from torch import nn\n"
        "class Glu(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return self.act(x) * (x + 1)\n"
    )

    def load(name, edit):
        path = tmp_path / f"{name}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        edit(path)
        glu = module.Glu()
        glu.act = nn.SiLU()
        return glu

    assert nk.patch(load("fresh", lambda path: None)).patched
    for name, edit in [
        ("stale", lambda path: path.write_text(text.replace("x + 1", "x + 2"))),
        ("missing", lambda path: path.unlink()),
    ]:
        report = nk.patch(load(name, edit))
        assert not report.patched and "source" in report.skipped[""]


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_fuses_modulation(kind, device):
    norm = kind(WIDTH, eps=1e-6, elementwise_affine=False)
    stock, patched, report = twins(Modulated(norm).to(device))
    assert report.patched[""] == "fused norm(x) * (1 + scale) + shift"
    x, condition = normal(2, 18, WIDTH, device=device), normal(2, WIDTH, device=device)
    assert_same_gradients(patched, stock, x.float(), condition.float())
    with torch.autocast(device.type, torch.bfloat16):
        check_call(stock, patched, x.float(), condition, launches=1)
    stock.bfloat16(), patched.bfloat16()
    for view in (x, transposed(x), x[:, 1:], x[:1]):
        check_call(stock, patched, view, condition, launches=1)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        patched(x, condition)
    assert not {"aten::mul", "aten::add"} & {e.name for e in profile.events() if not e.cpu_parent}


def test_a_hook_on_the_modulated_norm_sees_its_own_result():
    stock, patched, _ = twins(Modulated().bfloat16())
    for module in (stock, patched):
        module.norm.register_forward_hook(lambda _, args, y: -y)
    check_call(stock, patched, normal(2, 18, WIDTH), normal(2, WIDTH), launches=2)


def test_a_norm_with_a_weight_is_modulated_in_the_same_launch(device):
    stock, patched, _ = twins(Modulated(Scaled()).to(device))
    x, condition = normal(2, 18, WIDTH, device=device), normal(2, WIDTH, device=device)
    assert_same_gradients(patched, stock, x.float(), condition.float())
    check_call(stock.bfloat16(), patched.bfloat16(), x, condition, launches=1)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AdaLayerNorm", (WIDTH,)),
        ("AdaLayerNormZero", (WIDTH,)),
        ("AdaLayerNormZeroSingle", (WIDTH,)),
        ("AdaLayerNormContinuous", (WIDTH, WIDTH, False)),
        ("LuminaLayerNormContinuous", (WIDTH, WIDTH, False, 1e-5, True, "layer_norm", WIDTH)),
        ("CogView3PlusAdaLayerNormZeroTextImage", (WIDTH, WIDTH)),
        ("CogVideoXLayerNormZero", (WIDTH, WIDTH, False)),
    ],
)
def test_diffusers_adaptive_norms_are_fused(name, arguments):
    """The census compares their results."""
    classes = pytest.importorskip("diffusers.models.normalization")
    assert nk.patch(getattr(classes, name)(*arguments)).patched[""].startswith("fused norm")
