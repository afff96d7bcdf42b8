"""Compiling and loading, with the real compilers on a tiny project."""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest
import torch


def test_first_use_compiles_and_later_ones_load_quickly(tiny, capfd, monkeypatch):
    module = tiny.import_anew()
    assert capfd.readouterr().err == ""
    assert module.answer() == 42
    progress = capfd.readouterr().err
    assert all(text in progress for text in ("compiling 4 files for sm_90", "[1/4]", "[4/4]"))
    assert re.search(r"built common, answer in \d+ s \([1-9]\d* CPU s\)", progress)
    assert "question" not in progress

    monkeypatch.setenv("CXX", "no-such-compiler")
    seconds = []
    for _ in range(5):  # The best of several, because other tests share the cores.
        again = tiny.import_anew()
        start = time.perf_counter()
        assert again.answer() == 42
        seconds.append(time.perf_counter() - start)
    assert min(seconds) < 0.2
    assert capfd.readouterr().err == ""


def test_gb10_gets_its_a_target_and_needs_no_python_headers(tiny, set_gpus):
    set_gpus(("NVIDIA GB10", 12, 1))
    guard = """
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM121_ALL)
#error not sm_121a
#endif
#if __has_include(<Python.h>)
#error the build must not rely on this
#endif
"""
    tiny.edit("common/constants.h", "#pragma once", "#pragma once" + guard)
    library = tiny.import_anew().load_kernels("answer")["answer"]
    assert b"sm_121a" in library.read_bytes()


def test_other_targets_are_built_anew_into_one_library(built, set_gpus, monkeypatch):
    set_gpus(("NVIDIA A100", 8, 0))
    monkeypatch.setenv("NORMKERN_ARCH", "sm_80,compute_75")
    library = built.import_anew().load_kernels("answer")["answer"]
    assert b"sm_80" in library.read_bytes()
    log = library.with_name("build.log").read_text()
    assert "arch=compute_75,code=compute_75" in log
    assert "arch=compute_80,code=sm_80" in log


def test_files_that_are_links_into_the_hubs_blob_folder(built, tmp_path):
    built.outdate("answer/answer.cu")
    shutil.copytree(built.root, tmp_path / "variant", ignore=shutil.ignore_patterns("normkern"))
    (tmp_path / "variant").rename(built.package / "_jit/native")
    variant = built.package.rename(tmp_path / "variant")
    shutil.rmtree(built.root)
    for file in [path for path in variant.rglob("*") if path.is_file()]:
        file.symlink_to(file.rename(tmp_path / hashlib.sha256(bytes(file)).hexdigest()))

    def contents():  # Writing here would also break the variant's digest.
        return {path for path in variant.rglob("*") if "__pycache__" not in path.parts}

    before = contents()
    assert built.import_anew(variant).answer() == 42
    assert contents() == before


def test_nvcc_from_pip_builds_without_a_toolkit(built, nvcc, tmp_path, monkeypatch, write_script):
    built.outdate("answer/answer.cu")
    pip_nvcc = write_script(tmp_path / "site/nvidia/cu13/bin/nvcc", f'exec "{nvcc}" "$@"')
    (pip_nvcc.parent.parent / "lib").symlink_to(nvcc.parent.parent / "lib")
    monkeypatch.syspath_prepend(tmp_path / "site")
    is_file = os.path.isfile
    monkeypatch.setattr(
        os.path, "isfile", lambda p: p == pip_nvcc if str(p).endswith("/nvcc") else is_file(p)
    )
    library = built.import_anew().load_kernels("answer")["answer"]
    assert str(pip_nvcc) in library.with_name("build.log").read_text()


def test_a_compiler_error_is_quoted_and_logged_and_not_cached(built, monkeypatch):
    built.edit("answer/answer.cu", "FROM_MANIFEST", "undefined_name")
    module = built.import_anew()
    with pytest.raises(RuntimeError, match=r"(?s)answer/answer\.cu.*undefined_name") as failure:
        module.answer()
    with open(re.search(r"The log is (.*build\.log)", str(failure.value))[1]) as log:
        assert "undefined_name" in log.read()

    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Dundefined_name=1")
    assert module.answer() == 3


