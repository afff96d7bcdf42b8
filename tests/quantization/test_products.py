"""The calls that a GPU gets, on an imitation of its product, and the trial that guards them."""

import re
from dataclasses import replace

import pytest
import torch
from models.compare import Launches

import normkern as nk
from normkern._doctor import report
from normkern.quantization import overflow, products, trial
from normkern.quantization.linear import MOST_ROWS_FOR_OUR_KERNEL
from normkern.quantization.recipes import RECIPES, recipe_for

from . import imitation
from .formats import (
    FORMATS,
    IN,
    KINDS,
    OUT,
    assert_rounds,
    exact_result,
    has_product,
    linear,
    relative_error,
    uneven,
)

CPU, BF16, FP16 = torch.device("cpu"), torch.bfloat16, torch.float16


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("leading", [(), (1,), (3, 43), (1, 20), (2, 128)])
def test_operands_are_laid_out_as_the_product_reads_them(format, dtype, leading, imitated_product):
    source = nk.QuantizedLinear(linear(dtype), format, weight_only=False)
    loaded = nk.QuantizedLinear(linear(dtype, "meta"), format, weight_only=False)
    loaded.load_state_dict(source.state_dict(), assign=True)
    x = uneven(*leading, IN, dtype=dtype)
    for layer in (source, loaded):
        rows = nk.quantize(x, layer.input_format)
        rows = overflow.shown(rows.format, rows.data, rows.scale, rows.block_scale)
        y = layer.recipe.product(rows, layer._operand(), layer.bias, dtype)
        assert y.dtype == dtype
        assert_rounds(y, exact_result(source, x, format).view(-1, OUT))


def test_the_gpus_code_compiles_with_dynamic_shapes(format):
    """Meta tensors take the same path, and pass through PyTorch's own checks of shapes."""
    torch.compiler.reset()
    layer = nk.QuantizedLinear(linear(device="meta"), format, weight_only=False)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (6, 7):
        assert compiled(uneven(2, count, IN, device="meta")).shape == (2, count, OUT)


