"""A patched model compiles into one graph that calls the kernels."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from . import zoo
from .compare import (
    PREFIX,
    assert_same,
    assert_same_gradients,
    normal,
    relative_error,
    transposed,
    twins,
)
from .specimens import WIDTH, Gated, Modulated, Scaled, block


class Recorder:
    """A backend that counts normkern's operators in each graph."""

    def __init__(self):
        torch.compiler.reset()
        self.counts = []

    def __call__(self, graph, inputs):
        count = sum(PREFIX.rstrip(":") in str(node.target) for node in graph.graph.nodes)
        # This restarts the trace when it finds a symbolic float that has to be a constant.
        compiled = aot_eager(graph, inputs)
        self.counts.append(count)
        return compiled


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_from_the_first_call(dynamic, device):
    stock, patched, _ = twins(block().to(device))
    backend = Recorder()
    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (9, 11 if dynamic else 9):
        x = normal(4, rows, WIDTH, device=device, dtype=torch.float32)
        assert_same_gradients(compiled, stock, x)
    assert backend.counts == [4]


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_gates_modulation_and_layouts(dynamic, device):
    x, condition = normal(2, 18, WIDTH, device=device), normal(2, WIDTH, device=device)
    cases = [(Gated(), (x, -x)), (Modulated(), (x, condition)), (Scaled(), (transposed(x),))]
    for module, inputs in cases:
        stock, patched, _ = twins(module.to(device, torch.bfloat16))
        backend = Recorder()
        compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=dynamic)
        assert_same(compiled(*inputs), stock(*inputs))
        assert backend.counts == [1]


def test_calls_that_the_kernels_refuse_compile_too():
    stock, patched, _ = twins(Gated())
    backend = Recorder()
    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=False)
    x = normal(36, WIDTH, dtype=torch.float32)
    for inputs in ((x.double(),), (x, x[:1])):
        assert_same(compiled(*inputs), stock(*inputs))
    assert backend.counts == [0, 0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_compiled_one_by_one_share_a_graph_only_if_they_agree(dynamic):
    stock, patched, _ = twins(nn.Sequential(*(Scaled(floor=f) for f in (1e-6, 1e-6, 0.5, 0.1))))
    backend = Recorder()
    x = normal(36, WIDTH, dtype=torch.float32)
    for theirs, ours in zip(stock, patched):
        compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=dynamic)
        assert_same(compiled(x), theirs(x))
    assert backend.counts == [1, 1, 1]


def test_autocast_is_seen_by_a_compiled_norm(device):
    stock, patched, _ = twins(nn.Sequential(nn.LayerNorm(WIDTH)).to(device, torch.bfloat16))
    backend = Recorder()
    compiled = torch.compile(patched, backend=backend, fullgraph=True)
    x = normal(36, WIDTH, device=device)
    for enabled in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            assert_same(compiled(x), stock(x))
    assert backend.counts == [1, 1]


@torch.no_grad()
def test_a_transformers_model(device):
    stock, patched, _ = twins(zoo.gemma3().to(device).eval())
    backend = Recorder()
    patched.compile(backend=backend, fullgraph=True)
    assert relative_error(zoo.run_text(patched), zoo.run_text(stock)) < 2e-5
    assert backend.counts == [15]


def test_graph_breaks_and_the_recompile_limit():
    """Dynamo then meets our functions one at a time, and runs some of them uncompiled."""
    stock, patched, _ = twins(nn.Sequential(*(Scaled(floor=10.0**-i) for i in range(4)), block()))
    for module in patched:
        module.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    x = normal(9, WIDTH, dtype=torch.float32)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert relative_error(torch.compile(patched, backend="eager")(x), stock(x)) < 1e-5


def test_inductor(device):
    stock, patched, _ = twins(block().to(device))
    torch.compiler.reset()
    x = transposed(normal(4, 9, WIDTH, device=device, dtype=torch.float32))
    compiled = torch.compile(patched, fullgraph=True, options={"compile_threads": 1})
    with torch.no_grad():
        assert relative_error(compiled(x), stock(x)) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    stock, patched, _ = twins(block())
    x = normal(9, WIDTH, dtype=torch.float32)
    exported = torch.export.export(patched, (x,), strict=strict).module()
    assert relative_error(exported(x), stock(x)) < 1e-5