def test_a_header_missing_from_build_toml_is_an_error(built):
    built.edit("build.toml", '"common/constants.h",', "")
    with pytest.raises(RuntimeError, match=r"common/constants\.h: No such file"):
        built.import_anew().answer()


def test_a_missing_function_is_found_when_linking(built):
    built.edit("question/question.cpp", "int question()", "int another()")
    with pytest.raises(RuntimeError, match=r"(?s)could not build question\.so.*question\(\)"):
        built.import_anew().question()


def test_a_library_that_will_not_load_says_why(built, monkeypatch):
    def refuse(path):
        raise OSError("failed to map segment from shared object")

    monkeypatch.setattr(ctypes, "PyDLL", refuse)
    with pytest.raises(RuntimeError, match=r"(?s)failed to map.*build\.log.*NORMKERN_CACHE"):
        built.import_anew().answer()


def test_a_kernel_that_torch_refuses_is_an_error_and_no_crash(built):
    built.edit("torch-ext/binding/question.cpp", '"question"', '"not a name"')
    with pytest.raises(RuntimeError, match="could not register its kernels"):
        built.import_anew().question()


def test_a_cache_that_forbids_programs_is_found_before_compiling(tiny, cache, monkeypatch):
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda p, mode: cache not in Path(p).parents and access(p, mode)
    )
    with pytest.raises(RuntimeError, match=r"does not let programs run.*NORMKERN_CACHE"):
        tiny.import_anew().answer()


def test_cxx_may_be_a_command_with_arguments(built, tmp_path, monkeypatch, write_script):
    built.outdate("torch-ext/binding/answer.cpp")
    calls = tmp_path / "calls"
    ccache = write_script(tmp_path / "it's, odd/ccache", f'echo "$@" >>"{calls}"; exec "$@"')
    monkeypatch.setenv("CXX", shlex.join([str(ccache), "g++", "-DFROM_CXX=4"]))
    built.edit("answer/answer.cu", "FROM_MANIFEST", "FROM_CXX")
    assert built.import_anew().answer() == 6
    assert "torch-ext/binding/answer.cpp" in calls.read_text()


def test_torch_and_the_compilers_may_lie_under_any_path(
    built, nvcc, tmp_path, monkeypatch, write_script
):
    built.outdate("answer/answer.cu", "torch-ext/binding/answer.cpp")
    site = tmp_path / 'it\'s a "site", $HOME'
    monkeypatch.setenv("CXX", str(write_script(site / "bin/g++", 'exec c++ "$@"')))
    write_script(site / "cuda/bin/nvcc", f'exec "{nvcc}" "$@"')
    (site / "cuda/lib").symlink_to(nvcc.parent.parent / "lib")
    monkeypatch.setenv("CUDA_HOME", str(site / "cuda"))
    (site / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.setattr(torch, "__file__", str(site / "torch/__init__.py"))
    assert built.import_anew().answer() == 42


def test_no_cxx_compiler_says_what_to_install(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no-such-compiler.*Install g\+\+"):
        tiny.import_anew().answer()


def test_cpu_only_torch_says_what_to_install(tiny, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match="need a CUDA build of torch"):
        tiny.import_anew().answer()


def test_the_job_limit_bounds_the_compilers(built, tmp_path, monkeypatch, write_script):
    built.outdate("answer/answer.cu", "torch-ext/binding/answer.cpp")
    busy = tmp_path / "busy"
    exclusive = f'mkdir "{busy}" || exit 1\nc++ "$@"; status=$?\nrmdir "{busy}"; exit $status'
    monkeypatch.setenv("CXX", str(write_script(tmp_path / "bin/g++", exclusive)))
    monkeypatch.setenv("NORMKERN_JOBS", "1")
    assert built.import_anew().answer() == 42
