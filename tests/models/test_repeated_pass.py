"""A checkpoint's repeated pass saves what its first one saved, whatever hooks come or go."""

import gc
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from normkern._probe import checkpoints

from . import zoo
from .compare import Launches, normal, relative_error, twins
from .specimens import WIDTH, Modulated, PreNorm


class Adapted(PreNorm):
    """Its gate waits for a layer that is no plain Linear."""

    def __init__(self):
        super().__init__()
        self.mlp.b = nn.Sequential(self.mlp.b)


class Conditioned(Modulated):
    def forward(self, x):
        scale, shift = self.linear(x[:, 0]).chunk(2, dim=1)
        return self.norm(x) * (1 + scale[:, None]) + shift[:, None]


def swiglu():
    return pytest.importorskip("diffusers.models.activations").SwiGLU(WIDTH, WIDTH)


def hooks_on(choose):
    @contextmanager
    def around(model):
        kept = []
        chosen = [m for m in model.modules() if choose(m)]
        handles = [m.register_forward_hook(lambda _, x, y: kept.append(y)) for m in chosen]
        yield
        for handle in handles:
            handle.remove()

    return around


OBSERVERS = {
    "FlopCounterMode": lambda _: FlopCounterMode(display=False),
    "hooks on everything": hooks_on(lambda _: True),
    "hooks on the layers": hooks_on(lambda m: isinstance(m, nn.Linear)),
    "hooks on the others": hooks_on(lambda m: not isinstance(m, nn.Linear)),
}
each_observer = pytest.mark.parametrize("observer", OBSERVERS)
each_pass = pytest.mark.parametrize("observed", ["first", "repeated", "both"])


def gradients(model, run, observer, observed):
    def around(name):
        return OBSERVERS[observer](model) if observed in (name, "both") else nullcontext()

    with around("first"):
        y = run(model)
    with around("repeated"):
        (y * normal(*y.shape, device=y.device, dtype=y.dtype, seed=7)).sum().backward()
    found = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return found


def check(stock, patched, run, observer, observed):
    expected = gradients(stock, run, observer, "neither")
    for passes in ("neither", observed, observed):
        assert relative_error(gradients(patched, run, observer, passes), expected) < 2e-5
    gc.collect()
    assert not checkpoints.obstacles


@each_pass
@each_observer
@pytest.mark.parametrize("build", [PreNorm, Adapted, Conditioned, swiglu])
def test_a_block(build, observer, observed, device):
    stock, patched, _ = twins(nn.Sequential(build(), build()).to(device))
    x = normal(2, 9, WIDTH, device=device, dtype=torch.float32).requires_grad_()

    def run(model):
        return checkpoint(model, x, use_reentrant=False)

    check(stock, patched, run, observer, observed)
    with Launches() as seen:
        run(patched)
    assert seen.total == 2 * {PreNorm: 3, Adapted: 3}.get(build, 1)


@each_pass
@each_observer
def test_a_language_model(observer, observed, device):
    stock, patched, _ = twins(zoo.qwen3().to(device).train())
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    check(stock, patched, zoo.run_text, observer, observed)


class Kept(Adapted):
    """Its gate cannot wait if the caller keeps the activation's input."""

    def forward(self, x, kept):
        gate = self.mlp.a(x)
        kept += [gate] * len(kept)
        activated = nn.functional.silu(gate)
        del gate
        return activated * self.mlp.b(x)


def test_a_module_that_is_fused_in_only_the_first_of_two_calls(device):
    stock, patched, _ = twins(Kept().to(device))
    x = normal(2, 9, WIDTH, device=device, dtype=torch.float32).requires_grad_()

    def run(model):
        return checkpoint(lambda: model(x, []) + model(x, [None]), use_reentrant=False)

    check(stock, patched, run, "FlopCounterMode", "neither")
    with Launches() as seen:
        run(patched)
    assert seen.counts == {"act_and_mul": 1}
