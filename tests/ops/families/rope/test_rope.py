"""`rope` gives the bits of the expressions that models write."""

import itertools

import pytest
import torch

import normkern as nk
from normkern.ops.rope import fused, operators
from normkern.ops.rope.options import Rotation
from ops.reference import formulas
from ops.support.backward import both_ways, gradients
from ops.support.case import samples
from ops.support.compare import assert_identical, differences
from ops.support.marks import each
from ops.support.placement import Layout, place
from ops.support.row_case import ROUNDINGS, assert_within_bounds
from ops.support.shapes import HEAD_SHAPE
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .cases import ACROSS_HEADS, PAIRINGS, RMSNORM_ROPE, ROPE, all_pairs, half_of_the_pairs, turning

each_pairing = pytest.mark.parametrize("pairing", PAIRINGS)
each_op = each("case", {"rope": ROPE, "rmsnorm_rope": RMSNORM_ROPE})


def stock(case, arguments):
    """Eager PyTorch's rotation. The norm stays ours, as another order of its sum would show."""
    if case.op is nk.rope:
        return formulas.rope(**arguments)
    return formulas.rmsnorm_rope(**arguments, steps=(nk.rmsnorm, formulas.rope))


@pytest.mark.kernels_ci
@each_pairing
@each("dtype", DTYPES)
def test_every_combination_of_options(dtype, pairing, device):
    table_dtypes = (FP32, BF16, FP16) if dtype == FP32 else (dtype, FP32)
    for rounding, table_dtype, columns, half, width in itertools.product(
        ROUNDINGS, table_dtypes, (all_pairs, half_of_the_pairs), (False, True), (128, 26)
    ):
        options = {"pairing": pairing, "rounding": rounding, **turning(columns, half, table_dtype)}
        arguments = ROPE.but(dtype, **options).arguments((2, 5, 3, width), device)
        where = f"{rounding}, width {width}, tables {table_dtype} {arguments['cos'].shape}"
        assert_identical(nk.rope(**arguments), formulas.rope(**arguments), where)


def test_the_roundings_differ(device):
    arguments = ROPE.arguments(HEAD_SHAPE, device)
    once, stepwise = (nk.rope(**arguments, rounding=rounding) for rounding in ROUNDINGS)
    assert_identical(nk.rope(**arguments), once)
    assert differences(once, stepwise).float().mean() > 0.1


