"""Asserts that a bad call raises a ValueError on each of its routes, and writes nothing."""

from __future__ import annotations

import re

import pytest
import torch

import normkern as nk

from .backward import with_leaves
from .case import OpCase, distinct
from .compare import bits, named
from .tensors import map_tensors


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def assert_raises_untouched(op, arguments, pattern, why="", frozen=()):
    """A call that needs a gradient takes another route. The arguments in `frozen` never do."""
    __tracebackhide__ = True
    tensors = {name: value for name, value in arguments.items() if is_dense(value)}
    floats = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    parameters = [name for name in floats if name in ("weight", "up")]
    # A leaf cannot be overwritten, and that error might come first.
    written = ("input", "residual") if arguments.get("inplace") else ("out",)
    others = [name for name in floats if name not in (*written, *frozen)]

    if isinstance(arguments.get("out"), nk.Quantized):
        tensors.update({f"out.{name}": t for name, t in named(arguments["out"]).items()})
    watched = {name: bits(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
    originals = map_tensors(torch.clone, watched)
    for leaves in distinct([], parameters, others):
        try:
            op(**with_leaves(arguments, leaves))
        except ValueError as error:
            assert re.search(pattern, str(error)), f"{why}: '{error}' does not match {pattern}"
        else:
            pytest.fail(f"{why}: accepted, and not refused with {pattern}")
    for name, original in originals.items():
        assert torch.equal(watched[name], original), f"{why}: {name} was written"


def assert_refused(name, op, arguments, why=""):
    """For a call exactly as it is given."""
    __tracebackhide__ = True
    assert_raises_untouched(op, arguments, OpCase.refusal.format(name=name), why)


class GoodCall:
    """A valid call of a case, which a test spoils in one way after another."""

    def __init__(self, case, shape, device):
        self.case, self.arguments = case, case.arguments(shape, device)
        self.forms = [self.arguments]
        if case.formula and "buffer" in case.targets():
            self.out = torch.zeros_like(case.op(**self.arguments))
            self.forms.append({**self.arguments, "out": self.out})

    def assert_refuses(self, name, why="", /, **bad):
        """With a new result and with a given one, the error names `name`."""
        __tracebackhide__ = True
        pattern = self.case.refusal.format(name=name)
        for form in self.forms[:1] if "out" in bad else self.forms:
            spoilt = {**form, **bad}
            assert_raises_untouched(self.case.op, spoilt, pattern, why or name, frozen=bad)

    def assert_refuses_options(self, options):
        """`options` has a list of bad values for each name."""
        __tracebackhide__ = True
        for name, values in options.items():
            for value in values:
                self.assert_refuses(name, f"{name}={value!r}", **{name: value})


def another_device(device):
    return torch.device("cpu" if device.type == "cuda" else "meta")
