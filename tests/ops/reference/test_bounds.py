"""The bounds of the drawn tests admit plain fp32 arithmetic, and exclude what faults give."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from ops.drawn.draws import draw
from ops.drawn.strategies import DIFFERENTIABLE, calls
from ops.families.activation.cases import GELU_AND_MUL, GPT_OSS, SILU_AND_MUL
from ops.families.modulation.cases import MODULATE, SCALED_ADD
from ops.families.norm.cases import ADD_RMSNORM, GATED_RMSNORM, LAYERNORM, RMSNORM
from ops.families.rope.cases import RMSNORM_ROPE, ROPE
from ops.reference import bounds, formulas
from ops.support.backward import gradients, incoming_for
from ops.support.checklist import Checklist
from ops.support.compare import named
from ops.support.marks import each
from ops.support.row_case import ROWS
from ops.support.tensors import FP32, map_tensors

CPU = torch.device("cpu")


def check_eager(call):
    """Eager PyTorch sums in fp32, as the kernels do and the CPU path does not."""
    torch.manual_seed(call.seed)
    op, formula = getattr(nk, call.op), getattr(formulas, call.op)
    arguments = {name: values.make(CPU) for name, values in call.tensors.items()}
    if call.incoming or arguments["input"].dtype == FP32:
        # Or eager code would round to 16 bits where the ops do not.
        arguments = map_tensors(torch.Tensor.float, arguments)
    arguments.update({name: v for name, v in call.options.items() if name != "out_dtype"})
    checklist, result = Checklist(), named(formula(**arguments))
    model = bounds.model(op, arguments, result)
    checklist.within(result, model.results(), f"{call}, forward")
    # Autograd cubes rstd, which leaves the range of fp32 long before the ops' own terms do.
    cube_is_lost = op not in bounds.ACTIVATIONS and (model.rstd.value.log2().abs() > 20).any()
    if call.incoming and not cube_is_lost:
        incoming = {name: values.make(CPU).float() for name, values in call.incoming.items()}
        found = gradients(formula, arguments, incoming)
        checklist.within(found, model.gradients(incoming), f"{call}, backward")
    checklist.assert_passed()


def test_eager_fp32_is_within_the_bounds():
    for call in draw(calls(DIFFERENTIABLE), 100, seed=1000):
        check_eager(call)


def rmsnorm_with(mean_square):
    def formula(input, weight, eps=1e-6):
        x = input.float()
        return (x * weight * (mean_square(x * x) + eps).rsqrt()).to(input.dtype)

    return formula


def mean(x):
    return x.mean(-1, keepdim=True)


def one_pass_layernorm(input, weight, bias):
    return (input - mean(input)) * (
        mean(input**2) - mean(input) ** 2 + 1e-5
    ).rsqrt() * weight + bias


def layernorm_with_a_constant_mean(input, weight, bias):
    centered = input.float() - mean(input.float()).detach()
    return formulas.rmsnorm(centered, 1e-5, input.dtype, weight=weight, bias=bias)


def without_the_last_rows_weight_gradient(input, weight):
    weights = torch.cat([weight.float().expand(len(input) - 1, -1), weight.detach().float()[None]])
    return formulas.rmsnorm(input, weight=weights)


def truncated(input, weight):
    wide = formulas.rmsnorm(input, weight=weight, out_dtype=FP32)
    return (wide.view(torch.int32) & -(2**16)).view(FP32).to(input.dtype)


def unrounded_sum(input, residual, weight):
    normed, summed = formulas.add_rmsnorm(input, residual.float(), weight=weight)
    return normed, summed.to(residual.dtype)


def instead(formula, **options):
    return lambda **arguments: formula(**{**arguments, **options})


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


WIDE_RMSNORM = RMSNORM.but(FP32)
FAULTS = {
    "a column left out": (RMSNORM, rmsnorm_with(lambda s: s[:, 1:].sum(-1, True) / s.shape[-1])),
    "a width one too large": (RMSNORM, rmsnorm_with(lambda s: mean(F.pad(s, (0, 1))))),
    "a mean square in fp16": (RMSNORM, rmsnorm_with(lambda s: mean(s).half().float())),
    "an rsqrt good to 18 bits": (WIDE_RMSNORM, rmsnorm_with(lambda s: mean(s) * (1 + 2**-17))),
    "the wrong eps": (WIDE_RMSNORM, instead(formulas.rmsnorm, eps=1e-5)),
    "rounding too often": (RMSNORM, instead(formulas.rmsnorm, rounding="stepwise")),
    "rounding too seldom": (
        LAYERNORM.but(rounding="stepwise"),
        instead(formulas.layernorm, rounding="once"),
    ),
    "rounding towards zero": (RMSNORM, truncated),
    "normalising the unrounded sum": (ADD_RMSNORM, unrounded_sum),
    "a variance that cancels": (
        LAYERNORM.but(FP32, input=ROWS._replace(mean=300)),
        one_pass_layernorm,
    ),
    "a gate in 16 bits": (
        GATED_RMSNORM,
        lambda input, gate, weight: formulas.rmsnorm(input, weight=weight) * F.silu(gate),
    ),
    "the other GELU": (GELU_AND_MUL, instead(formulas.gelu_and_mul, approximate="tanh")),
    "an unrounded activation": (
        SILU_AND_MUL,
        lambda input: formulas.silu_and_mul(input.float()).to(input.dtype),
    ),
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
    "no gradient through the mean": (LAYERNORM, layernorm_with_a_constant_mean),
    "no gradient through the scale": (RMSNORM, rmsnorm_with(lambda s: mean(s).detach())),
    "a row missing from a sum": (RMSNORM, without_the_last_rows_weight_gradient),
    "the inverse for the transpose": (ROPE, turned_back_by_the_negated_sine),
    "a gradient rounded at each step": (
        RMSNORM_ROPE,
        instead(formulas.rmsnorm_rope, rounding="stepwise"),
    ),
    "gradients past the limit": (GPT_OSS.but(FP32), with_gradients_past_the_limit),
}


def assert_admitted(function, case, width, backward):
    torch.manual_seed(0)
    arguments, checklist = case.arguments((16, width), CPU), Checklist()
    result = named(function(**arguments))
    model = bounds.model(case.op, arguments, result)
    if backward:
        incoming = incoming_for(result)
        checklist.within(gradients(function, arguments, incoming), model.gradients(incoming), "")
    else:
        checklist.within(result, model.results(), "")
    checklist.assert_passed()


@pytest.mark.parametrize("width", [72, 16_391])
@each("fault", {**FAULTS, **BACKWARD_FAULTS})
def test_a_fault_is_out_of_bounds(fault, width):
    case, faulty = fault
    width += width % 2 if "cos" in case.keywords else 0  # A rotation needs whole pairs.
    backward = fault in BACKWARD_FAULTS.values()
    assert_admitted(case.op, case, width, backward)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_admitted(faulty, case, width, backward)
