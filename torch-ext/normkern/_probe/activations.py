"""Finds which of the kernels' activations a function, module or method computes, if any."""

from __future__ import annotations

from functools import partial
from types import MethodType
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._dispatch import checks
from ..ops.activation import formulas
from ..ops.activation.options import ACTIVATIONS, Gating
from .hooks import is_bare
from .isolation import MaybeDtype, Skip, Unrelated, autocast_to, can_probe, isolated
from .samples import ENOUGH, Sampler, agreement
from .sandbox import Sandbox
from .standin import StandIn
from .verdicts import Verdicts

_UNKNOWN = "its activation is not SiLU or GELU"


class Activation:
    """`standin` is that of its module, unless it is one of PyTorch's functions."""

    def __init__(
        self, name: str, run_stock: Callable[[Tensor], Tensor], standin: StandIn | None = None
    ) -> None:
        self.name, self._run_stock, self.standin = name, run_stock, standin
        self.packed = Gating(name).pack()
        self._keeps_dtype: dict[tuple[Any, ...], bool] = {}

    def __call__(self, x: Tensor) -> Tensor:
        return self._run_stock(x)

    def with_keyword(self, approximate: Any) -> Activation | None:
        """What `F.gelu` computes with that argument. No other activation takes it."""
        is_known = self is _OF_GELU["none"] and approximate in ("none", "tanh")
        return _OF_GELU[approximate] if is_known else None

    def keeps_dtype(self, device: torch.device, autocast: MaybeDtype, dtype: torch.dtype) -> bool:
        """Autocast widens some of the steps from which an activation can be written."""

        def probe() -> bool:
            with autocast_to(device, autocast):
                return self(torch.ones(2, 8, dtype=dtype, device=device)).dtype == dtype

        key = (device, autocast, dtype)
        if key not in self._keeps_dtype and can_probe(device):
            self._keeps_dtype[key] = isolated(probe) is True
        return self._keeps_dtype.get(key, False)


_SILU, _GELU = F.silu, F.gelu
_OF_SILU = Activation("silu", F.silu)
_OF_GELU = {
    "none": Activation("gelu", F.gelu),
    "tanh": Activation("gelu_tanh", partial(F.gelu, approximate="tanh")),
}


def activation_of(callee: Any) -> Activation | Skip:
    """What `callee(x)` computes."""
    if callee is _GELU:
        return _OF_GELU["none"]
    if callee is _SILU:
        return _OF_SILU
    if isinstance(callee, nn.Module):
        return _of_method(callee) if is_bare(callee) else Skip("its activation has hooks")
    owner = callee.__self__ if type(callee) is MethodType else None
    if isinstance(owner, nn.Module) and callee.__func__ is getattr(type(owner), callee.__name__, 0):
        return _of_method(owner, callee.__name__)
    return Unrelated(_UNKNOWN)


def _recognise(standin: StandIn) -> Activation:
    name = next((name for name in ACTIVATIONS if _computes(standin, name, torch.float32)), None)
    if name is None:
        raise Unrelated(_UNKNOWN)
    if not all(_computes(standin, name, dtype) for dtype in checks.FLOATS):
        raise Skip("its activation rounds at steps where the kernels do not")
    return Activation(name, lambda x: standin.run(Sandbox(0), {}, x), standin)


_of_method = Verdicts(_recognise)


def _computes(standin: StandIn, name: str, dtype: torch.dtype) -> bool:
    # In GELU's far tail, the last of 16 bits depends on the CPU's erf.
    largest = 30.0 if dtype == torch.float32 else 1.0
    x = Sampler().rows((2, 4), (256,), (1.0, 0.1, 0.5, largest)).to(dtype)
    expected = formulas.act_and_mul(x, torch.ones_like(x), Gating(name))
    with torch.enable_grad():
        results = [
            standin.run(Sandbox(0), {}, x.clone().requires_grad_(), training=training)
            for training in (False, True)
        ]
    enough = 1.0 if dtype == torch.float32 else ENOUGH
    return all(y.dtype == dtype and agreement(y, expected) >= enough for y in results)
