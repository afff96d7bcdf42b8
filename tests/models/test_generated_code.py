"""The generated code can be read, and a debugger or a coverage tool sees the model's own lines."""

import ast
import gc
import importlib.util
import inspect
import linecache
import sys
import time
import traceback
import warnings

import pytest
import torch
from torch import nn

import normkern as nk
from normkern._plans import cache, generated

from . import expressions, zoo
from .compare import Launches, assert_same, normal, twins
from .expressions import ROWS, Parts
from .specimens import WIDTH, Scaled


def two_inputs(device="cpu"):
    return [normal(*ROWS, device=device, dtype=torch.float32, seed=seed) for seed in (0, 1)]


@torch.no_grad()
def test_the_report_shows_the_forward_and_its_plans():
    _, patched, report = twins(zoo.qwen3())
    zoo.run_text(patched)
    source = report.source("model.layers.0")
    forward, _, plan = ast.parse(source).body
    assert "hidden_states = self.mlp(hidden_states)" in ast.unparse(forward)
    assert "add_rmsnorm(" in ast.unparse(plan) and len(plan.body) == 2
    assert len(source.splitlines()) < 35
    assert "rmsnorm(" in report.source("model.norm")
    with pytest.raises(ValueError, match="lm_head"):
        report.source("lm_head")


def test_the_report_shows_a_processor():
    _, patched, report = twins(zoo.flux())
    zoo.run_flux(patched)
    assert "def __call__(self, attn" in report.source("transformer_blocks.0.attn")


def apply_rotary_scaled(x, factor):
    return x * factor


def test_an_argument_that_changes_in_every_call_fills_no_cache(monkeypatch):
    class Model(Parts):
        def forward(self, x, factor):
            return apply_rotary_scaled(self.norm(x), factor)

    monkeypatch.setattr(cache, "_MOST_KEYS", 8)
    _, patched, report = twins(Model())
    x = two_inputs()[0][0, :1]
    gc.collect()
    before = len(linecache.cache)
    for step in range(generated._MOST_TEXTS + 200):
        patched(x, step + 0.5)
    assert len(linecache.cache) - before < generated._MOST_TEXTS + 100
    linecache.clearcache()
    assert 0 < report.source("").count("def plan") <= 8


def test_a_shape_error_is_blamed_on_its_own_line():
    _, patched, _ = twins(expressions.PreNorm())
    a, b = two_inputs()
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        patched(a, b[:, :4])
    innermost = traceback.extract_tb(caught.tb)[-1]
    assert (innermost.name, innermost.line) == ("forward", "residual = residual + x")


class Inspected(Parts):
    def forward(self, a, b):
        total = a + b
        if a.dim() == 2:
            self.look()
        return self.norm(total)


class Stopped(Parts):
    def forward(self, a, b):
        total = a + b
        y = self.norm(total)
        breakpoint()
        return y


def test_other_code_finds_tensors_in_the_frame(monkeypatch):
    seen = []

    def look():
        seen.append(sys._getframe(1).f_locals["total"])

    monkeypatch.setattr(sys, "breakpointhook", look)
    a, b = (x[0] for x in two_inputs())
    _, inspected, report = twins(Inspected())
    assert "" in report.patched
    inspected.look = look
    inspected(a, b)
    _, stopped, report = twins(Stopped())
    assert "inspects its own variables" in report.skipped[""]
    stopped(a, b)
    assert len(seen) == 2 and all(torch.equal(total, a + b) for total in seen)


class Branching(Parts):
    def forward(self, a, b):
        """Some of its lines never run."""
        total = a + b
        if a.dim() == 5:
            total = self.dropout(
                total,
            )
            return total
        for _ in range(2):
            y = self.act(b) * b
            if y.dim() == 3:
                continue
            y = y + 1
        return self.norm(total) if a.dim() == 3 else (
            self.layer_norm(total)
        )  # fmt: skip


class BranchingLate(Parts):
    def forward(self, a, b):
        total = a + b
        with torch.no_grad():
            other = self.norm(a + b)
            if a.dim() == 5:
                other = -other
        if a.dim() == 5:
            total = -total
        return total + other


@pytest.mark.parametrize("cls", [Branching, BranchingLate])
def test_a_tracer_sees_the_lines_that_the_stock_code_runs(cls):
    source, first = inspect.getsourcelines(cls.forward)

    def lines_run(model):
        lines = set()

        def trace(frame, event, _):
            if event == "line" and frame.f_code.co_filename == __file__:
                lines.add(frame.f_lineno)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            model(*two_inputs())
        finally:
            sys.settrace(before)
        return lines & set(range(first, first + len(source)))

    stock, patched, report = twins(cls())
    assert "fused" in report.patched[""]
    assert lines_run(patched) == lines_run(stock)


