"""A patched model follows whatever changes afterwards: in a module, its class or its globals."""

import contextvars
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from . import expressions
from .compare import Launches, assert_same, normal, twins
from .expressions import ROWS, Parts
from .specimens import WIDTH, rms


def classes():
    """New ones for each test, which changes them."""

    class Base(nn.Module):
        eps = 1e-6

        def statistics(self, x):
            return rms(x, self.eps)

    class Norm(Base):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(WIDTH))
            self.finish = lambda y: y

        def forward(self, x):
            return self.finish(self.weight * self.statistics(x).to(x.dtype))

    class Activation(nn.Module):
        def __init__(self):
            super().__init__()
            self.function = F.silu

        def forward(self, x):
            return self.function(x)

    class Block(Parts):
        def __init__(self):
            super().__init__()
            self.norm, self.act = Norm(), Activation()

        def gated(self, y, up):
            return self.act(y) * up

        def forward(self, a, b):
            return self.gated(self.norm(a + b), b)

    return Base, Block


def tripled(self, x):
    return 3 * x


CHANGES = {
    "a function attribute of the norm": lambda m, _: setattr(m.norm, "finish", torch.neg),
    "a function attribute of the activation": lambda m, _: setattr(m.act, "function", F.gelu),
    "eps in the instance": lambda m, _: setattr(m.norm, "eps", 0.5),
    "eps as a tensor": lambda m, _: setattr(m.norm, "eps", torch.tensor(0.5)),
    "eps in the class": lambda m, _: setattr(type(m.norm), "eps", 0.5),
    "eps in the base class": lambda _, base: setattr(base, "eps", 0.5),
    "eps as a property": lambda m, _: setattr(type(m.norm), "eps", property(lambda _: 0.5)),
    "a method in the instance": lambda m, _: setattr(m.norm, "statistics", torch.tanh),
    "a method in the base class": lambda _, base: setattr(base, "statistics", tripled),
    "the norm's forward in its class": lambda m, _: setattr(type(m.norm), "forward", tripled),
    "the norm's forward in the instance": lambda m, _: setattr(m.norm, "forward", torch.tanh),
    "the norm's class": lambda m, _: setattr(m.norm, "__class__", nn.Tanh),
    "the norm": lambda m, _: setattr(m, "norm", nn.Tanh()),
    "the activation's forward": lambda m, _: setattr(type(m.act), "forward", tripled),
    "the block's helper in its class": lambda m, _: setattr(type(m), "gated", lambda _, y, up: y),
    "the block's helper in the instance": lambda m, _: setattr(m, "gated", torch.sub),
    "the block's forward": lambda m, _: setattr(type(m), "forward", lambda _, a, b: a - b),
    "a hook before the norm": lambda m, _: m.norm.register_forward_pre_hook(lambda _, x: -x[0]),
}


def check_change(stock, patched, inputs, change):
    before = stock(*inputs)
    with Launches() as seen:
        assert_same(patched(*inputs), before)
    assert seen.total
    change()
    expected = stock(*inputs)
    assert not torch.equal(expected, before)
    for _ in range(2):
        assert_same(patched(*inputs), expected)


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_module_or_its_class(name, device):
    base, block = classes()
    stock, patched, _ = twins(block().to(device, torch.bfloat16))
    inputs = [normal(*ROWS, device=device, seed=seed) for seed in (0, 1)]
    check_change(
        stock, patched, inputs, lambda: [CHANGES[name](model, base) for model in (stock, patched)]
    )


@pytest.mark.parametrize(
    ("cls", "target", "value"),
    [
        (expressions.PreNorm, f"{__package__}.specimens.rms", lambda x, _: x),
        (expressions.PreNorm, f"{__package__}.specimens.rms.__code__", (lambda x, _: x).__code__),
        (expressions.PostNorm, "torch.nn.functional.layer_norm", lambda x, *_: x),
        (expressions.Gate, "torch.nn.functional.silu", lambda x, inplace=False: x),
        (expressions.NormThenRotation, f"{expressions.__name__}.apply_rotary", torch.addcmul),
    ],
    ids=["a helper", "a helper's code", "layer_norm", "silu", "the rotation"],
)
@torch.no_grad()
def test_a_global(cls, target, value, device, monkeypatch):
    case = next(case for case in expressions.CASES if case.cls is cls)
    stock, patched, _ = twins(cls().to(device, torch.bfloat16))
    inputs = case.inputs(device, torch.bfloat16)
    check_change(stock, patched, inputs, lambda: monkeypatch.setattr(target, value))


class Processor:
    def __call__(self, attn, a, b, factor=1):
        return self.finish(attn, a + b) * factor

    def finish(self, attn, total):
        return attn.norm(total)


class Processed(Parts):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, a, b, sign=1):
        return self.processor(self, a, b) * sign


@pytest.mark.parametrize(
    ("function", "part", "value"),
    [
        (Processor.__call__, "__code__", (lambda self, attn, a, b, factor: a - b).__code__),
        (Processor.__call__, "__defaults__", (3,)),
        (Processor.finish, "__code__", (lambda self, attn, total: total).__code__),
        (Processed.forward, "__code__", (lambda self, a, b, sign: a - b).__code__),
        (Processed.forward, "__defaults__", (-1,)),
    ],
)
@torch.no_grad()
def test_a_function_that_is_reloaded_in_place(function, part, value, device, monkeypatch):
    stock, patched, _ = twins(Processed().to(device, torch.bfloat16))
    inputs = [normal(*ROWS, device=device, seed=seed) for seed in (0, 1)]
    check_change(stock, patched, inputs, lambda: monkeypatch.setattr(function, part, value))


def a_namespace():
    settings = SimpleNamespace(eps=1e-6)
    return lambda x: rms(x, settings.eps), lambda eps: setattr(settings, "eps", eps)


def a_dictionary():
    settings = {"eps": 1e-6}
    return lambda x: rms(x, settings["eps"]), lambda eps: settings.update(eps=eps)


def a_key_that_is_absent_at_first():
    settings = {}
    return lambda x: rms(x, settings.get("eps", 1e-6)), lambda eps: settings.update(eps=eps)


def a_default_in_the_class():
    settings = type("Settings", (), {"eps": 1e-6})()
    return lambda x: rms(x, settings.eps), lambda eps: setattr(settings, "eps", eps)


def a_getter():
    """As Megatron's `get_args` is."""
    settings = SimpleNamespace(eps=1e-6)

    def get_settings():
        return settings

    return lambda x: rms(x, get_settings().eps), lambda eps: setattr(settings, "eps", eps)


def a_context_variable():
    setting = contextvars.ContextVar("eps", default=1e-6)
    return lambda x: rms(x, setting.get()), setting.set


def a_thread_local():
    settings = threading.local()
    return lambda x: rms(x, getattr(settings, "eps", 1e-6)), lambda e: setattr(settings, "eps", e)


@pytest.mark.parametrize(
    "make",
    [
        a_namespace,
        a_dictionary,
        a_key_that_is_absent_at_first,
        a_default_in_the_class,
        a_getter,
        a_context_variable,
        a_thread_local,
    ],
)
def test_a_setting_outside_the_model(make, device):
    normalise, set_eps = make()

    class Norm(nn.Module):
        def forward(self, x):
            return normalise(x)

    stock, patched, _ = twins(Norm())
    x = normal(*ROWS, device=device, dtype=torch.float32)
    before = patched(x)
    set_eps(0.5)
    assert not torch.allclose(stock(x), before)
    assert_same(patched(x), stock(x))
