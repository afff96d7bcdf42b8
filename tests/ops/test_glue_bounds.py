"""The bounds of rotations, gates and modulations exclude what the likely faults give."""

import pytest
import torch

from . import formulas
from .cases import FP32, each
from .glue import GPT_OSS, MODULATE, RMSNORM_ROPE, ROPE, SCALED_ADD
from .test_bounds import assert_within_bounds, instead


def with_half_of_the_tables(input, cos, sin):
    half = input.shape[-1] // 2
    return formulas.rope(input, cos[..., :half], sin[..., :half])


def unrounded_norm(input, weight, cos, sin):
    normed = formulas.rmsnorm(input, weight=weight, out_dtype=FP32)
    return formulas.rope(normed, cos, sin).to(input.dtype)


def with_a_two_sided_gate(input, **options):
    return formulas.act_and_mul(input.clamp(min=-options["limit"]), **options)


def unrounded_gate(input, **options):
    return formulas.act_and_mul(input.float(), **options).to(input.dtype)


def turned_back_by_the_negated_sine(input, cos, sin):
    # This map's transpose is the rotation by -sin, as the members' sines have changed places.
    return formulas.rope(input, cos, sin.roll(input.shape[-1] // 2, -1))


def with_gradients_past_the_limit(input, limit, **options):
    g, u = formulas.split_gate(input, None, options["gate"])
    limited = torch.stack([g.clamp(max=limit), u.clamp(-limit, limit)], -1).flatten(-2)
    return formulas.act_and_mul(input + (limited - input).detach(), **options)


FAULTS = {
    "a rotation rounded too often": (ROPE, instead(formulas.rope, rounding="stepwise")),
    "another pairing": (ROPE, instead(formulas.rope, pairing="adjacent_to_halves")),
    "half of a full table": (ROPE, with_half_of_the_tables),
    "an unrounded norm": (RMSNORM_ROPE, unrounded_norm),
    "a gate limited on both sides": (GPT_OSS, with_a_two_sided_gate),
    "an unrounded gate": (GPT_OSS, unrounded_gate),
    "no offset": (GPT_OSS, instead(formulas.act_and_mul, up_offset=0.0)),
    "a modulation rounded too often": (MODULATE, instead(formulas.modulate, rounding="stepwise")),
    "a product rounded too seldom": (
        SCALED_ADD.but(rounding="stepwise"),
        instead(formulas.scaled_add, rounding="once"),
    ),
}
BACKWARD_FAULTS = {
    "the inverse for the transpose": (ROPE, turned_back_by_the_negated_sine),
    "a gradient rounded at each step": (
        RMSNORM_ROPE,
        instead(formulas.rmsnorm_rope, rounding="stepwise"),
    ),
    "gradients past the limit": (GPT_OSS.but(FP32), with_gradients_past_the_limit),
}


@each("fault", {**FAULTS, **BACKWARD_FAULTS})
def test_a_fault_is_out_of_bounds(fault):
    case, faulty = fault
    backward = fault in BACKWARD_FAULTS.values()
    assert_within_bounds(case.op, case, 72, backward)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_within_bounds(faulty, case, 72, backward)
