"""`patch` sends stacked experts to `routed_experts`, wherever that gives the stock answer."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations import moe

import normkern as nk

from .compare import Launches, relative_error
from .parity import Twins
from .routing import EXPERTS, Loop, experts_of, routed
from .test_host_cost import python_calls
from .tiny import mixtures

pytestmark = pytest.mark.usefixtures("plain_backends")

MODELS = ["mixtral", "qwen3_moe", "gpt_oss"]
PATHS = ["grouped_mm", "batched_mm", "eager"]


def twins(module):
    patched = copy.deepcopy(module)
    return module, patched, nk.patch(patched)


@torch.no_grad()
def check(stock, patched, inputs, runs_op):
    """Twice, since the second call runs the first one's plan."""
    for _ in range(2):
        with Launches() as seen:
            actual = patched(*inputs)
        expected = stock(*inputs)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert seen.counts["routed_experts"] == runs_op
        if actual.dtype == torch.float32:
            assert relative_error(actual, expected) < 1e-5
        else:  # Another order of roundings changes a quarter of the values or more.
            assert (actual == expected).float().mean() > 0.9
            assert relative_error(actual, expected) < 2**-9
    return seen.counts


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_stock_roundings(name, path, device):
    stock, patched, report = twins(experts_of(name, path, device, torch.float32))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for of_routing in {dtype, torch.float32}:
            for tokens in (1, 40):
                inputs = routed(tokens, device=device, dtype=dtype, of_routing=of_routing)
                counts = check(stock.to(dtype), patched.to(dtype), inputs, runs_op=True)
                assert counts == {"routed_experts": 1}
    assert report.patched[""].startswith("routed experts, silu(gate) * up")
    assert not report.skipped and not report.fallbacks


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_eager_experts_keep_their_own_order_of_sums(name, device):
    stock, patched, report = twins(experts_of(name, "eager", device))
    assert 'set_experts_implementation("grouped_mm")' in report.skipped[""]
    # Two terms in 16 bits have only one sum.
    check(stock, patched, routed(slots=2, device=device), runs_op=True)
    assert not report.fallbacks
    counts = check(stock, patched, routed(device=device), runs_op=False)
    assert counts == {"act_and_mul": EXPERTS} and "round at steps" in report.fallbacks[""]
    check(stock, patched, routed(slots=2, device=device, of_routing=torch.float32), runs_op=False)
    inputs = routed(device=device, dtype=torch.float32)
    check(stock.float(), patched.float(), inputs, runs_op=True)


def test_the_config_is_read_in_each_call(device):
    stock, patched, _ = twins(experts_of("qwen3_moe", "eager", device))
    for path in (*PATHS, *PATHS):
        stock.config._experts_implementation = patched.config._experts_implementation = path
        check(stock, patched, routed(device=device), runs_op=path != "eager")


def test_another_implementation_is_left_and_never_probed(monkeypatch):
    calls = []

    def own(module, *inputs):
        calls.append(module)
        return moe.grouped_mm_experts_forward(module, *inputs)

    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "own", own)
    stock, patched, report = twins(experts_of("qwen3_moe"))
    stock.config._experts_implementation = patched.config._experts_implementation = "own"
    check(stock, patched, routed(), runs_op=False)
    assert "kernels of its own" in report.fallbacks[""]
    assert "kernels of its own" in nk.patch(patched).skipped[""]
    assert calls == [patched, stock] * 2


def double_products(monkeypatch, _):
    linear = moe._grouped_linear
    monkeypatch.setattr(moe, "_grouped_linear", lambda *args, **more: 2 * linear(*args, **more))


def transpose_weights(_, module):
    module.is_transposed = True
    for weight in module.parameters():
        weight.data = weight.data.mT.contiguous()


CHANGES = {
    "activation": (True, lambda _, m: setattr(m, "act_fn", nn.GELU())),
    "weights": (True, lambda _, m: setattr(m, "down_proj", nn.Parameter(-m.down_proj))),
    "layout": (True, transpose_weights),
    "unknown activation": (False, lambda _, m: setattr(m, "act_fn", nn.ReLU())),
    "hook": (False, lambda _, m: m.act_fn.register_forward_hook(lambda *call: -call[2])),
    "gate": (False, lambda _, m: setattr(m, "_apply_gate", lambda x: x[:, ::2].contiguous())),
    "class's gate": (False, lambda patch, m: patch.setattr(type(m), "_apply_gate", halves)),
    "library": (False, double_products),
    "parametrisation": (
        False,
        lambda _, m: nn.utils.parametrize.register_parametrization(m, "down_proj", nn.Tanh()),
    ),
}


