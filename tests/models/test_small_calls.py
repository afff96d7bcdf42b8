"""On a small input, a module whose kernels would not pay runs PyTorch's own ops."""

import copy
import functools
import math
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from transformers.models.bert.modeling_bert import BertSelfOutput
from transformers.models.llama.modeling_llama import LlamaMLP

import normkern as nk
from normkern.patching import payoff

from . import expressions
from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH

pytestmark = [pytest.mark.real_thresholds, pytest.mark.usefixtures("large_rows")]


@pytest.fixture
def large_rows(monkeypatch, device):
    """How many bf16 rows are a large tensor. The CPU gets a limit as a GPU has one."""
    monkeypatch.setitem(payoff.LARGE_BYTES, -1, 2**16)
    large_bytes = payoff.LARGE_BYTES[torch.empty(0, device=device).get_device()]
    assert 2**16 <= large_bytes <= 2**24
    return math.ceil(large_bytes / (2 * WIDTH))


def launches(stock, patched, *inputs, **keywords):
    for _ in range(2):
        with Launches() as seen:
            assert_same(patched(*inputs, **keywords), stock(*inputs, **keywords))
    return seen.total


@torch.no_grad()
def test_a_norm_that_is_one_op_runs_as_it_is_until_its_input_is_large(large_rows, device):
    small, large = (normal(rows, WIDTH, device=device) for rows in (large_rows - 1, large_rows))
    stock, patched, report = twins(nn.LayerNorm(WIDTH).to(device, torch.bfloat16))
    assert launches(stock, patched, large) == 1 and not report.fallbacks
    assert launches(stock, patched, small) == 0 and "as fast" in report.fallbacks[""]
    assert launches(stock, patched, input=small) == 0
    nk.patch(patched, fuse_small=True)
    assert launches(stock, patched, small) == 1


@pytest.mark.parametrize(("cls", "when_small"), [("PostNorm", 0), ("PreNorm", 1)])
def test_a_small_input_is_fused_only_around_a_norm_of_many_ops(cls, when_small, large_rows, device):
    stock, patched, _ = twins(getattr(expressions, cls)().to(device, torch.bfloat16))
    for rows, expected in ((9, when_small), (large_rows, 1)):
        inputs = [normal(rows, WIDTH, device=device, seed=seed) for seed in (0, 1)]
        assert launches(stock, patched, *inputs) == expected


def test_an_mlp_is_judged_by_its_inner_width_and_only_with_a_gradient(large_rows, device):
    config = transformers.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=1
    )
    stock, patched, _ = twins(LlamaMLP(config).to(device, torch.bfloat16))
    small, large = (normal(rows, WIDTH, device=device) for rows in (9, large_rows // 4 + 1))
    assert (launches(stock, patched, small), launches(stock, patched, large)) == (0, 1)
    with torch.no_grad():
        assert launches(stock, patched, small) == 1


def test_a_copy_of_the_dict_uses_its_own_weights_on_a_small_input(device):
    _, patched, _ = twins(nn.LayerNorm(WIDTH).to(device, torch.bfloat16))
    twin = object.__new__(nn.LayerNorm)
    vars(twin).update(vars(patched), _parameters=copy.deepcopy(patched._parameters))
    nn.init.zeros_(twin.weight), nn.init.ones_(twin.bias)
    assert (twin(normal(9, WIDTH, device=device)) == 1).all()


def bert_output(device):
    config = transformers.BertConfig(hidden_size=WIDTH, hidden_dropout_prob=0.0)
    stock, patched, _ = twins(BertSelfOutput(config).to(device, torch.bfloat16))
    return stock, patched, [normal(9, WIDTH, device=device, seed=seed) for seed in (0, 1)]


def hook(module, _):
    module.register_forward_hook(lambda _, args, result: 2 * result)


def wrapper(module, _):
    inner = module.forward

    @functools.wraps(inner.__func__)
    def doubled(_, x):
        return 2 * inner(x)

    module.forward = MethodType(doubled, module)


def subclass(module, _):
    inner = type(module).forward
    module.__class__ = type("Doubled", (type(module),), {"forward": lambda *a: 2 * inner(*a)})


def class_forward(module, monkeypatch):
    inner = type(module).forward
    monkeypatch.setattr(type(module), "forward", lambda *args: inner(*args).flip(-1))


@pytest.mark.parametrize("name", ["dense", "LayerNorm"])
@pytest.mark.parametrize("change", [hook, wrapper, subclass, class_forward])
def test_a_change_to_a_part_takes_effect(change, name, device, monkeypatch):
    stock, patched, inputs = bert_output(device)
    before = patched(*inputs)
    assert torch.equal(before, stock(*inputs))
    for model in [stock] if change is class_forward else [stock, patched]:
        change(model.get_submodule(name), monkeypatch)
    assert torch.equal(patched(*inputs), stock(*inputs))
    assert not torch.equal(patched(*inputs), before)


def test_a_forward_that_a_notebook_has_reloaded_takes_effect(device, monkeypatch):
    _, patched, inputs = bert_output(device)
    patched(*inputs)
    monkeypatch.setattr(BertSelfOutput.forward, "__code__", (lambda self, x, y: y).__code__)
    assert patched(*inputs) is inputs[1]


class Enlarging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.norm(residual + x)


def test_a_large_tensor_inside_a_small_call_still_gets_its_norms_kernel(large_rows, device):
    stock, patched, _ = twins(Enlarging().to(device, torch.bfloat16))
    x, residual = (normal(rows, WIDTH, device=device) for rows in (1, large_rows))
    assert launches(stock, patched, x, residual) == 1


def test_a_first_argument_that_is_not_a_dense_tensor(device):
    stock, patched, _ = twins(Enlarging().to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    for first in (x.to_sparse(), 2.0):
        assert_same(patched(first, x), stock(first, x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@torch.enable_grad()
def test_a_trace_of_a_small_call_passes_its_own_check(device):
    config = transformers.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=WIDTH, num_attention_heads=1
    )
    stock, patched, _ = twins(LlamaMLP(config).to(device, torch.bfloat16))
    x = normal(9, WIDTH, device=device)
    assert torch.equal(torch.jit.trace(patched, x)(2 * x), stock(2 * x))
