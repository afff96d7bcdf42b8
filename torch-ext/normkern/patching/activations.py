"""Finds which of the kernels' activations a module computes, if any."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from .._operators import checks
from .._options import ACTIVATIONS
from .._reference import activations as reference
from .report import Skip, Unrelated
from .samples import ENOUGH, Sampler, agreement
from .sandbox import host_generators_kept, isolated
from .standin import Settings, StandIn


class Activation(NamedTuple):
    name: str
    # The class or function that computes it, while a module's attributes have these values.
    source: object
    settings: Settings = ()


FUNCTIONS = (Activation("silu", nn.functional.silu), Activation("gelu", nn.functional.gelu))


def of_function(value: object) -> Activation | None:
    return next((known for known in FUNCTIONS if known.source is value), None)


def recognise_activation(module: nn.Module, standin: StandIn) -> Activation:
    if standin.shapes or module._modules:
        raise Unrelated("it is not an activation")
    with isolated(), host_generators_kept(), torch.autocast("cpu", enabled=False):
        names = (name for name in ACTIVATIONS if _computes(standin, name, torch.float32))
        name = next(names, None)
        if name is None:
            raise Unrelated("it is not SiLU or GELU")
        if not all(_computes(standin, name, dtype) for dtype in checks.FLOATS):
            raise Skip("its activation rounds at steps where the kernels do not")
    return Activation(name, type(module), standin.settle())


def _computes(standin: StandIn, name: str, dtype: torch.dtype) -> bool:
    # In GELU's far tail, the last of 16 bits depends on the CPU's erf.
    largest = 30.0 if dtype == torch.float32 else 1.0
    x = Sampler().rows((2, 4), (256,), (1.0, 0.1, 0.5, largest)).to(dtype)
    expected = reference.act_and_mul(x, torch.ones_like(x), ACTIVATIONS[name])
    with torch.enable_grad():
        results = [
            standin({}, x.clone().requires_grad_(), row_rank=0, training=training)
            for training in (False, True)
        ]
    enough = 1.0 if dtype == torch.float32 else ENOUGH
    return all(y.dtype == dtype and agreement(y, expected) >= enough for y in results)