@pytest.mark.parametrize("count", [MOST_ROWS_FOR_OUR_KERNEL, MOST_ROWS_FOR_OUR_KERNEL + 1])
def test_a_few_rows_of_fp8_run_our_kernel(count):
    layer = nk.QuantizedLinear(linear(device="meta"), nk.FP8())
    with Launches() as seen:
        layer(uneven(count, IN, device="meta"))
    assert seen.counts["quantized_linear"] == (count <= MOST_ROWS_FOR_OUR_KERNEL)
    assert seen.counts["scaled_product"] == (count > MOST_ROWS_FOR_OUR_KERNEL)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [None, BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_operator_has_the_bits_of_pytorchs_own_call(dtype, autocast, bias, fp8, cuda):
    """Codes that the caller has made go to `torch._scaled_mm` from Python."""
    layer = nk.QuantizedLinear(linear(dtype, cuda, bias), fp8)
    x = uneven(3, 131, IN, dtype=dtype, device=cuda)
    with torch.autocast("cuda", autocast, enabled=autocast is not None), Launches() as seen:
        ours, theirs = layer(x), layer(nk.quantize(x, fp8))
    assert seen.counts["scaled_product"] == 1
    assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


@pytest.mark.parametrize("name", KINDS)
def test_ten_lengths_make_two_graphs(name):
    """One for the first length, and one for all the others."""
    layer, graphs = KINDS[name].layer(linear(device="meta")), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for count in (2, 3, 4, 5, 6, 7, 16, 17, 128, 301):
        assert compiled(uneven(1, count, IN, device="meta")).shape == (1, count, OUT)
    assert len(graphs) == 2


def test_the_trial_passes_a_sound_product(format, imitated_product):
    for dtype in (BF16, torch.float16, torch.float32):
        assert trial.attempt(recipe_for(format, False), CPU, dtype) is None


def with_scales_reversed(a, b, a_scale, b_scale, *rest, **options):
    moved = b_scale.view(torch.uint8).flip(0) if b_scale.element_size() == 1 else b_scale.flip(1)
    return imitation.scaled_mm(a, b, a_scale, moved.view(b_scale.dtype), *rest, **options)


def with_last_row_lost(*operands, **options):
    product = imitation.scaled_mm(*operands, **options)
    product[132:] = torch.nan
    return product


def refusing(*operands, **options):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED\nand a long trace")


@pytest.mark.parametrize("product", [with_scales_reversed, with_last_row_lost])
def test_the_trial_fails_a_wrong_product(format, product, monkeypatch, fresh_trials):
    monkeypatch.setattr(torch, "_scaled_mm", product)
    failure = trial.attempt(recipe_for(format, False), CPU, BF16)
    assert not failure.is_refusal and "is wrong" in failure.reason


def test_the_trial_fails_a_wrong_operator(monkeypatch, imitated_product):
    sound = trial.scaled_product
    monkeypatch.setattr(trial, "scaled_product", lambda *operands: -sound(*operands))
    assert "is wrong" in trial.attempt(recipe_for(nk.FP8()), CPU, BF16).reason


def test_a_refused_product_is_not_tried_through_the_operator(monkeypatch, fresh_trials):
    monkeypatch.setattr(torch, "_scaled_mm", refusing)
    with Launches() as seen:
        assert trial.attempt(recipe_for(nk.FP8()), CPU, BF16).is_refusal
    assert "scaled_product" not in seen.counts


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
def test_an_fp16_result_without_a_bias_is_right_on_older_torch(dtype, monkeypatch, fresh_trials):
    """A layer in another dtype asks for that result under autocast."""
    monkeypatch.setattr(torch, "_scaled_mm", imitation.with_result_type_from_bias)
    layer, x = nk.QuantizedLinear(linear(dtype, bias=False), nk.FP8()), uneven(5, IN, dtype=dtype)
    y = layer.recipe.product(nk.quantize(x, nk.FP8()), layer._operand(), None, FP16)
    assert y.dtype == FP16
    assert relative_error(y, exact_result(layer, x, nk.FP8())) <= 2**-11  # One rounding to fp16.
    assert trial.attempt(layer.recipe, CPU, dtype) is None


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [None, BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [5, 133])
def test_each_form_on_this_gpu(format, count, dtype, autocast, bias, cuda):
    layer = nk.QuantizedLinear(linear(dtype, cuda, bias), format, weight_only=False)
    x = uneven(count, IN, dtype=dtype, device=cuda)
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        y = layer(x)
    assert y.dtype == (autocast or dtype)
    assert_rounds(y, exact_result(layer, x, format))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("result", ["own", BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
def test_the_trial_fails_a_product_that_is_wrong_in_one_form(dtype, result, has_bias, fresh_trials):
    form = (has_bias, dtype if result == "own" else result)

    def product(rows, weight, bias, dtype):
        y = products.dequantized(rows, weight, bias, dtype)
        return -y if (bias is not None, dtype) == form else y

    failure = trial.attempt(replace(recipe_for(nk.FP8()), product=product), CPU, dtype)
    assert not failure.is_refusal
    assert f"in {form[1]} {'with' if has_bias else 'without'} a bias" in failure.reason


@pytest.fixture
def gpu_with_row_scales_only(monkeypatch, fresh_trials):
    """A CUDA device on which trials run on the CPU, with a product like an L4's."""

    def product(a, b, a_scale, *rest, **options):
        chosen = imitation.scaled_mm if a_scale.shape[1] == 1 else refusing
        return chosen(a, b, a_scale, *rest, **options)

    attempt = trial.attempt.__wrapped__
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_scaled_mm", product)
        patch.setattr(trial, "attempt", lambda recipe, _, dtype: attempt(recipe, CPU, dtype))
        patch.setattr(torch.cuda, "get_device_name", lambda _: "L4")
        yield torch.device("cuda")


def test_a_refusal_names_the_formats_that_work(gpu_with_row_scales_only):
    trial.require(recipe_for(nk.FP8()), gpu_with_row_scales_only, BF16)
    with pytest.raises(RuntimeError) as caught:
        trial.require(recipe_for(nk.NVFP4(), False), gpu_with_row_scales_only, BF16)
    assert str(caught.value) == (
        "NVFP4() with quantised inputs does not work on the L4: PyTorch refuses its product "
        "(CUBLAS_STATUS_NOT_SUPPORTED). Give quantize_model weight_only=True, or one of FP8()."
    )


def test_a_format_is_weight_only_unasked_where_its_product_is_missing(gpu_with_row_scales_only):
    places = [(CPU, BF16), (gpu_with_row_scales_only, BF16)]
    choices = {name: trial.choose(each, None, places) for name, each in FORMATS.items()}
    assert [name for name, recipe in choices.items() if not recipe.weight_only] == ["fp8"]
    with pytest.raises(RuntimeError, match="does not work on the L4"):
        trial.choose(nk.MXFP8(), False, places)


@pytest.mark.parametrize(
    ("product", "finding", "is_healthy"),
    [
        (imitation.scaled_mm, "torch._scaled_mm(,| with)", True),
        (refusing, "weight-only; torch._scaled_mm does not take it here\n", True),
        (with_scales_reversed, "weight-only; PyTorch's product is wrong", False),
    ],
)
def test_doctor_fails_only_a_wrong_product(
    product, finding, is_healthy, monkeypatch, fresh_trials, capsys
):
    monkeypatch.setattr(torch, "_scaled_mm", product)
    assert report._try_products(CPU) == is_healthy
    output = capsys.readouterr().out
    assert len(re.findall(finding, output)) == len(RECIPES)
    assert re.search(r"MXFP4\(\) +quantized_linear, weight-only\n", output)


def test_doctor_says_which_formats_this_gpu_has(cuda, monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {})
    assert nk.doctor(cuda)
    output = capsys.readouterr().out
    for format in FORMATS.values():
        (line,) = re.findall(rf"  {re.escape(recipe_for(format).name)} .*", output)
        assert ("does not take it here" not in line) == has_product(format)


def test_a_format_that_this_gpu_lacks_changes_nothing(cuda):
    missing = next(format for format in FORMATS.values() if not has_product(format))
    layer = linear(device=cuda)
    with pytest.raises(RuntimeError, match="does not work on the"):
        nk.quantize_model(layer, missing, weight_only=False)
    assert type(layer) is torch.nn.Linear

    moved = nk.QuantizedLinear(linear(), missing, weight_only=False)
    with pytest.raises(RuntimeError, match="does not work on the"):
        moved.to(cuda)
    assert moved.weight.is_cpu

    assert nk.quantize_model(layer, missing).weight_only
    nk.quantize_model(moved, missing, weight_only=True)
    x = uneven(5, IN, device=cuda)
    assert_rounds(moved.to(cuda)(x), exact_result(moved, x, missing))


def with_a_common_sign(count, width=15360):
    """Most terms of each sum have one sign, which is what a narrow accumulator does worst on."""
    stock = torch.nn.Linear(width, 256, bias=False)
    stock.weight.normal_(0.002, 0.02)
    return stock.to(BF16), torch.nn.functional.gelu(torch.randn(count, width)).to(BF16)


@pytest.mark.parametrize("count", [MOST_ROWS_FOR_OUR_KERNEL, 256])
def test_fast_accumulation_costs_less_than_the_format(count, fp8, cuda):
    stock, x = with_a_common_sign(count)
    layer = nk.QuantizedLinear(stock, fp8)
    exact = exact_result(layer, x, fp8)
    of_format = relative_error(exact, x.double() @ stock.weight.double().T)
    of_sum = relative_error(layer.to(cuda)(x.to(cuda)), exact)
    print(f"\n{count} rows: the sum and its rounding cost {of_sum:.4f}, the format {of_format:.4f}")
    assert of_sum < (2**-9 if count <= MOST_ROWS_FOR_OUR_KERNEL else of_format)
