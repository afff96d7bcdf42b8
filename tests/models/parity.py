"""Checks that `patch` changes none of a tiny model's answers, and that its kernels do run."""

import copy
import traceback
from contextlib import ExitStack
from fnmatch import fnmatch
from typing import NamedTuple

import pytest
import torch

import normkern as nk

from .compare import Launches, normal, relative_error

DRAWS = 24


class Step(NamedTuple):
    outputs: list
    gradients: dict  # By the parameter's name. A pipeline has none.

    def vectors(self):
        return [_flat(part) for part in (self.outputs, self.gradients.values()) if part]

    def kinds(self):
        tensors = (*enumerate(self.outputs), *self.gradients.items())
        return {key: (x.dtype, x.shape) for key, x in tensors}


class _Launchers(Launches):
    """Notes in which module's own forward each launch is. Hooks would keep norms from fusing."""

    def __init__(self):
        super().__init__()
        self.modules = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        before, result = self.total, super().__torch_function__(func, types, args, kwargs)
        if self.total > before and not _is_a_lone_norm(func, args):
            frames = (frame for frame, _ in traceback.walk_stack(None))
            call = next(frame for frame in frames if frame.f_code.co_name == "_call_impl")
            self.modules.add(call.f_locals["self"])
        return result


def _is_a_lone_norm(operator, args):
    """A block launches that for a norm which it had hoped to fuse. It has the norm's own weight."""
    is_norm = operator.name().endswith(("::rmsnorm", "::layernorm"))
    return is_norm and (args[1] is None or isinstance(args[1], torch.nn.Parameter))


class Twins:
    """A stock and a patched copy of a `Tiny`'s model."""

    def __init__(self, tiny, device):
        self.tiny, self.device = tiny, device
        self.stock, self.patched = (copy.deepcopy(tiny.model).to(device) for _ in range(2))
        self.report = nk.patch(self.patched)

    def check_answers(self, in_fp32=True, in_bf16=True):
        """Outputs and gradients in fp32, and then in bf16, which the models are left in."""
        exact = self._stock_step()
        if in_fp32:
            assert_close_in_fp32(self._step(self.patched), exact)
        if in_bf16:
            self.tiny.to_bf16(self.stock)
            self.tiny.to_bf16(self.patched)
            theirs = self._stock_step()
            assert_as_accurate(self._step(self.patched), theirs, exact)
            self.check_roundings()

    @torch.no_grad()
    def check_kernels_run(self, unsuited="", unreached=""):
        """Every module that the report lists launches an operator, if the model calls it at all.

        The exceptions are globs. No kernel takes the calls of the `unsuited` modules, and the
        report has to say so. The `unreached` ones have their fusion in a branch that is not taken.
        """
        with _Launchers() as seen:
            self.tiny.run(self.patched)
        assert self.report.patched and seen.total
        self.launchers = {name for name, m in self.patched.named_modules() if m in seen.modules}
        self.fallbacks = self.report.fallbacks  # Before the hooks below add their own.
        idle = {
            name: self.fallbacks.get(name, "the report does not say why")
            for name in self._idle_modules()
            if not _matches(name, unreached)
            and not (_matches(name, unsuited) and name in self.fallbacks)
        }
        assert not idle, f"reported as patched, but ran no operator: {idle}"

    def _step(self, model):
        """Forward and backward, under a loss that weighs every value differently."""
        outputs = self.tiny.run(model)
        assert outputs
        loss = sum((y.float() * normal(*y.shape, device=y.device, seed=3)).sum() for y in outputs)
        if loss.requires_grad:
            loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        model.zero_grad()
        return Step([y.detach() for y in outputs], gradients)

    def _stock_step(self):
        """On a GPU, a stock model may ask for a kernel that the device lacks.

        On the CPU a failure stays one, or a broken builder would only skip its tests.
        """
        try:
            return self._step(self.stock)
        except Exception as error:
            if self.device.type == "cpu":
                raise
            pytest.skip(f"the stock model fails on this GPU: {error!r}")

    @torch.no_grad()
    def check_roundings(self):
        """For some inputs, the two 16-bit models must agree bit for bit.

        Another order of a sum flips about one rounding in 100,000, which then spreads through the
        model, so it spoils only some draws. A missing or extra rounding spoils every one.
        """
        best = 0.0
        for seed in range(DRAWS):
            ours, theirs = (_flat(self.tiny.run(m, seed)) for m in (self.patched, self.stock))
            equal = ours.bfloat16() == theirs.bfloat16()
            if equal.all():
                return
            best = max(best, equal.float().mean().item())
        raise AssertionError(f"other roundings: at best {best:.2%} of the values are equal")

    def _idle_modules(self):
        before, launched = {}, {}
        with Launches() as seen, ExitStack() as hooks:
            for name in self.report.patched:

                def enter(*_, name=name):
                    before[name] = seen.total

                def leave(*_, name=name):
                    launched[name] = launched.get(name, False) or seen.total > before[name]

                module = self.patched.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            self.tiny.run(self.patched)
        return [name for name in launched if not launched[name]]


def assert_close_in_fp32(actual, expected):
    assert actual.kinds() == expected.kinds()
    for ours, theirs in zip(actual.vectors(), expected.vectors()):
        assert relative_error(ours, theirs) < 2e-5
    # A norm's weight is a small part of the whole, so each gradient is also judged by itself.
    # Some, like that of the keys' bias, are zero but for rounding, hence the second term.
    noise = 1e-6 * expected.vectors()[-1].norm()
    wrong = [
        name
        for name, theirs in expected.gradients.items()
        if not torch.dist(actual.gradients[name], theirs) <= 1e-4 * theirs.norm() + noise
    ]
    assert not wrong, f"wrong gradients: {wrong}"


def assert_as_accurate(actual, stock, exact):
    assert actual.kinds() == stock.kinds()
    for ours, theirs, truth in zip(actual.vectors(), stock.vectors(), exact.vectors()):
        assert relative_error(ours, truth) < 2 * relative_error(theirs, truth)


def _matches(name, globs):
    return any(fnmatch(name, glob) for glob in globs.split())


def _flat(tensors):
    return torch.cat([x.flatten() for x in tensors]).float()