@each_pairing
def test_every_width_under_every_plan(pairing, device, plans):
    widths = (2, 3, 8, 13, 24, 72, 80, 96, 256, 769, 2880, 3584, 8191, 8192, 40_008, 70_001)
    for index, width in enumerate(widths):
        case = ROPE.but((BF16, FP16, FP32)[index % 3], pairing=pairing, **turning(all_pairs))
        arguments = case.arguments((min(43, 2**15 // width + 1), 3, width), device)
        expected = formulas.rope(**arguments)
        for plan in plans():
            assert_identical(nk.rope(**arguments), expected, f"width {width}, {plan}")


@each("case", {"rope": ROPE, "per-head": RMSNORM_ROPE, "across-heads": ACROSS_HEADS})
@each("dtype", {"bf16": BF16, "fp16": FP16})
@pytest.mark.parametrize("pairing", PAIRINGS[:2])
def test_heads_that_share_their_angles(pairing, dtype, case, device, plans):
    """These have kernels of their own. Heads that lie apart in memory take the general ones."""
    shapes = [(2, 9, 33, 8), (1, 1, 17, 16), (3, 5, 9, 32), (1, 7, 4, 64), (2, 3, 41, 128)]
    options = itertools.product(ROUNDINGS, (dtype, FP32), (all_pairs, half_of_the_pairs), (0, 1))
    for (rounding, table_dtype, columns, half), shape in zip(
        options, itertools.cycle([*shapes, (5, 1, 3, 256), (1, 19, 12, 128)])
    ):
        given = {"pairing": pairing, "rounding": rounding, **turning(columns, half, table_dtype)}
        arguments = case.but(dtype, **given).arguments(shape, device)
        expected = {"out": stock(case, arguments)}
        apart = {**arguments, "input": place(arguments["input"], Layout(swapped=(1, 2)))}
        incoming = {"out": place(expected["out"], Layout(swapped=(1, 2)))}
        expected |= gradients(case.op, apart, incoming, ["input"])
        for plan in plans() if device.type == "cuda" else ["the CPU has no plans"]:
            found = both_ways(case.op, arguments, ["input"])
            assert_identical(found, expected, f"{shape}, {given}, {plan}")


@each_pairing
def test_every_rotary_dim(pairing, device):
    for turned, half in itertools.product(range(2, 49, 2), (False, True)):
        case = ROPE.but(pairing=pairing, **turning(lambda _, turned=turned: turned, half))
        arguments = case.arguments((5, 3, 48), device)
        assert_identical(nk.rope(**arguments), formulas.rope(**arguments), f"{turned}, {half}")


@each_pairing
@each("dtype", DTYPES)
def test_gradients(dtype, pairing, device):
    for rounding, columns, half, width in itertools.product(
        ROUNDINGS, (all_pairs, half_of_the_pairs), (False, True), (64, 27)
    ):
        case = ROPE.but(dtype, pairing=pairing, rounding=rounding, **turning(columns, half))
        arguments = case.arguments((2, 5, 3, width), device)
        assert_within_bounds(nk.rope, arguments, where=f"{rounding}, {arguments['cos'].shape}")


@each("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_special_values(dtype, rounding, device):
    limits = torch.finfo(dtype)
    values = [0.0, -0.0, 1.0, -0.75, limits.max, limits.tiny / 4, torch.inf, torch.nan]
    a, b, cos, sin = torch.cartesian_prod(*[torch.tensor(values)] * 4).to(device, dtype).T
    x = torch.cat([a.view(-1, 16), b.view(-1, 16), a.view(-1, 16)], -1)
    arguments = (x, cos.reshape(-1, 16), sin.reshape(-1, 16))
    options = {"rotary_dim": 32, "rounding": rounding}
    assert_identical(nk.rope(*arguments, **options), formulas.rope(*arguments, **options))


def test_takes_any_rank_and_any_broadcast(device):
    leading = (2, 3, 2, 5)
    shapes = [(), (1,), (5,), (2, 1), (3, 1, 5), (2, 1, 2, 1), (1, 3, 1, 5), leading]
    x = randn((*leading, 32), BF16, device)
    for of_cos, of_sin in zip(shapes * 2, shapes + shapes[3:] + shapes):
        cos, sin = randn((*of_cos, 32), BF16, device), randn((*of_sin, 32), BF16, device)
        assert_identical(nk.rope(x, cos, sin), formulas.rope(x, cos, sin), f"{of_cos}, {of_sin}")
    row, cos, sin = randn((3, 32), BF16, device)
    assert_identical(nk.rope(row, cos, sin), formulas.rope(row, cos, sin))


# Each takes tensors [tokens, 1, 2 * width], and gives the tables as a model would find them there.
TABLE_VIEWS = {
    "the first half of a doubled table": lambda a, b: (a[..., :32], b[..., :32]),
    "halves of one cache": lambda a, b: (a[..., :32], a[..., 32:64]),
    "even cosines and odd sines": lambda a, b: (a[..., 0:64:2], b[..., 1:64:2]),
    "odd cosines and even sines": lambda a, b: (a[..., 1:64:2], b[..., 0:64:2]),
    "entries of 2 x 2 matrices": lambda a, b: (a[..., 0::4], a[..., 2::4]),
    "every other column of a full table": lambda a, b: (a[..., 0::2], b[..., 1::2]),
    "a full cosine and a half sine": lambda a, b: (a[..., :64], b[..., :32]),
    "one angle for all pairs": lambda a, b: (a[..., :1].expand(-1, -1, 64), b[..., :64]),
    "columns first": lambda a, b: (a.view(128, 1, -1)[:64].permute(2, 1, 0), b[..., 64:]),
}


@each_op
@each("view", TABLE_VIEWS)
def test_tables_are_views_of_any_kind(view, case, device):
    for pairing, dtype in itertools.product(PAIRINGS, (BF16, FP32)):
        arguments = case.but(pairing=pairing, rotary_dim=64).arguments((7, 3, 64), device)
        arguments["cos"], arguments["sin"] = view(*randn((2, 7, 1, 128), dtype, device))
        dense = {**arguments, **{name: arguments[name].contiguous() for name in ("cos", "sin")}}
        found, where = both_ways(case.op, arguments, ["input"]), f"{pairing}, {dtype}"
        assert_identical(found["out"], stock(case, arguments), where)
        assert_identical(found, both_ways(case.op, dense, ["input"]), where)


@each_op
@each_pairing
@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_partial_rotation_reads_nothing_past_its_tables(tokens, pairing, case, device):
    for half in (False, True):
        partial = case.but(pairing=pairing, **turning(half_of_the_pairs, half))
        arguments = partial.arguments((tokens, 2, 128), device)
        for name in ("cos", "sin"):
            arguments[name] = place(arguments[name], Layout(gaps=(0, 128)))
        result = case.op(**arguments)
        assert_identical(result, stock(case, arguments))
        x = arguments["input"]
        unturned = x if case is ROPE else nk.rmsnorm(x, arguments["weight"])
        assert_identical(result[..., 64:], unturned[..., 64:])


@each_op
@pytest.mark.parametrize("heads_first", [False, True], ids=["tokens-first", "heads-first"])
def test_each_sample_has_its_own_positions(heads_first, case, device):
    positions = torch.arange(9) + torch.tensor([[0], [100]])
    angles = (positions[..., None] * 1e4 ** -torch.linspace(0, 1, 32)).repeat(1, 1, 2)[:, :, None]
    arguments = case.arguments((2, 9, 4, 64), device)
    arguments.update(cos=angles.cos().to(device, BF16), sin=angles.sin().to(device, BF16))
    if heads_first:
        arguments.update({n: arguments[n].transpose(1, 2) for n in ("input", "cos", "sin")})
    shared = {**arguments, "cos": arguments["cos"][1:], "sin": arguments["sin"][1:]}
    own, common = (both_ways(case.op, given, ["input"]) for given in (arguments, shared))
    assert_identical(own["out"], stock(case, arguments))
    assert_identical(common["out"], stock(case, shared))
    for index in (0, 1):
        alone = both_ways(case.op, samples(arguments, index), ["input"])
        assert_identical({name: tensor[index] for name, tensor in own.items()}, alone)
    assert_identical({name: tensor[1] for name, tensor in common.items()}, alone)


@each_op
@each_pairing
@pytest.mark.parametrize("key_heads", [1, 2])
def test_q_and_k_are_cut_from_a_packed_qkv(key_heads, pairing, case, device):
    arguments = case.but(pairing=pairing).arguments((2, 7, 8 + 2 * key_heads, 128), device)
    qkv = arguments.pop("input")
    original = qkv.clone()
    q, k, v = qkv.split((8, key_heads, key_heads), -2)
    expected = [stock(case, {**arguments, "input": part.contiguous()}) for part in (q, k)]
    for part, wanted in zip((q, k), expected):
        assert_identical(case.op(part, **arguments), wanted)
    assert_identical(qkv, original)
    for part in (q, k):
        case.op(part, **arguments, out=part)
    assert_identical(qkv, torch.cat([*expected, original[:, :, -v.shape[2] :]], -2))


@each_op
def test_a_strided_out_joins_text_and_image(case, device):
    text, image = (case.arguments((2, tokens, 3, 64), device) for tokens in (5, 12))
    joined = randn((2, 3, 17, 64), BF16, device).transpose(1, 2)
    case.op(**text, out=joined[:, :5])
    case.op(**image, out=joined[:, 5:])
    assert_identical(joined, torch.cat([stock(case, text), stock(case, image)], 1))


def with_rotation(case, rotation, input, cos, sin, weight=None):
    """The call that `patch` makes, which has options that the public functions lack."""
    if case.op is nk.rope:
        return operators.rope(input, cos, sin, *rotation.pack())
    return fused.run(None, input, weight, 1e-6, 0.0, 0, 0, cos, sin, *rotation.pack())


@each_op
def test_a_result_has_the_inputs_order_of_dimensions_unless_it_is_to_be_contiguous(case, device):
    arguments = case.arguments((2, 5, 6, 64), device)
    for name in ("input", "cos", "sin"):
        arguments[name] = arguments[name].transpose(1, 2)
    for x in (arguments["input"], arguments["input"][:, :3]):
        arguments["input"] = x
        result = case.op(**arguments)
        assert result.stride() == (-x).stride() and not result.is_contiguous()
        contiguous = with_rotation(case, Rotation(contiguous=True), **arguments)
        assert contiguous.is_contiguous()
        assert_identical(contiguous, result)


def complex_rotation(case, dtype, width, device):
    """The arguments of a call with a complex table, the rows that it turns, and that table."""
    arguments = case.but(dtype).arguments((2, 33, 3, width), device)
    turns = torch.view_as_complex(randn((33, 1, width // 2, 2), FP32, device))
    arguments.update(cos=turns.real, sin=turns.imag)
    x = arguments["input"]
    return arguments, x if case is ROPE else nk.rmsnorm(x, arguments["weight"]), turns


@each_op
@each("dtype", DTYPES)
def test_contracted_is_cudas_complex_multiplication(dtype, case, cuda):
    for width in (128, 26):
        arguments, rows, turns = complex_rotation(case, dtype, width, cuda)
        product = torch.view_as_complex(rows.float().unflatten(-1, (-1, 2))) * turns
        found = with_rotation(case, Rotation("adjacent", width, contracted=True), **arguments)
        assert_identical(found, torch.view_as_real(product).flatten(-2).to(dtype), f"{width}")


@each_op
def test_contracted_rounds_only_the_products_of_the_second_member(case, device):
    for width in (128, 26):
        arguments, rows, turns = complex_rotation(case, FP32, width, device)
        a, b, cos, sin = rows[..., 0::2].double(), rows[..., 1::2], turns.real, turns.imag
        expected = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).float()
        plain = Rotation("adjacent", width)
        contracted = plain._replace(contracted=True)
        assert_identical(with_rotation(case, contracted, **arguments), expected)
        assert differences(with_rotation(case, plain, **arguments), expected).any()

        def gradient(rotation, arguments=arguments, incoming=expected):
            function = lambda **given: with_rotation(case, rotation, **given)  # noqa: E731
            return gradients(function, arguments, {"out": incoming}, ["input"])

        assert_identical(gradient(contracted), gradient(plain))