def module_from(text, path):
    path.write_text(f"from {expressions.__name__} import Parts\nclass Model(Parts):\n{text}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model()


def forward_of(*lines):
    return "    def forward(self, a, b, flag=False):\n" + "".join(f"        {x}\n" for x in lines)


@pytest.mark.parametrize("edit", ["(a + b", "a + b)", '"""', "a + b\0"])
def test_a_file_that_no_longer_parses(edit, tmp_path):
    path = tmp_path / "edited.py"
    model = module_from(forward_of("return self.norm(a + b)"), path)
    path.write_text(path.read_text().replace("a + b", edit))
    assert "source" in nk.patch(model).skipped[""]


def seconds_to_patch(model):
    start = time.process_time()
    report = nk.patch(model)
    return time.process_time() - start, report


@pytest.mark.parametrize("flag", [False, True])
def test_many_optional_casts(flag, tmp_path):
    casts = ["if flag:", "    x = x.to(b.dtype)"] * 48
    stock = module_from(forward_of("x = a + b", *casts, "return self.norm(x)"), tmp_path / "a.py")
    expected = stock(*two_inputs(), flag)
    seconds, report = seconds_to_patch(stock)
    with Launches() as seen:
        assert_same(stock(*two_inputs(), flag), expected)
    assert seen.counts == {"rmsnorm" if flag else "add_rmsnorm": 1}
    assert "fused" in report.patched[""] and seconds < 5


def test_a_sum_of_400_terms_is_skipped(tmp_path):
    model = module_from(forward_of(f"return self.norm({' + '.join('a' * 400)})"), tmp_path / "a.py")
    expected = model(*two_inputs())
    assert "nested over 80 deep" in nk.patch(model).skipped[""]
    assert_same(model(*two_inputs()), expected)


def test_a_sum_of_400_statements(tmp_path):
    lines = [*["a = a + b"] * 400, "return self.norm(a)"]
    model = module_from(forward_of(*lines), tmp_path / "a.py")
    expected = model(*two_inputs())
    assert seconds_to_patch(model)[0] < 10
    with Launches() as seen:
        assert_same(model(*two_inputs()), expected)
    assert seen.counts == {"add_rmsnorm": 1}


def test_the_work_for_group_norms_grows_linearly():
    def python_calls(count):
        model, calls = nn.Sequential(*(nn.GroupNorm(2, 8) for _ in range(count))), []
        sys.setprofile(lambda _, event, __: event == "call" and calls.append(None))
        try:
            assert len(nk.patch(model).patched) == count
        finally:
            sys.setprofile(None)
        return len(calls)

    python_calls(1)
    assert python_calls(800) < 4.2 * python_calls(200)


def rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def turn(q, k, tables):
    cos, sin = tables
    return q * cos + quarter(q) * sin, k * cos + quarter(k) * sin


def quarter(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def blend(x, cos, sin):
    return x * cos + x * sin


class Unnamed(Parts):
    def spin(self, x, cos, sin):
        return x * cos + quarter(x) * sin

    def by_function(self, x, cos, sin):
        return rope(self.norm(x), cos, sin)

    def in_pairs(self, x, cos, sin):
        return turn(self.norm(x), self.other_norm(x), (cos, sin))

    def by_method(self, x, cos, sin):
        return self.spin(self.norm(x), cos, sin)

    def by_inner_function(self, x, cos, sin):
        def positions(x, cos, sin):
            return x * cos + quarter(x) * sin

        return positions(self.norm(x), cos, sin)

    def not_at_all(self, x, cos, sin):
        return blend(self.norm(x), cos, sin)


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        ("by_function", 1),
        ("in_pairs", 2),
        ("by_method", 1),
        ("by_inner_function", 1),
        ("not_at_all", 0),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_rotation_is_found_by_what_it_computes(forward, count, device):
    model = type("Model", (Unnamed,), {"forward": getattr(Unnamed, forward)})()
    stock, patched, report = twins(model.to(device, torch.bfloat16))
    shapes = (expressions.HEADS, expressions.TABLE, expressions.TABLE)
    inputs = [normal(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]
    with Launches() as seen:
        assert_same(patched(*inputs), stock(*inputs))
    assert seen.counts["rmsnorm_rope"] == count
    assert ("rotate" in report.patched.get("", "")) == bool(count)


def test_a_gate_is_found_by_what_it_computes(device):
    class Experts(nn.Module):
        def combine(self, packed):
            gate, up = packed.chunk(2, dim=-1)
            return nn.functional.silu(gate) * up

        def doubled(self, x):
            return x * 2

    stock, patched, report = twins(Experts())
    x = normal(9, WIDTH, device=device)
    with Launches() as seen:
        assert_same(patched.combine(x), stock.combine(x))
    assert seen.counts == {"act_and_mul": 1}
    assert list(report.patched) == [""] and not report.skipped


def apply_rotary_and_remember(x, cos, sin, seen):
    seen.append(x.shape)
    return rope(x, cos, sin)


def test_an_unknown_rotary_function_gets_the_callers_own_list():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = Scaled()

        def forward(self, x, seen):
            return apply_rotary_and_remember(self.norm(x), x, x, seen)

    _, patched, _ = twins(Remembering())
    lists = [[], []]
    for seen in lists:
        patched(two_inputs()[0], seen)
    assert lists == [[ROWS], [ROWS]]


def masked(x, mask):
    return (x * mask).to(x.dtype)


def test_the_search_for_rotations_warns_of_nothing(request):
    """It tries a complex table on any function, and this one casts the product."""

    class Model(Parts):
        def forward(self, x, mask):
            return masked(self.norm(x), mask)

    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nk.patch(Model())
    assert not caught
