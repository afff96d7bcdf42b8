"""Probes leave no trace in the process, and a patched model holds on to nothing."""

import gc
import os
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import transformers
from torch import nn

import normkern as nk
from normkern._probe.sandbox import Sandbox
from normkern.patching.rewrite import source

from . import zoo
from .compare import Launches, assert_same, normal, twins
from .specimens import WIDTH, PreNorm, Scaled, rms


def unknown_block():
    """Nothing is known yet of new classes, so their first call probes."""
    model = PreNorm()
    model.first, model.second = (type("Norm", (Scaled,), {})() for _ in range(2))
    return model


def test_first_calls_from_four_threads(device):
    stock, patched, _ = twins(unknown_block())
    stock.to(device, torch.float16), patched.to(device, torch.float16)
    x = normal(4, 9, WIDTH, device=device, dtype=torch.float16)
    expected, barrier = stock(x), threading.Barrier(4)

    def first_call(_):
        barrier.wait()
        with Launches() as seen:
            return patched(x), seen.total

    def settings():
        return list(warnings.filters), torch.get_num_threads(), torch.get_rng_state().tolist()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # With one, a probe that asked for one would go unnoticed.
    try:
        before = settings()
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(first_call, range(4)))
        assert settings() == before
    finally:
        torch.set_num_threads(threads)
    for actual, launches in results:
        assert_same(actual, expected)
        assert launches == 3


SERVER = """
import threading, torch, normkern
model = torch.nn.LayerNorm(96)
normkern.patch(model)

def serve():
    threading.main_thread().join()
    print(model.half()(torch.ones(2, 96).half()).shape)

threading.Thread(target=serve).start()
"""


def test_a_first_call_after_the_main_thread_has_returned():
    environment = {**os.environ, "PYTHONPATH": str(Path(nk.__file__).parents[1])}
    run = subprocess.run(
        [sys.executable, "-c", SERVER], env=environment, capture_output=True, text=True
    )
    assert run.stdout == "torch.Size([2, 96])\n", run.stderr


@pytest.fixture
def without_the_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("build", "run"), [(zoo.qwen3, zoo.run_text), (zoo.flux, zoo.run_flux)], ids=["Qwen3", "FLUX"]
)
def test_del_frees_the_weights_at_once(build, run, device, without_the_cycle_collector):
    model = build().to(device)
    gc.collect()
    nk.patch(model)
    run(model)
    weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
    del model
    assert not [name for name, weight in weights.items() if weight() is not None]


def wav2vec2():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).eval()
    return model, torch.ones(1, 800)


def parametrized_parts():
    model = PreNorm()
    for part in (model.mix, model.mlp.a):
        nn.utils.parametrizations.weight_norm(part)
    nn.utils.parametrize.register_parametrization(model.second, "g", nn.Softplus())
    return model, torch.ones(2, WIDTH)


def classes_that_know_their_model():
    model = PreNorm()
    for part in (model, model.second, model.mlp.act):
        part.__class__ = type("Own", (type(part),), {"model": [model]})
    return model, torch.ones(2, WIDTH)


@pytest.mark.parametrize("build", [wav2vec2, parametrized_parts, classes_that_know_their_model])
def test_a_class_that_refers_to_its_instance_is_not_kept(build):
    model, x = build()
    assert nk.patch(model).patched
    model(x)
    weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
    del model
    gc.collect()
    assert not [name for name, weight in weights.items() if weight() is not None]


@torch.no_grad()
def test_a_call_keeps_no_input_alive(device, without_the_cycle_collector):
    _, patched, _ = twins(unknown_block().to(device))
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    references = [weakref.ref(x), weakref.ref(patched(x))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_a_registry_of_subclasses_is_left_alone():
    registry = {}

    class Registered(Scaled):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Norm(Registered):
        pass

    assert nk.patch(Norm()).patched
    assert registry == {"Norm": Norm} and not Norm.__subclasses__()


def test_a_module_that_records_into_a_global_sees_no_samples(device):
    recorded = []

    class Tap(nn.Module):
        def forward(self, x):
            recorded.append(x)
            return x

    nk.patch(nn.Sequential(Scaled(), Tap()).to(device))
    assert len(recorded) == 0


def test_a_module_that_records_into_its_class_sees_no_samples(device):
    class Tap(nn.Module):
        recorded: ClassVar = []

        def forward(self, x):
            self.recorded.append(x)
            return x

    nk.patch(Tap().to(device))
    assert len(Tap.recorded) == 0


def test_a_norm_that_counts_its_calls_goes_on_counting(device):
    counts = {"calls": 0}

    class Counted(nn.Module):
        def forward(self, x):
            counts["calls"] += 1
            return rms(x).to(x.dtype)

    model = Counted()
    nk.patch(model)
    for _ in range(3):
        model(normal(9, WIDTH, device=device))
    assert counts == {"calls": 3}


def test_a_module_that_prints_or_writes_a_file_is_not_run(tmp_path, capsys):
    path = tmp_path / "shapes.txt"

    class Logging(nn.Module):
        def forward(self, x):
            print("called")
            with open(path, "a") as file:
                file.write(f"{x.dim()}\n")
            return x

    nk.patch(Logging())
    assert not path.exists() and not capsys.readouterr().out


class Positions(nn.Module):
    def __init__(self, max_len):
        super().__init__()
        self.max_len = max_len

    def forward(self, x):
        return x + torch.ones(self.max_len, self.max_len).tril()[: x.shape[-2], : x.shape[-1]]


class Distances(Positions):
    def forward(self, x):
        return (x.unsqueeze(-1) - x.unsqueeze(-2)).square().mean(-1)


class Repeated(Positions):
    def forward(self, x):
        return x.unsqueeze(-1).expand(*x.shape, self.max_len).contiguous().mean(-1)


@pytest.mark.parametrize("cls", [Positions, Distances, Repeated])
def test_a_probes_memory_is_bounded(cls, monkeypatch):
    sizes, dispatch = [0], Sandbox.__torch_function__

    def measuring(*args, **kwargs):
        result = dispatch(*args, **kwargs)
        sizes.append(result.untyped_storage().nbytes() if type(result) is torch.Tensor else 0)
        return result

    monkeypatch.setattr(Sandbox, "__torch_function__", measuring)
    assert not nk.patch(cls(max_len=4096)).patched
    assert max(sizes) <= 2**25


def test_80_layers_take_no_more_probes_or_rewrites_than_two(monkeypatch):
    work = []

    def count(holder, name):
        function = getattr(holder, name)
        monkeypatch.setattr(holder, name, lambda *args: work.append(name) or function(*args))

    def work_for(layers):
        norm = type("Norm", (Scaled,), {})
        model = nn.Sequential(*(PreNorm() for _ in range(layers)))
        for layer in model:
            layer.first, layer.second = norm(), norm()
        work.clear()
        assert len(nk.patch(model).patched) == 4 * layers
        return sorted(work)

    count(Sandbox, "run")
    count(source, "parse")
    work_for(1)
    assert work_for(80) == work_for(2) != []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_does_not_matter(dtype, device):
    model = unknown_block().to(device)
    x = normal(9, WIDTH, device=device, dtype=torch.float32)
    torch.set_default_dtype(dtype)
    try:
        stock, patched, _ = twins(model)
        with Launches() as seen:
            assert_same(patched(x), stock(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen.total == 3
