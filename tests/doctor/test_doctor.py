"""`doctor()` passes a sound installation, and fails every kind of unsound one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import normkern
from normkern._doctor import builds, checks, report, timing
from normkern._doctor.samples import Sample
from normkern._jit import BuildError
from normkern.ops import rmsnorm
from normkern.ops.linear import joined

# The operators without a public function, and the module in which their checks look them up.
INTERNAL = {
    "modulated_norm": checks,
    "joined_linear": joined,
    "gated_linear": joined,
    "write_cache": checks,
}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(report, "SAMPLES", [Sample(64, 1024, torch.bfloat16)])
    monkeypatch.setattr(timing, "_CPU_ROWS", 8)


def run_module(*arguments):
    path = [str(Path(__file__).parents[2] / "torch-ext"), *sys.path]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, "-m", "normkern", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def spoil_first_call(monkeypatch, module, name, spoil):
    """The first call is the one under test; the CPU's, to compare it with, comes later."""
    sound = getattr(module, name)

    def spoilt(*args, **kwargs):
        monkeypatch.setattr(module, name, sound)
        result = sound(*args, **kwargs)
        spoil(args[0] if result is None else result)
        return result

    monkeypatch.setattr(module, name, spoilt)


def flip_one_sign(result):
    result = result[0] if isinstance(result, tuple) else result
    data = result.data.view(torch.uint8) if result.data.element_size() == 1 else result.data
    if data.dtype == torch.uint8:
        data[-1, -1] ^= 0x80
    else:
        last_row = data[-1].view(-1)
        last_row[last_row.abs().argmax()] *= -1


def test_the_command_passes(device):
    result = run_module("--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok\n") == len(checks.CHECKS)
    assert torch.__version__ in result.stdout and "of a copy" in result.stdout
    assert ("No CUDA kernel was checked" in result.stdout) == (device.type == "cpu")


def test_the_command_fails_without_a_traceback():
    result = run_module("--device", "cuda:99")
    assert result.returncode == 1
    assert "FAILED" in result.stdout and "Traceback" not in result.stderr


def test_every_op_has_a_check():
    homes = {name: getattr(value, "__module__", "") for name, value in vars(normkern).items()}
    ops = {name for name in normkern.__all__ if ".ops." in homes.get(name, "")}
    assert ops | set(INTERNAL) == set(checks.CHECKS)


@pytest.mark.parametrize("name", checks.CHECKS)
def test_one_wrong_element_fails(name, device, brief, monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {name: checks.CHECKS[name]})
    module = INTERNAL.get(name) or sys.modules[getattr(normkern, name).__module__]
    spoil_first_call(monkeypatch, module, name, flip_one_sign)
    assert not normkern.doctor(device)
    output = capsys.readouterr().out
    assert f"{name:<20}FAILED on 64 x 1024 bfloat16" in output
    assert any(sign in output for sign in ("relative error", "wrong in 1 of", "differs in 1 of"))


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_gradient_fails_that_op_alone(factor, device, brief, monkeypatch, capsys):
    sound, factors = rmsnorm.gated_rmsnorm, [factor]

    def spoilt(x, gate, weight):
        if weight.requires_grad and factors:
            weight.register_hook(lambda gradient: gradient * factors.pop())
        return sound(x, gate, weight)

    monkeypatch.setattr(rmsnorm, "gated_rmsnorm", spoilt)
    assert not normkern.doctor(device)
    output = capsys.readouterr().out
    assert "the gradient of weight" in output and "FAILED: 1 of" in output


def test_the_callers_state_neither_matters_nor_changes(device, brief, request):
    def random_state():
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    before, threads = random_state(), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    with torch.inference_mode():
        assert normkern.doctor(device)
    assert torch.equal(random_state(), before)
    assert torch.get_num_threads() == 2


def test_it_takes_little_memory(cuda):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert normkern.doctor(cuda)
    assert torch.cuda.max_memory_allocated() - before < 256 * 2**20


@pytest.mark.parametrize("library", [None, Path("prebuilt.abi3.so")])
def test_a_load_failure_is_reported(library, monkeypatch, capsys):
    def load():
        raise BuildError("found no suitable nvcc")

    gpu = SimpleNamespace(name="GB10", major=12, minor=1, multi_processor_count=48, total_memory=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(builds, "load", load)
    monkeypatch.setattr(builds, "prebuilt_library", lambda: library)
    assert not normkern.doctor("cuda")
    output = capsys.readouterr().out
    assert "GB10, sm_121, 48 SMs" in output and "found no suitable nvcc" in output
    assert ('revision="v1-jit"' in output) == (library is not None)


def test_a_gpu_that_torch_cannot_use_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(report, "_DRIVER_NODE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not normkern.doctor()
    assert "torch sees no GPU" in capsys.readouterr().out
