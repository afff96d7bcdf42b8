"""GroupNorm's values and gradients, on each path through its kernels."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from normkern.ops.groupnorm import groups
from normkern.ops.groupnorm.options import ROUNDS_STATISTICS
from ops.reference.formulas import along_channels
from ops.support.compare import assert_identical, assert_mostly_identical
from ops.support.marks import ON_CUDA, each
from ops.support.shapes import PLANS
from ops.support.tensors import BF16, DTYPES, FP16, FP32

from .bounds import check_bounds
from .cases import IMAGE_KINDS, ImageCase
from .layouts import MEMORY_FORMATS

GROUP_KINDS = {name: case for name, case in IMAGE_KINDS.items() if case.groups}
SHAPES = {
    "rank-2": ((5, 24), 3),
    "rank-2-wide": ((2, 33_000), 1),
    "one-pixel": ((3, 20, 1, 1), 4),
    "one-element": ((3, 6), 6),
    "one-channel": ((3, 1, 70), 1),
    "instance-norm": ((2, 5, 3, 7), 5),
    "chunks-span-channels": ((2, 16, 3), 2),
    "padding-lanes": ((3, 12, 5, 11), 4),
    "groups-span-chunks": ((2, 320, 4, 6), 32),
    "many-channels": ((2, 523, 9), 1),
    "many-samples": ((300, 8, 16), 2),
    "rank-5": ((2, 16, 3, 8, 10), 4),
    "largest-row": ((1, 8, 8192), 2),
    "long-ragged-row": ((1, 6, 10_921), 2),
    "smallest-in-tiles": ((1, 8, 8200), 2),
    "ragged-tiles": ((2, 6, 101, 109), 2),
}


@each("memory", MEMORY_FORMATS)
@pytest.mark.parametrize(("shape", "count"), SHAPES.values(), ids=SHAPES)
def test_the_result_and_its_gradients(shape, count, memory, device):
    for dtype, activation in [(FP32, None), (BF16, "silu"), (FP16, None), (FP32, "silu")]:
        check_bounds(ImageCase(shape, count, memory, dtype, activation), device)


@ON_CUDA
@each("dtype", DTYPES)
@pytest.mark.parametrize("plan", PLANS)
def test_small_groups_under_every_plan(plan, dtype, device, use_plan):
    use_plan(plan)
    for pixels in (8, 13, 256, 1001, 4096, 8191, 8192):
        check_bounds(ImageCase((3, 8, pixels), 2, dtype=dtype), device)


@each("case", GROUP_KINDS)
def test_absent_parameters_and_those_of_another_dtype(case, device):
    for parameters in [(), ("weight",), ("bias",)]:
        check_bounds(case.but(parameters=parameters), device)
    for dtype, parameter_dtype in [(BF16, FP32), (FP32, FP16)]:
        check_bounds(case.but(dtype=dtype, parameter_dtype=parameter_dtype), device)


@each("case", GROUP_KINDS)
def test_values_far_from_zero(case, device):
    for dtype, mean, spread in [(FP32, 1450, 0.5), (FP16, 300, 2), (FP16, 50_000, 500)]:
        check_bounds(case.but(dtype=dtype, activation=None), device, mean=mean, spread=spread)


@each("case", GROUP_KINDS)
@each("dtype", DTYPES)
def test_a_constant_group_gives_the_bias(dtype, case, device):
    for value in (0.0, 1450.3):
        arguments = case.but(dtype=dtype, activation=None).example(device, value, spread=0.0)
        x = arguments["input"]
        expected = along_channels(arguments["bias"], x).expand_as(x)
        assert_identical(nk.groupnorm(**arguments), expected, f"{value}")


@each("memory", MEMORY_FORMATS)
@pytest.mark.parametrize(
    ("shape", "count"), [((1, 8, 1024, 1200), 1), ((1, 3, 1201, 1203), 1), ((2, 512, 9000), 1)]
)
def test_very_large_groups(shape, count, memory, cuda):
    """Their tiles are longer than one batch of loads."""
    for dtype, mean in [(FP32, 0.0), (FP32, 1450.0), (FP16, 300.0)]:
        case = ImageCase(shape, count, memory, dtype, activation=None, parameter_dtype=FP32)
        check_bounds(case, cuda, mean=mean)


@each("case", GROUP_KINDS)
def test_a_nan_stays_in_its_group(case, device):
    arguments = case.example(device)
    expected = nk.groupnorm(**arguments)
    size = case.shape[1] // case.groups
    expected[1, size : 2 * size] = torch.nan
    for value in (torch.nan, torch.inf):
        arguments["input"][1, size, -1, -1, -1] = value
        assert_identical(nk.groupnorm(**arguments), expected, f"{value}")


@each("case", GROUP_KINDS)
def test_the_activation_takes_the_rounded_norm(case, device):
    arguments = case.example(device)
    expected = F.silu(nk.groupnorm(**{**arguments, "activation": None}))
    assert_mostly_identical(nk.groupnorm(**arguments), expected)


@each("case", GROUP_KINDS)
def test_rounded_statistics(case, device):
    x, weight, bias, *_ = case.example(device, mean=3.0).values()
    grouped = x.double().reshape(len(x), case.groups, -1)
    variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
    normalized = (grouped - mean.to(BF16)) * (variance + 1e-5).rsqrt().to(BF16)
    expected = normalized.view(x.shape) * along_channels(weight, x) + along_channels(bias, x)
    found, _ = groups.groupnorm(x, weight, bias, case.groups, 1e-5, ROUNDS_STATISTICS)
    assert_mostly_identical(found, expected.to(BF16))
