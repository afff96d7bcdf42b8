"""A compiler sees the stock code, so it makes the graphs of a patched model that it always made."""

import inspect

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from . import zoo
from .compare import (
    Launches,
    assert_same,
    gradients,
    normal,
    relative_error,
    transposed,
    twins,
)
from .specimens import WIDTH, Gated, Mlp, Modulated, PreNorm, Scaled, block


class Recorder:
    """A backend that notes the calls in each graph."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        calls = [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]
        # This restarts the trace when it finds a symbolic float that has to be a constant.
        compiled = aot_eager(graph, inputs)
        self.graphs.append(calls)
        return compiled


def assert_same_graphs(stock, patched, use):
    """`use` compiles a model with a backend, calls it, and returns the results."""
    found = []
    for model in (stock, patched):
        backend = Recorder()
        found.append((use(model, backend), backend.graphs))
    (expected, theirs), (actual, ours) = found
    assert ours == theirs and ours
    assert_same(actual, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_from_the_first_call(dynamic, device):
    def use(model, backend):
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
        inputs = [normal(4, rows, WIDTH, device=device, dtype=torch.float32) for rows in (9, 11)]
        return [gradients(compiled, x) for x in inputs]

    assert_same_graphs(*twins(block().to(device))[:2], use)


@pytest.mark.parametrize(
    "build", [Gated, Modulated, Scaled, lambda: nn.LayerNorm(WIDTH)], ids=lambda b: b.__name__
)
@torch.no_grad()
def test_a_patched_module_compiled_by_itself(build, device):
    x, condition = normal(2, 18, WIDTH, device=device), normal(2, WIDTH, device=device)
    inputs = {Gated: (x, -x), Modulated: (x, condition)}.get(build, (transposed(x),))
    assert_same_graphs(
        *twins(build().to(device, torch.bfloat16))[:2],
        lambda model, backend: torch.compile(model, backend=backend, fullgraph=True)(*inputs),
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_twelve_blocks_compiled_one_by_one_share_a_graph(in_place):
    def use(model, backend):
        x = normal(9, WIDTH, dtype=torch.float32)
        for layer in model:
            if in_place:
                layer.compile(backend=backend, fullgraph=True)
            x = (layer if in_place else torch.compile(layer, backend=backend, fullgraph=True))(x)
        assert len(backend.graphs) == 2  # The first block's input needs no gradient.
        return x

    assert_same_graphs(*twins(nn.Sequential(*(PreNorm() for _ in range(12))))[:2], use)


def test_rows_chosen_by_a_mask():
    class Routed(Mlp):
        def forward(self, x):
            return self.act(self.a(x[x[:, 0] > 0])) * self.b(x[x[:, 0] > 0])

    x = normal(36, WIDTH, dtype=torch.float32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_graphs(
            *twins(nn.Sequential(Routed(), nn.Linear(2 * WIDTH, WIDTH), PreNorm()))[:2],
            lambda model, backend: torch.compile(model, backend=backend, fullgraph=True)(x),
        )


@pytest.mark.parametrize(
    ("build", "run"), [(zoo.qwen3, zoo.run_text), (zoo.flux, zoo.run_flux)], ids=["Qwen3", "FLUX"]
)
@torch.no_grad()
def test_real_models(build, run, device):
    def use(model, backend):
        model.compile(backend=backend, fullgraph=True)
        return run(model), run(model)

    assert_same_graphs(*twins(build().to(device).eval())[:2], use)


def test_graph_breaks():
    """Dynamo then meets each forward as a function of its own."""

    def use(model, backend):
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return torch.compile(model, backend=backend)(normal(9, WIDTH, dtype=torch.float32))

    assert_same_graphs(*twins(nn.Sequential(PreNorm(), PreNorm(), Scaled()))[:2], use)


def test_the_kernels_run_again_outside_the_compiled_function():
    _, patched, _ = twins(block())
    x = normal(9, WIDTH, dtype=torch.float32)
    torch.compile(patched, backend=Recorder(), fullgraph=True)(x)
    with Launches() as seen:
        patched(x)
    assert seen.total == 4


def test_inductor(device):
    stock, patched, _ = twins(block().to(device))
    torch.compiler.reset()
    x = transposed(normal(4, 9, WIDTH, device=device, dtype=torch.float32))
    compiled = torch.compile(patched, fullgraph=True, options={"compile_threads": 1})
    with torch.no_grad():
        assert relative_error(compiled(x), stock(x)) < 1e-5


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_under_no_grad_keeps_its_gradients(strict):
    stock, patched, _ = twins(nn.Sequential(PreNorm(), block()))
    x = normal(9, WIDTH, dtype=torch.float32)
    with torch.no_grad():
        exported = torch.export.export(patched, (x,), strict=strict).module()
    assert relative_error(exported(x), stock(x)) < 1e-5
    assert relative_error(gradients(exported, x)[0], gradients(stock, x)[0]) < 1e-5


def test_a_patched_method_holds_only_what_the_oldest_dynamo_can_trace():
    """That of torch 2.10 refuses a bound method in a closure, even if the trace never reads it."""
    _, patched, report = twins(PreNorm())
    forwards = [patched.get_submodule(name).forward.__func__ for name in report.patched]
    held = [cell.cell_contents for forward in forwards for cell in forward.__closure__]
    assert held and not any(map(inspect.ismethod, held))
