"""The targets, nvcc and job count chosen on machines that CI does not have."""

import os

import pytest

from normkern._jit import BuildError, jobs, toolchain
from normkern._jit.targets import Target, choose_targets

T4 = ("Tesla T4", 7, 5)
A10 = ("NVIDIA A10", 8, 6)
H100 = ("NVIDIA H100", 9, 0)
B200 = ("NVIDIA B200", 10, 0)
GB10 = ("NVIDIA GB10", 12, 1)
GIB = 2**30


@pytest.mark.parametrize(
    ("gpus", "arch", "expected"),
    [
        ([H100, H100], "", "sm_90"),
        ([GB10], "", "sm_121a"),
        ([B200, T4], "", "sm_75 sm_100a"),
        ([A10], "sm_80", "sm_80"),
        ([GB10], "compute_75", "compute_75"),
        ([GB10], "sm_120f", "sm_120f"),
        ([], "sm_121a, sm_90", "sm_90 sm_121a"),
    ],
)
def test_targets(set_gpus, monkeypatch, gpus, arch, expected):
    set_gpus(*gpus)
    monkeypatch.setenv("NORMKERN_ARCH", arch)
    assert " ".join(map(str, choose_targets())) == expected


@pytest.mark.parametrize(
    ("gpus", "arch", "message"),
    [
        ([GB10], "sm_90,sm_120a", r"GB10 \(sm_121\) cannot run .* sm_90, sm_120a\. Add sm_121a"),
        ([GB10], "compute_100f", "GB10.*cannot run"),
        ([H100], "sm_80", "H100.*cannot run"),
        ([A10], "sm_89", "A10.*cannot run"),
        ([H100, T4], "compute_80", "T4.*cannot run"),
        ([("Tesla V100", 7, 0)], "", "sm_75 or later.*V100"),
        ([], "", "no CUDA GPU"),
        ([H100], "9.0", "'9.0' is not a CUDA target.*NORMKERN_ARCH"),
    ],
)
def test_a_gpu_without_a_target_is_found_before_any_launch(
    set_gpus, monkeypatch, gpus, arch, message
):
    set_gpus(*gpus)
    monkeypatch.setenv("NORMKERN_ARCH", arch)
    with pytest.raises(BuildError, match=message):
        choose_targets()


@pytest.fixture
def install_nvcc(tmp_path, monkeypatch, write_script):
    """Hides the machine's toolkits, and installs imitations in `home`, `path` or pip's folder."""
    is_file = os.path.isfile
    monkeypatch.setattr(os.path, "isfile", lambda p: str(tmp_path) in str(p) and is_file(p))
    monkeypatch.setattr(toolchain, "_driver_major", lambda: 13)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.syspath_prepend(tmp_path)

    def install_nvcc(folder, version, newest):
        answers = f"echo V{version} compute_90 compute_{newest}"
        return write_script(tmp_path / folder / "bin/nvcc", answers)

    return install_nvcc


def nvcc_for_gb10():
    return toolchain.find_nvcc([Target.parse("sm_121a")]).path


def test_nvcc_is_taken_from_cuda_home_then_path_then_pip(install_nvcc):
    for folder in ("nvidia/cu13", "path", "home"):
        preferred = install_nvcc(folder, "13.0.88", 121)
        assert nvcc_for_gb10() == preferred


def test_an_old_or_broken_nvcc_is_passed_over(install_nvcc):
    install_nvcc("home", "12.8.93", 120)
    install_nvcc("path", "13.0.88", 121).write_text("#!/bin/sh\nexit 1\n")
    suitable = install_nvcc("nvidia/cu13", "13.0.88", 121)
    assert nvcc_for_gb10() == suitable


def test_no_nvcc_says_what_to_install(install_nvcc):
    with pytest.raises(BuildError, match=r"(?s)no suitable nvcc.*Install the CUDA toolkit"):
        nvcc_for_gb10()


def test_an_nvcc_too_old_for_gb10_says_what_to_install(install_nvcc):
    install_nvcc("home", "12.8.93", 120)
    with pytest.raises(BuildError, match=r"(?s)12\.8\.93, which does not know sm_121a.*12\.9"):
        nvcc_for_gb10()


def test_an_nvcc_too_new_for_the_driver_is_refused(install_nvcc):
    install_nvcc("home", "14.0.1", 121)
    with pytest.raises(BuildError, match="driver runs only CUDA 13"):
        nvcc_for_gb10()


@pytest.mark.parametrize(
    ("free_gib", "container_limit", "expected"),
    [(120, "max", 20), (12, "max", 4), (1, "max", 1), (120, 6 * GIB, 2)],
)
def test_twenty_cores_get_as_many_jobs_as_memory_allows(
    tmp_path, monkeypatch, free_gib, container_limit, expected
):
    (tmp_path / "meminfo").write_text(f"MemTotal: 1 kB\nMemAvailable:   {free_gib * 2**20} kB\n")
    (tmp_path / "memory.max").write_text(f"{container_limit}\n")
    monkeypatch.setattr(jobs, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(jobs, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(20))
    monkeypatch.delenv("NORMKERN_JOBS", raising=False)
    assert jobs.job_count() == expected


@pytest.mark.parametrize("value", ["0", "-2", "many"])
def test_a_bad_job_count_names_its_variable(monkeypatch, value):
    monkeypatch.setenv("NORMKERN_JOBS", value)
    with pytest.raises(BuildError, match="NORMKERN_JOBS"):
        jobs.job_count()
