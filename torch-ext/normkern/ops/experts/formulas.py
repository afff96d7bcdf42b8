"""The mixture and its gradients in PyTorch ops, one expert at a time. Both read the index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..activation import operators as activation
from ..activation.options import Packed
from .stacks import Stack


class Mixture(NamedTuple):
    """An operator's arguments. A slot is one token's choice of one expert."""

    input: Tensor
    choices: Tensor  # The argument `index`.
    routing_weights: Tensor
    gate_up: Stack
    down: Stack
    gating: Packed

    def slots_by_expert(self) -> Iterator[tuple[int, Tensor]]:
        experts, order = self.choices.flatten().sort(stable=True)
        chosen, counts = experts.unique_consecutive(return_counts=True)
        for expert, slots in zip(chosen.tolist(), order.split(counts.tolist())):
            if 0 <= expert < len(self.down.data):
                yield expert, slots

    def rows_for(self, slots: Tensor, rows: Tensor) -> Tensor:
        return rows[slots // self.choices.shape[1]]

    def new_slots(self, beside: Tensor) -> Tensor:
        return beside.new_zeros((self.choices.numel(), self.input.shape[1]), dtype=torch.float32)

    def sum_of(self, slots: Tensor) -> Tensor:
        total = self.input.new_zeros(self.input.shape, dtype=torch.float32)
        for slot in slots.view(*self.choices.shape, self.input.shape[1]).unbind(1):
            total = total + slot
        return total.to(self.input.dtype)


def mix(mixture: Mixture) -> Tensor:
    results = mixture.new_slots(mixture.input)
    for expert, slots in mixture.slots_by_expert():
        x = mixture.rows_for(slots, mixture.input)
        both = _project(
            x, mixture.gate_up.weight_of(expert, torch.float32), mixture.gate_up, expert
        )
        gated = activation.act_and_mul(both, None, *mixture.gating)
        y = _project(gated, mixture.down.weight_of(expert, torch.float32), mixture.down, expert)
        results[slots] = (y * mixture.routing_weights.flatten()[slots, None]).float()
    return mixture.sum_of(results)


def gradients(grad: Tensor, mixture: Mixture, wanted: list[bool]) -> list[Tensor | None]:
    """Those of `differentiable(mixture)`. It computes the forward pass again, and so saves none."""
    gate_up, down, dtype = mixture.gate_up, mixture.down, mixture.input.dtype
    # Under vmap, a tensor that is made from `grad` has room for its whole batch.
    of_slots = mixture.new_slots(grad)
    of_routing, of_first, of_first_bias, of_second, of_second_bias = (
        grad.new_zeros(tensor.shape, dtype=tensor.dtype)
        if tensor is not None and is_wanted
        else None
        for tensor, is_wanted in zip(differentiable(mixture)[1:], wanted[1:])
    )
    for expert, slots in mixture.slots_by_expert():
        first, second = gate_up.weight_of(expert, dtype), down.weight_of(expert, dtype)
        x, of_sum = mixture.rows_for(slots, mixture.input), mixture.rows_for(slots, grad)
        both = _project(x, first, gate_up, expert)
        gated = activation.act_and_mul(both, None, *mixture.gating)
        of_y = (of_sum * mixture.routing_weights.flatten()[slots, None]).to(dtype)
        of_both, _ = activation.backward(of_y @ second, both, None, *mixture.gating, True, False)
        of_slots[slots] = (of_both @ first).float()
        if of_routing is not None:
            y = _project(gated, second, down, expert)
            of_routing.view(-1)[slots] = (of_sum.float() * y).sum(1).to(of_routing.dtype)
        _store(of_first, of_first_bias, expert, of_both, x)
        _store(of_second, of_second_bias, expert, of_y, gated)
    of_input = mixture.sum_of(of_slots) if wanted[0] else None
    return [of_input, of_routing, of_first, of_first_bias, of_second, of_second_bias]


def differentiable(mixture: Mixture) -> list[Tensor | None]:
    input, _, routing_weights, gate_up, down, _ = mixture
    return [input, routing_weights, gate_up.data, gate_up.bias, down.data, down.bias]


def _project(x: Tensor, weight: Tensor, stack: Stack, expert: int) -> Tensor:
    """The product is rounded, and rounded again with its bias."""
    product = (x.to(weight.dtype) @ weight.contiguous().t()).to(x.dtype)
    return product if stack.bias is None else (product + stack.bias[expert]).to(x.dtype)


def _store(
    of_weight: Tensor | None, of_bias: Tensor | None, expert: int, grad: Tensor, x: Tensor
) -> None:
    if of_weight is not None:
        of_weight[expert] = grad.t() @ x
    if of_bias is not None:
        of_bias[expert] = grad.sum(0, dtype=torch.float32)
