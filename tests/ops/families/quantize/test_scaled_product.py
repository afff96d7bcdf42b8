"""`scaled_product`, through which a layer in FP8 calls PyTorch's product."""

import itertools

import pytest
import torch

import normkern as nk
from normkern.ops.quantize.product import scaled_product
from ops.reference import codes
from ops.support.marks import each
from ops.support.probes import OperatorCalls, capture
from ops.support.tensors import BF16, FP16, FP32, randn

WIDTH, COLUMNS = 96, 48


@pytest.fixture(autouse=True)
def needs_the_product(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 matrix products")


def operands(leading, device, bias_dtype=BF16):
    """Each row has a size of its own, and so a scale of its own."""
    rows, weight = (
        nk.quantize(randn(shape, FP32, device) * randn((*shape[:-1], 1), FP32, device), nk.FP8())
        for shape in ((*leading, WIDTH), (COLUMNS, WIDTH))
    )
    return {
        "input": rows.data,
        "input_scale": rows.scale,
        "weight": weight.data,
        "weight_scale": weight.scale,
        "bias": bias_dtype and randn((COLUMNS,), bias_dtype, device),
    }


def multiply(given, dtype=BF16):
    return scaled_product(*given.values(), dtype == FP16)


def exact(given):
    rows, weight = (
        codes.elements(nk.Quantized(nk.FP8(), given[name])) * given[f"{name}_scale"].cpu()
        for name in ("input", "weight")
    )
    return rows @ weight.T + (0 if given["bias"] is None else given["bias"].cpu())


@pytest.mark.parametrize("leading", [(), (17,), (3, 2, 43)])
def test_results(leading, device):
    for dtype, bias_dtype in itertools.product((BF16, FP16), (None, BF16, FP16, FP32)):
        given = operands(leading, device, bias_dtype)
        y, expected = multiply(given, dtype), exact(given)
        assert (y.dtype, y.shape) == (dtype, expected.shape) and y.is_contiguous()
        assert (y.cpu() - expected).norm() <= 2**-8 * expected.norm()


def test_no_rows(device):
    assert multiply(operands((2, 0), device)).shape == (2, 0, COLUMNS)


def test_the_layout_of_an_operand_does_not_matter(device):
    given = operands((3, 11), device)
    for name in ("input", "input_scale", "weight", "weight_scale"):
        spread = torch.stack([given[name].view(torch.uint8)] * 2, 1)[:, 0].view(given[name].dtype)
        assert not spread.is_contiguous()
        assert torch.equal(multiply(given | {name: spread}), multiply(given)), name


def test_only_the_scale_of_an_infinity_overflows(device):
    given = operands((300,), device)
    expected, others = multiply(given), torch.arange(300, device=device) != 299
    infinite = torch.full((1, WIDTH), torch.inf, device=device)
    given["input_scale"][299:] = nk.quantize(infinite, nk.FP8()).scale
    given["weight_scale"] /= 2**40  # With these, a scale that stayed finite would give numbers.
    given["input_scale"][:299] *= 2**40
    before = given["input_scale"].clone()
    y = multiply(given)
    assert not y[299].isfinite().any()
    assert torch.equal(y[others], expected[others])
    assert torch.equal(given["input_scale"], before)


MISTAKES = {
    "another width": ("input", lambda codes: codes[..., :32]),
    "rows that are no codes": ("input", lambda codes: codes.float()),
    "too few scales": ("input_scale", lambda scale: scale[:1]),
    "narrow scales": ("input_scale", lambda scale: scale.bfloat16()),
    "a weight of bytes": ("weight", lambda codes: codes.view(torch.uint8)),
    "a width that PyTorch refuses": ("weight", lambda codes: codes[:, :24]),
    "one scale for the weight": ("weight_scale", lambda scale: scale[:1]),
    "a short bias": ("bias", lambda bias: bias[1:]),
    "a bias of integers": ("bias", lambda bias: bias.int()),
}


@each("mistake", MISTAKES)
def test_a_mistake_is_named(mistake, device):
    (name, change), given = mistake, operands((20,), device)
    with pytest.raises(ValueError, match=f"^{name} must"):
        multiply(given | {name: change(given[name])})


def test_opcheck(device):
    """Its test of the schema is left out, since that does arithmetic on the codes."""
    given = operands((2, 17), device)
    with OperatorCalls() as recorded:
        multiply(given)
    ((operator, arguments),) = recorded.calls
    tests = ("test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(operator, arguments, test_utils=tests)


def test_a_cuda_graph_reads_the_scales_at_each_replay(cuda):
    given = operands((40,), cuda, None)
    graph, y = capture(lambda: multiply(given, FP16))
    given["input_scale"] *= 3
    graph.replay()
    assert torch.equal(y, multiply(given, FP16))


def test_it_keeps_no_tensor_alive(cuda):
    multiply(operands((40,), cuda))  # cuBLAS keeps a workspace from its first call on.
    before = torch.cuda.memory_allocated()
    for dtype, bias_dtype in itertools.product((BF16, FP16), (None, BF16)):
        multiply(operands((40,), cuda, bias_dtype), dtype)
    assert torch.cuda.memory_allocated() <= before
