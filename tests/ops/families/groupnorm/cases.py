"""The calls of the norms over channels."""

from __future__ import annotations

import dataclasses
import math

import torch

import normkern as nk
from normkern.ops.groupnorm import biased
from ops.reference import formulas
from ops.support.backward import both_ways, training_step
from ops.support.case import OpCase, OpFamily, Promise
from ops.support.placement import place
from ops.support.shapes import Shape, Shapes
from ops.support.tensors import BF16, randn

from .bounds import assert_near_reference, incoming_like
from .layouts import FIRST, IMAGE_LAYOUTS, LAST, ImageLayout

# The layout chooses the kernels, and with them the order of the sums and the number of launches.
# So this family's own tests check those, with bounds for each element in place of equal bits.
# `torch.fx.symbolic_trace` does not take these ops.
_EXEMPTIONS = (
    Promise.ACCURATE_AS_EAGER
    | Promise.SAME_BITS_IN_ANY_LAYOUT
    | Promise.SAME_STRIDES_IN_ANY_LAYOUT
    | Promise.ONE_LAUNCH
    | Promise.ONE_BACKWARD_LAUNCH
    | Promise.SYMBOLIC_TRACE
)


@dataclasses.dataclass(frozen=True)
class ImageCase(OpCase):
    """`groupnorm` if it has groups, and otherwise `channel_rmsnorm`."""

    shape: Shape  # It chooses the kernels, so each case has its own.
    groups: int | None = None
    memory: ImageLayout = FIRST
    dtype: torch.dtype = BF16
    activation: str | None = "silu"
    parameters: tuple[str, ...] = ("weight", "bias")
    parameter_dtype: torch.dtype | None = None
    options: tuple[tuple[str, object], ...] = ()

    formula = staticmethod(formulas.over_channels)
    layouts = IMAGE_LAYOUTS
    row_dim = 1
    refusal = "^{name} "

    @property
    def op(self):
        return nk.groupnorm if self.groups else nk.channel_rmsnorm

    @property
    def exemptions(self):
        # `groupnorm` also saves the moments of each group.
        return _EXEMPTIONS | (Promise.SAVES_ONLY_ARGUMENTS if self.groups else Promise.NONE)

    @property
    def shapes(self):
        own, channels = self.shape, self.shape[1]
        return Shapes(
            small=own,
            several_blocks=own,
            fetched_ahead=(2**24 // math.prod(own[1:]) + 1, *own[1:]),
            traced=((2, channels, 3, 64), (5, channels, 7, 9)),
            routes=[(2, channels, 4, 6)],
            launches=[own],
            wide=[own],
            empty=[(0, channels), (0, channels, 4, 4), (2, channels, 0, 4)],
            strided=[(2, channels, 3, 4, 5)],
            awkward=[own],
            batched=[(1, channels, 4, 6)],
            isolated=[(1, *own[1:])],
        )

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, shape, device, mean=0.0, spread=1.0):
        """Each channel of each sample has a mean of its own, so that a wrong group shows."""
        centers = torch.randn(*shape[:2], *[1] * (len(shape) - 2))
        x = (torch.randn(shape) + centers) * spread + mean
        dtype = self.parameter_dtype or self.dtype
        return {
            "input": place(x.to(self.dtype).to(device), self.memory),
            **{n: place(randn(shape[1:2], dtype, device, 1.0, 0.5)) for n in self.parameters},
            **({"num_groups": self.groups} if self.groups else {}),
            "activation": self.activation,
            "eps": 1e-5,
            **dict(self.options),
        }

    def example(self, device, mean=0.0, spread=1.0):
        """The arguments for the case's own shape."""
        return self.arguments(self.shape, device, mean, spread)

    def row_operands(self):
        return ["input"]

    def shares_parameters(self):
        return False

    def stable_gradients(self):
        # PyTorch's own ops find the gradients of `channel_rmsnorm`.
        return ["input", *self.parameters] if self.groups else []

    def targets(self):
        return ["buffer", "input"]

    def assert_within_bounds(self, arguments, names=None, where=""):
        __tracebackhide__ = True
        incoming = incoming_like(arguments["input"])
        found = both_ways(self.op, arguments, names, {"out": incoming})
        assert_near_reference(found, arguments, incoming, where)


WAN = (("eps_on", "length"), ("eps", 1e-12), ("rounding", "narrow"))

FORMS = {
    "once": (),
    "stepwise": (("rounding", "stepwise"),),
    "length-once": WAN[:2],
    "length-stepwise": (*WAN[:2], ("rounding", "stepwise")),
    "length-narrow": WAN,
}
# On both sides of each change in how many pixels a block takes, and of the most that it can hold.
CHANNELS = (1, 2, 8, 13, 16, 17, 64, 72, 96, 192, 256, 257, 384, 1024, 1025, 2048, 2056, 4096, 4097)
# Between them these launch every kind of kernel.
IMAGE_KINDS = {
    "groups-as-rows": ImageCase((3, 16, 2, 4, 6), 4),
    "groups-in-tiles": ImageCase((3, 8, 3, 40, 72), 2),
    "groups-channels-last": ImageCase((3, 24, 3, 20, 14), 4, LAST),
    "channels-as-columns": ImageCase((3, 24, 3, 8, 14)),
    "channels-as-rows": ImageCase((3, 24, 3, 8, 14), memory=LAST, options=WAN),
}


def _call_other_operators(device):
    arguments = ImageCase((2, 8, 3, 4), 2, LAST).example(device)
    nk.groupnorm(**arguments, out=training_step(nk.groupnorm, arguments)["out"])
    x, weight, bias = (arguments[name] for name in ("input", "weight", "bias"))
    biased.biased_groupnorm(x, weight, bias, 2, 1e-5, 0, bias, weight[None])
    biased.biased_add(x, bias, x.clone(), weight)


FAMILY = OpFamily(
    ops={
        "groupnorm": IMAGE_KINDS["groups-as-rows"],
        "channel_rmsnorm": IMAGE_KINDS["channels-as-columns"].but(options=WAN),
    },
    kernels={name: case for name, case in IMAGE_KINDS.items() if name != "groups-as-rows"},
    call_other_operators=_call_other_operators,
)
