"""The op rounds where transformers' `grouped_mm` path does. Only the order of a sum differs."""

import pytest
import torch

import normkern as nk
from ops.families.linear.bounds import assert_within, exact
from ops.reference.formulas import in_fp64
from ops.support.compare import assert_near, differences, named
from ops.support.marks import each
from ops.support.tensors import BF16, FP16, FP32

from .bounds import in_eager, result_interval
from .mixtures import GPT_OSS, Experts, Routing
from .paths import EXPERTS, FEW, TILES, paths_on

HIDDEN, INNER = 288, 160
# Another order flips the rounding of a few sums. Any other rounding step changes over a fifth.
LEAST_SHARE = 0.98


def stock_experts(is_gpt_oss, weights, dtype):
    """An experts module of transformers with these weights, decoded if they are quantised."""
    models = pytest.importorskip("transformers").models
    sizes = {"hidden_size": HIDDEN, "experts_implementation": "grouped_mm"}
    if is_gpt_oss:
        config = models.gpt_oss.GptOssConfig(
            intermediate_size=INNER, num_local_experts=EXPERTS, **sizes
        )
        module = models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
        module.limit = GPT_OSS["limit"]
    else:
        config = models.qwen3_moe.Qwen3MoeConfig(
            moe_intermediate_size=INNER, num_experts=EXPERTS, **sizes
        )
        module = models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    for name, weight in weights.items():
        stack, values = name.removesuffix("_bias"), exact(weight).to(dtype)
        values = values.mT if is_gpt_oss and stack == name else values
        parameter = torch.nn.Parameter(values.contiguous(), requires_grad=False)
        setattr(module, name.replace(stack, f"{stack}_proj"), parameter)
    return module


def equal_share(found, expected):
    return 1 - differences(found, expected).double().mean().item()


@pytest.mark.parametrize("routing_dtype", [None, FP32], ids=["qwen", "mixtral"])
@each("dtype", {"bf16": BF16, "fp16": FP16})
@each("kind", {"plain": "plain", "gpt-oss": "transposed", "nvfp4": "nvfp4", "fp8": "fp8-rows"})
def test_most_elements_have_the_bits_of_transformers(kind, dtype, routing_dtype, device, use_plan):
    """The first product is exact, since a gate that flips would change every column of its row."""
    is_gpt_oss = kind == "transposed"
    experts = Experts(kind, dtype, HIDDEN, INNER, dtype if is_gpt_oss else None, is_exact=True)
    weights, options = experts.weights(EXPERTS, device), GPT_OSS if is_gpt_oss else {}
    stock = stock_experts(is_gpt_oss, weights, dtype)
    for name, path in paths_on(device).items():
        use_plan(path.plan)
        tokens = path.tokens(experts, device, routing_dtype=routing_dtype)
        found = nk.routed_experts(**tokens, **weights, **options)
        share = equal_share(found, stock(*(tensor.clone() for tensor in tokens.values())))
        assert share >= LEAST_SHARE, f"{name}: only {share:.2%} of elements are bit-equal"


def in_fp32(arguments, names):
    return {**arguments, **{name: arguments[name].float() for name in names}}


def without_last_column(arguments, name):
    return {**arguments, name: torch.nn.functional.pad(arguments[name][..., :-1], (0, 1))}


FAULTS = {
    "no rounding inside": lambda given: in_fp32(given, ["input", "gate_up", "down"]),
    "an unrounded weighting": lambda given: in_fp32(given, ["routing_weights"]),
    "a column lost in gate_up": lambda given: without_last_column(given, "gate_up"),
    "a column lost in down": lambda given: without_last_column(given, "down"),
    "a slot lost": lambda given: without_last_column(given, "routing_weights"),
    "no limit": lambda given: {**given, "limit": None},
    "another expert's bias": lambda given: {**given, "down_bias": given["down_bias"].roll(1, 0)},
}


@each("fault", FAULTS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_the_bound_and_the_share_take_eager_code_and_refuse_a_fault(dtype, fault):
    experts = Experts("plain", dtype, HIDDEN, INNER, dtype, is_exact=True)
    arguments = {**experts.arguments(FEW, "cpu"), **GPT_OSS}
    interval, right = result_interval(**arguments, is_exact=True), in_eager(**arguments)
    assert_within(right, interval, "eager code")
    wrong = in_eager(**fault(arguments)).to(dtype)
    assert interval.excludes(wrong).any()
    assert equal_share(wrong, right) < 0.8


@each("routing", {"one token": Routing(1, 4, EXPERTS), "many": TILES})
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_ordinary_values_are_as_near_to_fp64_as_transformers(dtype, routing, device):
    experts = Experts("plain", dtype, HIDDEN, INNER)
    tokens, weights = experts.tokens(routing, device), experts.weights(EXPERTS, device)
    results = (
        nk.routed_experts(**tokens, **weights),
        stock_experts(False, weights, dtype)(*tokens.values()),
    )
    ours, theirs = ((result - in_eager(**in_fp64(tokens | weights))).norm() for result in results)
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("kind", ["plain", "fp8-groups", "nvfp4"])
def test_every_bit_of_an_fp32_input_counts(kind, device):
    for routing in (FEW, TILES):
        arguments = Experts(kind, FP32, bias_dtype=FP32).arguments(routing, device)
        assert_near(named(nk.routed_experts(**arguments)), named(in_eager(**in_fp64(arguments))))
