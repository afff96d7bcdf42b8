"""Finds whether a module's forward is `routed_experts`, and with which weights and which gate.

The samples have as many experts as the module, but narrow ones, so its weights are never read.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.activation.options import Gating
from ..ops.experts.operators import routed_experts
from ..ops.experts.stacks import PLAIN
from . import gates, implementations
from .experts_sandbox import RoutingSandbox, TrustingSandbox
from .isolation import MaybeDtype, Skip, autocast_to, can_probe, isolated
from .samples import Sampler, agreement
from .sandbox import Raised
from .standin import Shape, StandIn, parameter_shapes
from .verdicts import Verdicts

_WIDTH, _INNER_WIDTH = 96, 32
_TOKENS = 48
_MOST_EXPERTS = 4096  # The samples hold 36 KiB for each.
# One flipped rounding in a gate moves many of a token's results, so this is less than for a norm.
# Another order of roundings reproduces three quarters of them at most.
_ENOUGH = 0.9


class Layout(NamedTuple):
    """The names of a module's tensors. Transposed weights are `[E, K, N]`."""

    gate_up: str
    down: str
    gate_up_bias: str | None
    down_bias: str | None
    is_transposed: bool

    @property
    def names(self) -> tuple[str | None, ...]:
        return self[:4]

    def shapes(self, experts: int, width: int, inner_width: int) -> dict[str, Shape]:
        step = -1 if self.is_transposed else 1
        shapes = {
            self.gate_up: (experts, *(2 * inner_width, width)[::step]),
            self.down: (experts, *(width, inner_width)[::step]),
            self.gate_up_bias: (experts, 2 * inner_width),
            self.down_bias: (experts, width),
        }
        return {name: shape for name, shape in shapes.items() if name is not None}

    def matrices(self, weight: Tensor) -> Tensor:
        """As `[E, N, K]`, or back."""
        return weight.transpose(1, 2) if self.is_transposed else weight


def layouts(shapes: Mapping[str, Shape]) -> Iterator[Layout]:
    """The ways in which tensors of those shapes could be the whole of a mixture."""
    stacks = [name for name, shape in shapes.items() if len(shape) == 3]
    others = [name for name in shapes if name not in stacks]
    if len(stacks) != 2 or len(others) > 2:
        return
    biases = list(dict.fromkeys(itertools.permutations([*others, None, None], 2)))
    for (gate_up, down), (first_bias, second_bias), is_transposed in itertools.product(
        itertools.permutations(stacks), biases, (False, True)
    ):
        layout = Layout(gate_up, down, first_bias, second_bias, is_transposed)
        experts, *sizes = shapes[down]
        if layout.shapes(experts, *sizes[:: -1 if is_transposed else 1]) == shapes:
            yield layout


def could_be_experts(module: nn.Module) -> bool:
    """Its name only decides whether a reader would look for it in a report."""
    shapes = parameter_shapes(module)
    is_named_so = "expert" in type(module).__name__.lower() and 3 in map(len, shapes.values())
    return is_named_so or any(layouts(shapes))


def in_order(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The arguments of a call, if it has those of `names` and no others. Otherwise None."""
    rest = names[len(args) :]
    if len(args) > len(names) or kwargs.keys() != set(rest):
        return None
    return *args, *(kwargs[name] for name in rest)


class ExpertsStandIn(StandIn):
    """It runs the function that the module's forward would choose now."""

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        super().__init__(module, method)
        self.chosen_for = implementations.chooser(type(module))
        self.function = self.chosen_for(module)
        self.read_shapes.update(self.shapes)  # The probe itself goes by them.

    def stands_for(self, module: nn.Module) -> bool:
        return super().stands_for(module) and self.chosen_for(module) is self.function

    def is_eager_by_choice(self) -> bool:
        """Whether its config could name a path that all of transformers' models share."""
        forward = self.cls.forward
        return implementations.is_shared(forward) and not implementations.is_shared(self.function)

    def _entry(self, instance: Any) -> Callable[..., Any]:
        self.dependencies.add(self.function)
        return MethodType(self.function, instance)


class _Sample(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]
    tensors: dict[str, Tensor]

    def to(self, device: torch.device, dtype: torch.dtype, of_routing: torch.dtype) -> _Sample:
        x, index, routing_weights = self.inputs
        inputs = x.to(device, dtype), index.to(device), routing_weights.to(device, of_routing)
        return _Sample(inputs, {name: t.to(device, dtype) for name, t in self.tensors.items()})


class KnownExperts:
    def __init__(self, standin: ExpertsStandIn, layout: Layout, gating: Gating) -> None:
        self.standin, self.layout, self.gating = standin, layout, gating
        self.usual_slots = _usual_slots(standin, layout)
        self._packed = gating.pack()
        self._agrees: dict[tuple[Any, ...], bool] = {}

    def argument_names(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.standin.cls.forward).parameters)[1:]

    def run(self, inputs: Any, gate_up: Tensor, down: Tensor, *biases: Tensor | None) -> Tensor:
        first = self.layout.matrices(gate_up), None, None, PLAIN, biases[0]
        second = self.layout.matrices(down), None, None, PLAIN, biases[1]
        return routed_experts(*inputs, *first, *second, *self._packed)

    def agrees(
        self,
        device: torch.device,
        autocast: MaybeDtype,
        dtype: torch.dtype,
        of_routing: torch.dtype,
        slots: int,
    ) -> bool | None:
        """Whether the op rounds as the module does in such a call. None if it cannot be asked."""

        def probe() -> bool:
            (sample,) = _samples(self.standin, self.layout, self.gating.limit, slots, ["spread"])
            sample = sample.to(device, dtype, of_routing)
            with autocast_to(device, autocast):
                expected = self.standin.run(TrustingSandbox(), sample.tensors, *sample.inputs)
            return self.agreement(sample, expected) >= _ENOUGH

        key = (device, autocast, dtype, of_routing, slots)
        if key not in self._agrees and can_probe(device):
            self._agrees[key] = isolated(probe) is True
        return self._agrees.get(key)

    def takes_batches(self) -> bool:
        """Whether the module also takes tokens in three dimensions, which the op does not."""

        def runs(flat_routing: bool) -> bool:
            (sample,) = _samples(self.standin, self.layout, None, self.usual_slots, ["crowded"])
            x, *routing = (each.unflatten(0, (2, -1)) for each in sample.inputs)
            inputs = x, *(sample.inputs[1:] if flat_routing else routing)
            self.standin.run(TrustingSandbox(), sample.tensors, *inputs)
            return True

        if implementations.is_shared(self.standin.cls.forward):
            return False
        return any(isolated(runs, flat) is True for flat in (True, False))

    def agreement(self, sample: _Sample, expected: Tensor) -> float:
        tensors: list[Any] = [name and sample.tensors[name] for name in self.layout.names]
        actual = self.run(sample.inputs, *tensors)
        if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
            return 0.0
        # The noise of a sum follows the size of its terms. A power of two changes no rounding.
        size = actual.abs().amax(1, keepdim=True).clamp(min=1).log2().ceil().exp2()
        return agreement(actual / size, expected / size) if expected.is_contiguous() else 0.0

    def __str__(self) -> str:
        return f"routed experts, {gates.describe(self.gating)}"


