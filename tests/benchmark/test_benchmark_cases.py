"""Every cell of the benchmark, shrunk to run on the CPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks import measure
from benchmarks.case import STOCK_EXPERTS, as_tuple
from benchmarks.formats import Packed
from benchmarks.inputs import Draw
from benchmarks.ops import backward
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.channels import GroupNorm, OverChannels
from benchmarks.ops.experts import Experts
from benchmarks.ops.host import WithBackward, WithGradient
from benchmarks.ops.layernorm import LayerNorm
from benchmarks.ops.linear import TINYGEMM_GROUP, InOwnFormat, Linear, to_int4
from benchmarks.ops.modulate import Modulate, ScaledAdd
from benchmarks.ops.quantize import Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.ops.rope import RMSNormRope, Rope, Rotating
from benchmarks.suites import FORMATS, SUITES, gpt_oss_gate, trained
from benchmarks.timing import plan_rotation

CASES = [case for cases in SUITES.values() for case in cases]


def shrunk(case):
    if isinstance(case, Backward):
        return type(case).of(shrunk(case.forward))
    if isinstance(case, Rotating):
        return replace(case, shape=(2, 5, 3, case.width))
    if isinstance(case, OverChannels):
        return replace(case, shape=(2, 96, 6, 16))
    if isinstance(case, Linear):
        return replace(case, shape=(5, 128), k=256)
    if isinstance(case, Experts):
        model = case.model._replace(hidden=128, inner=128, experts=12)
        return replace(case, shape=(min(case.rows, 5), 128), model=model)
    leading = (3, 4) if len(case.shape) == 3 else (5,)
    return replace(case, shape=(*leading, 256 + case.width % 2), host_time=False)


SMALL_CASES = list(dict.fromkeys(map(shrunk, CASES)))
each_case = pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.label)


def run(case, implementation="eager"):
    inputs = case.inputs(Draw("cpu"))
    checker = case.checker(inputs)
    return checker, case.bind(implementation, inputs)()


def untouched_in_backward(forward, inputs):
    """The bytes of inputs that no gradient depends on, and of gradients that pass through."""
    if isinstance(forward, Rope):
        return inputs[0].nbytes
    if isinstance(forward, ScaledAdd):
        return 2 * inputs[1].nbytes
    if isinstance(forward, Modulate):
        return inputs[2].nbytes * (2 if forward.per_token else 1)
    return 0


def test_no_two_cells_share_a_name():
    assert len({case.label for case in CASES}) == len(CASES)


@each_case
def test_right_results_pass(case):
    for implementation in filter(
        case.offers, ("normkern", "unfused", "eager", "pytorch", *STOCK_EXPERTS)
    ):
        accuracy = measure.check(measure.Job("", case, implementation), "cpu").accuracy
        assert accuracy.ok, (implementation, accuracy.error)


@each_case
def test_byte_count_is_each_input_and_output_once(case):
    inputs = case.inputs(Draw("cpu"))
    result = case.bind("normkern", inputs)()
    if isinstance(case, Quantize):
        inputs = inputs[1:]
        result = (result.data, result.block_scale, None if case.format.static else result.scale)
    if isinstance(case, Linear):
        x, weight = case.quantized(*inputs)
        rows = (x.data, x.scale) if case.fp8_input else (x,)
        scale = None if case.format.static else weight.scale
        inputs = (*rows, weight.data, weight.block_scale, scale)
    if isinstance(case, Experts):
        # Eight slots or four, which five tokens spread over all twelve experts or ten.
        hit = {8: (8, 12), 4: (4, 10)}[case.model.top][case.rows > 1]
        (x, gate_up, down, *biases), result = inputs, as_tuple(result)[0]
        inputs = [x, *(bias[:hit] for bias in biases)]
        for stack in (case.quantized(gate_up[:hit]), case.quantized(down[:hit])):
            is_row_scaled = case.format and case.format.per_row
            inputs += [stack.data, getattr(stack, "block_scale", None)]
            inputs += [stack.scale] if is_row_scaled else []
    tensors = [tensor for tensor in (*inputs, *as_tuple(result)) if tensor is not None]
    expected = sum(tensor.nbytes for tensor in tensors)
    if isinstance(case, Backward) and isinstance(case.forward, AddRMSNorm):
        expected -= 2 * case.tensor_bytes  # Only the sum is saved, and its terms share a gradient.
    if type(case) is WithBackward:
        expected += case.forward.bytes_moved
    if type(case) is WithGradient:
        expected -= case.tensor_bytes  # The incoming gradient is not used.
    if isinstance(case, Backward):
        expected -= untouched_in_backward(case.forward, inputs)
    if isinstance(case, GroupNorm) and case.channels_last:
        expected += case.tensor_bytes  # Only small groups of channels-first tensors are read once.
    if isinstance(case, Backward) and isinstance(case.forward, GroupNorm):
        expected += 2 * case.tensor_bytes
    if isinstance(case, Quantize) and case.format.swizzled:
        expected -= (128 - case.rows) * case.width // case.format.block  # padding
    assert case.bytes_moved == expected


@pytest.mark.parametrize("fault", ["scaled", "one element", "nan", "last row"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_wrong_result_is_not_ok(fault, dtype):
    checker, result = run(RMSNorm((2, 150, 1024), dtype=dtype))
    assert checker(result).ok
    if fault == "scaled":
        result *= 1.01
    elif fault == "one element":
        result[0, 0, 7] += 0.1
    elif fault == "nan":
        result[0, 0, 7] = torch.nan
    else:
        result[-1, -1] = result[-1, -2]
    assert not checker(result).ok


def test_a_wrong_second_output_is_not_ok():
    checker, (normed, summed) = run(AddRMSNorm((4, 256)))
    assert not checker((normed, summed * 1.02)).ok


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_wrong_quantised_bytes_are_not_ok(format):
    checker, result = run(RMSNormQuant((130, 256), format=format))
    assert checker(result).ok
    codes = result.data.view(torch.uint8)
    for wrong in (codes & 0xFE, torch.cat([codes[:-1], codes[:1]])):
        assert not checker(Packed(wrong.view(result.data.dtype), *result[1:])).ok


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_only_a_peers_product_may_have_the_error_of_another_format(format):
    checker, result = run(Linear((5, 128), k=256, format=format), "pytorch")
    assert checker(result).ok
    assert not checker(result.product).ok
    assert not checker(InOwnFormat(result.product.roll(1, -1))).ok


@pytest.mark.parametrize(
    "case",
    [case for case in SMALL_CASES if isinstance(case, Experts) and case.block],
    ids=lambda case: case.label,
)
def test_a_token_with_another_expert_is_not_ok(case):
    x, *weights = inputs = case.inputs(Draw("cpu"))
    checker, chosen = case.checker(inputs), case.routing(x)[0][-1, -1]
    swapped = [weight.clone() for weight in weights]
    swapped[1][chosen] = weights[1][chosen - 1]
    assert not checker(case.bind("normkern", (x, *swapped))()).ok


def test_tinygemms_codes_and_scales_are_as_pytorch_reads_them():
    case = Linear((5, 128), k=256, format=FORMATS[0])
    x, matrix = inputs = case.inputs(Draw("cpu"))
    codes, scales_and_zeros = to_int4(matrix)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    product = torch._weight_int4pack_mm_for_cpu(x, packed, TINYGEMM_GROUP, scales_and_zeros)
    assert case.checker(inputs)(InOwnFormat(product)).ok


def test_every_weight_of_a_product_has_left_the_cache_before_its_next_turn():
    l2_bytes = 50 * 2**20
    for case in (*SUITES["linear"], *SUITES["experts"]):
        assert plan_rotation(case.bytes_moved, l2_bytes)[0] * case.bytes_moved >= 4 * l2_bytes


@pytest.mark.parametrize("wrong", range(3))
def test_each_gradient_is_checked_over_all_rows(monkeypatch, wrong):
    monkeypatch.setattr(backward, "REFERENCE_CHUNK_ELEMENTS", 128 * 64)
    checker, gradients = run(Backward.of(LayerNorm((300, 64))))
    assert checker(gradients).ok
    gradients[wrong].mul_(1.02)
    assert not checker(gradients).ok


@pytest.mark.parametrize(
    ("forward", "wrong"),
    [
        *((Modulate((2, 300, 64)), wrong) for wrong in range(3)),
        *((RMSNormRope((2, 300, 2, 32), across_heads=True), wrong) for wrong in range(2)),
    ],
)
def test_gradients_of_batched_cases_are_checked_over_all_tokens(monkeypatch, forward, wrong):
    monkeypatch.setattr(backward, "REFERENCE_CHUNK_ELEMENTS", 128 * 128)
    checker, gradients = run(Backward.of(forward))
    assert checker(gradients).ok
    gradients[wrong].mul_(1.02)
    assert not checker(gradients).ok


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        (Rope((2, 5, 3, 64)), {"pairing": "adjacent"}),
        (gpt_oss_gate((5, 256)), {"gate": "first"}),
        (gpt_oss_gate((5, 256)), {"limit": None}),
        (gpt_oss_gate((5, 256)), {"alpha": 1.0}),
        (gpt_oss_gate((5, 256)), {"up_offset": 0.0}),
    ],
    ids=str,
)
def test_an_option_that_is_ignored_is_not_ok(case, mistake):
    inputs = case.inputs(Draw("cpu"))
    assert not case.checker(inputs)(replace(case, **mistake).bind("normkern", inputs)()).ok


def test_a_host_cell_with_a_gradient_is_recorded_by_autograd():
    _, result = run(WithGradient.of(RMSNorm((1, 64))), "normkern")
    assert result.grad_fn is not None


def test_views_are_as_awkward_as_their_names_say():
    misaligned, _ = RMSNorm((4, 128), layout="misaligned").inputs(Draw("cpu"))
    queries, _ = RMSNorm((4, 32, 128), layout="qkv").inputs(Draw("cpu"))
    assert misaligned.data_ptr() % 16 == 2
    assert queries.stride() == (48 * 128, 128, 1)


@pytest.mark.parametrize("bytes_moved", [2**20, 2**25, 2**29, 2**34])
def test_buffers_rotate_through_several_times_the_cache(bytes_moved):
    l2_bytes = 50 * 2**20
    sets, rounds = plan_rotation(bytes_moved, l2_bytes)
    assert sets * bytes_moved >= 4 * l2_bytes
    assert 1 <= sets * rounds <= 256


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    "case",
    [
        *trained(RMSNorm((4096, 4096)), RMSNormRope((2, 64, 8, 128)), Modulate((2, 64, 256))),
        *trained(GroupNorm((2, 64, 16, 16), channels_last=True)),
        WithBackward.of(RMSNorm((1, 4096))),
    ],
    ids=lambda case: case.label,
)
def test_a_graph_replay_gives_the_right_result(case):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert measure.check(measure.Job("", case, "normkern"), "cuda").accuracy.ok