def halves(self, x):
    return torch.add(*x.chunk(2, -1))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patch_takes_effect(name, monkeypatch):
    runs_op, change = CHANGES[name]
    stock, patched, report = twins(experts_of("qwen3_moe"))
    check(stock, patched, routed(), runs_op=True)
    for module in (stock, patched):
        change(monkeypatch, module)
    check(stock, patched, routed(), runs_op)
    assert bool(report.fallbacks) != runs_op


def test_a_changed_limit_takes_effect():
    stock, patched, _ = twins(experts_of("gpt_oss"))
    for stock.limit in (7.0, 0.5):
        patched.limit = stock.limit
        check(stock, patched, routed(), runs_op=True)


def test_experts_are_found_by_what_they_compute(device):
    stock, patched, report = twins(Loop().to(device, torch.bfloat16))
    assert report.patched == {"": "routed experts, gelu_tanh(gate) * up, gate second"}
    check(stock, patched, routed(device=device), runs_op=True)
    x, index, weights = routed(device=device)
    with torch.no_grad(), Launches() as seen:
        assert torch.equal(patched(x, shares=weights, chosen=index), patched(x, index, weights))
    assert seen.counts == {"routed_experts": 2}


class Renormalises(Loop):
    def finish(self, total, shares):
        return total / shares.sum(1, keepdim=True)


class ClampsItsResult(Loop):
    def finish(self, total, shares):
        return total.clamp(-60000, 60000)


class DropsOut(Loop):
    def finish(self, total, shares):
        return F.dropout(total, 1e-9, self.training)


class SkipsSmallShares(Loop):
    def finish(self, total, shares):
        return total.masked_fill(shares.abs().amax(1, keepdim=True) < 1e-9, 0)


class BranchesOnTheTokens(Loop):
    def finish(self, total, shares):
        return total * 2 if total.shape[0] > 1000 else total


class HasACapacity(Loop):
    def served(self, tokens, places):
        return tokens[:1000], places[:1000]


class CountsUpToACapacity(Loop):
    def served(self, tokens, places):
        kept = torch.arange(tokens.shape[0], device=tokens.device) < 1000
        return tokens[kept], places[kept]


class HasAnOddExpert(Loop):
    def expert(self, rows, expert):
        return Loop.expert(self, rows, expert) * (2 if expert == 2 else 1)


class HasAnIdentityExpert(Loop):
    def expert(self, rows, expert):
        return rows if expert == EXPERTS else Loop.expert(self, rows, expert)


class CountsItsCalls(Loop):
    def finish(self, total, shares):
        self.calls = 1
        return total


@pytest.mark.parametrize(
    "cls",
    [cls for cls in Loop.__subclasses__() if cls.__module__ == __name__],
    ids=lambda cls: cls.__name__,
)
def test_what_differs_is_left_even_if_no_sample_shows_it(cls):
    stock, patched, report = twins(cls().bfloat16().eval())
    assert "its experts run as written" in report.skipped[""]
    assert "calls" not in vars(patched)
    check(stock, patched, routed(), runs_op=False)


class Tagged(torch.Tensor):
    pass


def test_calls_that_the_op_does_not_take(device):
    x, index, weights = routed(device=device)
    stock, patched, report = twins(experts_of("qwen3_moe", device=device))
    check(stock, patched, (x.as_subclass(Tagged), index, weights), runs_op=False)
    assert "not plain tensors" in report.fallbacks[""]
    check(stock, patched, (x.float(), index, weights), runs_op=False)
    assert "another dtype" in report.fallbacks[""]
    with torch.no_grad(), pytest.raises(TypeError):
        patched(x, index)


@pytest.mark.parametrize("path", PATHS[:2])
def test_autocast(path, device):
    stock, patched, _ = twins(experts_of("qwen3_moe", path, device, torch.float32))
    with torch.autocast(device.type, torch.bfloat16):
        check(stock, patched, routed(device=device, dtype=torch.float32), runs_op=False)
        check(stock.bfloat16(), patched.bfloat16(), routed(device=device), runs_op=True)


def test_experts_of_one_rank_ignore_those_of_the_others():
    stock, patched, _ = twins(experts_of("qwen3_moe"))
    stock._is_expert_parallel = patched._is_expert_parallel = True
    x, index, weights = routed()
    index[::2, 1], weights[::2, 1] = EXPERTS, 0
    check(stock, patched, (x, index, weights), runs_op=True)


def test_a_skipped_activation_is_called():
    stock = experts_of("qwen3_moe")
    _, patched, _ = twins(stock)
    assert "matches skip" in nk.patch(patched, skip=["act_fn"]).skipped[""]
    assert not check(stock, patched, routed(), runs_op=False)