def _recognise(standin: Any) -> KnownExperts:
    implementations.require_pytorch(standin.function, standin.cls)
    if len(inspect.signature(standin.function).parameters) != 4:
        raise Skip("its forward does not take tokens, their experts and their weights alone")
    refusal = Skip("its parameters are not a stack for gate and up, one for down, and their biases")
    for layout in layouts(standin.shapes):
        try:
            return _with_layout(standin, layout)
        except Raised:  # Biases of one shape can be told apart only by trying.
            refusal = Skip("its forward does not take samples that are narrower than its weights")
    raise refusal


experts_of = Verdicts(_recognise, ExpertsStandIn)


def _with_layout(standin: ExpertsStandIn, layout: Layout) -> KnownExperts:
    experts = standin.shapes[layout.down][0]
    if not 0 < experts <= _MOST_EXPERTS:
        raise Skip(f"it does not have between 1 and {_MOST_EXPERTS} experts")
    sandbox, slots = RoutingSandbox(experts), _usual_slots(standin, layout)
    (first,) = _samples(standin, layout, None, slots, ["single"])
    standin.run(sandbox, first.tensors, *first.inputs)
    limit = max(sandbox.limits, default=None)
    *samples, absent = _samples(
        standin, layout, limit, slots, ["single", "crowded", "spread", "absent"]
    )
    calls = [(x, standin.run_in_both_modes(sandbox, x.tensors, *x.inputs)) for x in samples]
    if not implementations.is_shared(standin.function):
        # An index past the last expert may be an error, but the op gives it no other meaning.
        with suppress(Raised):
            calls.append((absent, standin.run(sandbox, absent.tensors, *absent.inputs)))
    if len(sandbox.limits) > 1 or limit == 0:
        raise Skip("its gate has limits that the kernels lack")
    for gating in gates.candidates(standin, limit):
        known = KnownExperts(standin, layout, gating)
        if all(known.agreement(*call) == 1 for call in calls):
            return known
    raise Skip("its experts are not gated MLPs of a kind that the kernels have")


def _usual_slots(standin: StandIn, layout: Layout) -> int:
    """The experts of each token, where no call has told. Three show the order of a sum."""
    return min(3, standin.shapes[layout.down][0])


def _samples(
    standin: StandIn, layout: Layout, limit: float | None, slots: int, kinds: list[str]
) -> list[_Sample]:
    """They share their weights."""
    sampler, experts = Sampler(), standin.shapes[layout.down][0]

    def draw(*shape: int) -> Tensor:
        """With so few bits, the first product's sums are exact in any order."""
        return (sampler.normal(shape) * 16).round() / 16

    shapes = layout.shapes(experts, _WIDTH, _INNER_WIDTH)
    tensors = {name: draw(*shape) / 8 for name, shape in shapes.items()}
    beyond_limit = 2.0 ** int(limit or 1).bit_length()
    order = sampler.normal([experts]).argsort()
    # The token's first place in that order. Those of "spread" reach every expert.
    starts = {
        "single": torch.zeros(1),
        "crowded": torch.zeros(_TOKENS),
        "spread": torch.arange(max(_TOKENS, experts // slots + 1)) * slots,
        "absent": torch.arange(2),
    }
    samples = []
    for kind in kinds:
        index = order[(starts[kind].long()[:, None] + torch.arange(slots)) % experts]
        if kind == "absent":
            index[0, 0] = experts
        x = draw(len(index), _WIDTH)
        x[1::4] *= beyond_limit
        samples.append(_Sample((x, index, sampler.normal(index.shape)), tensors))
    return samples
