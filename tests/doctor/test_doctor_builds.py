"""What `doctor()` says of a build, on GPUs that need not be present."""

import json

import pytest
import torch

from normkern._doctor import builds, report, timing
from normkern._jit.targets import Target

RELEASE = ["7.5", "8.0", "8.9", "9.0+PTX", "10.0a", "12.0a", "12.1a"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "PACKAGE", tmp_path)
    monkeypatch.setattr(builds, "add_op_namespace_prefix", "_normkern_cuda_1a2b::{}".format)
    return tmp_path


def load_prebuilt(package, **backend):
    (package / "_normkern_cuda_1a2b.abi3.so").touch()
    (package / "metadata.json").write_text(json.dumps({"backend": {"type": "cuda", **backend}}))
    return builds.load()


@pytest.mark.parametrize(
    ("archs", "capability", "code", "fp4"),
    [
        (RELEASE, 86, "sm_80", "in software"),
        (RELEASE, 90, "sm_90", "in software"),
        (RELEASE, 100, "sm_100a", "in hardware"),
        (RELEASE, 103, "compute_90", "in software"),
        (RELEASE, 121, "sm_121a", "in hardware"),
        (["9.0+PTX", "12.0a"], 121, "compute_90", "in software"),
        (["12.1"], 121, "sm_121", "in software"),
        (["12.0f"], 121, "sm_120f", "in hardware"),
        (["9.0a"], 90, "sm_90a", "in software"),
        (["8.0"], 121, "nothing", "unknown"),
    ],
)
def test_the_code_that_a_gpu_runs(package, archs, capability, code, fp4):
    build = load_prebuilt(package, archs=archs)
    assert build.describe_code(capability).split()[0] == code
    assert build.describe_fp4(capability).startswith(fp4)


def test_a_binary_without_architectures_in_its_metadata(package):
    build = load_prebuilt(package)
    assert build.description.startswith("prebuilt") and 'revision="v1-jit"' in build.description
    assert build.describe_code(121).startswith("unknown")


@pytest.mark.parametrize(("from_hub", "why"), [(False, "checkout"), (True, "no binary matched")])
def test_a_jit_build(package, monkeypatch, from_hub, why):
    if from_hub:
        (package / "metadata.json").write_text("{}")
    libraries = {name: package / "cache" / name / f"{name}.so" for name in ("common", "family")}
    monkeypatch.setattr(builds, "load_kernels", lambda: libraries)
    monkeypatch.setattr(builds, "choose_targets", lambda: [Target.native(121)])
    build = builds.load()
    assert build.description.startswith("JIT") and why in build.description
    assert build.library == package / "cache"
    assert build.describe_fp4(121) == "in hardware"


@pytest.mark.parametrize("arch", ["sm_121a", ""])
def test_without_a_gpu_the_doctor_builds_only_for_a_named_target(
    package, arch, monkeypatch, capsys
):
    monkeypatch.setenv("NORMKERN_ARCH", arch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(builds, "load_kernels", lambda: {"common": package / "common.so"})
    monkeypatch.setattr(report, "SAMPLES", [])
    monkeypatch.setattr(timing, "_CPU_ROWS", 8)
    assert report.doctor("cpu")
    assert (str(package) in capsys.readouterr().out) == bool(arch)