def test_float64():
    stock, patched, report = twins(experts_of("qwen3_moe", "batched_mm", dtype=torch.float64))
    assert "float64" in report.skipped[""]
    check(stock, patched, routed(dtype=torch.float64), runs_op=False)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", MODELS)
def test_training_fuses_the_gate_alone(name, path, device):
    tiny = mixtures.build(name)
    tiny.model.set_experts_implementation(path)
    both = Twins(tiny, device)
    both.check_answers(in_bf16=False)
    with Launches() as seen:
        both.patched.model.layers[0].mlp.experts(*routed(device=device, dtype=torch.float32))
    assert seen.counts == {"act_and_mul": EXPERTS if path == "eager" else 1}
    assert set(both.report.fallbacks.values()) == {"experts that need a gradient run as written"}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    stock, patched, _ = twins(experts_of("gpt_oss", dtype=torch.float32))
    x, index, weights = routed(dtype=torch.float32)
    for module in (stock, patched):
        y = checkpoint(module, x.requires_grad_(), index, weights, use_reentrant=is_reentrant)
        y.square().sum().backward()
    for ours, theirs in zip(patched.parameters(), stock.parameters()):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


def test_the_weights_are_not_read_and_no_other_model_changes():
    with torch.device("meta"):
        outline = Loop()
    assert "routed experts" in nk.patch(outline).patched[""]
    stock, patched, _ = twins(experts_of("qwen3_moe"))
    assert patched.config.to_dict() == stock.config.to_dict()
    check(patched, stock, routed(), runs_op=False)


def test_copies_and_unpatch():
    stock, patched, _ = twins(experts_of("gpt_oss"))
    check(stock, patched, routed(), runs_op=True)
    duplicate, file = copy.deepcopy(patched), io.BytesIO()
    torch.save(patched, file)
    file.seek(0)
    check(stock, torch.load(file, weights_only=False), routed(), runs_op=False)
    nk.patch(patched)
    check(stock, patched, routed(), runs_op=True)
    nk.unpatch(patched)
    assert not check(stock, patched, routed(), runs_op=False)
    patched.down_proj.data.zero_()
    check(stock, duplicate, routed(), runs_op=True)
    gc.disable()
    try:
        weight = weakref.ref(duplicate.down_proj)
        del duplicate
        assert weight() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_a_compiler_sees_the_stock_code():
    stock, patched, _ = twins(experts_of("qwen3_moe", "batched_mm"))
    graphs = []
    for module in (stock, patched):
        torch.compiler.reset()
        backend = lambda graph, _: graphs.append([n.target for n in graph.graph.nodes]) or graph  # noqa: E731
        torch.compile(module, backend=backend, fullgraph=True)(*routed())
    assert len(graphs[0]) == len(graphs[1]) and not any("normkern" in str(n) for n in graphs[1])


@pytest.mark.parametrize("name", MODELS)
def test_generate(name, device):
    """On a GPU, transformers 5.17 changes the implementation for the decoding steps."""
    stock, patched, report = twins(mixtures.build(name).model.to(device))
    prompt = torch.arange(20, 29, device=device)[None]
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    with Launches() as seen:
        assert torch.equal(patched.generate(prompt, **options), stock.generate(prompt, **options))
    assert seen.counts["routed_experts"] == 4 * len(stock.model.layers)
    assert not any(name.endswith("experts") for name in report.fallbacks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_cuda_graph_follows_the_routing(name, tokens, dtype, cuda):
    stock, patched, _ = twins(experts_of(name, device=cuda, dtype=dtype))
    inputs, graph = routed(tokens, device=cuda, dtype=dtype), torch.cuda.CUDAGraph()
    patched(*inputs)
    with torch.cuda.graph(graph):
        y = patched(*inputs)
    for held, new in zip(inputs, routed(tokens, device=cuda, dtype=dtype, seed=5)):
        held.copy_(new)
    graph.replay()
    assert torch.equal(y, patched(*inputs))
    check(stock, patched, inputs, runs_op=True)


@torch.no_grad()
def test_a_call_makes_fewer_python_calls_than_the_stock_one():
    stock, patched, _ = twins(experts_of("qwen3_moe"))
    inputs = routed(1)
    for module in (stock, patched):
        module(*inputs)
    (theirs, _), (ours, launches) = (python_calls(each, *inputs) for each in (stock, patched))
    print(f"\n{ours} Python calls, and {theirs} in the stock module")
    assert launches == 1 and ours < theirs
