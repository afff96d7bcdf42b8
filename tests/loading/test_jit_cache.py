"""The cache: when it is stale, who may build, and where it lives."""

import errno
import fcntl
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from normkern._jit import BuildError
from normkern._jit.cache import cache_folder

# Forking spares each of the eight processes an import of torch.
EIGHT_PROCESSES = """
import multiprocessing
import normkern

def check():
    assert normkern.answer() == 42

processes = [multiprocessing.get_context("fork").Process(target=check) for _ in range(8)]
for process in processes:
    process.start()
for process in processes:
    process.join()
print([process.exitcode for process in processes])
"""


@pytest.fixture
def hide_nvcc(monkeypatch):
    is_file = os.path.isfile
    monkeypatch.setattr(os.path, "isfile", lambda p: not str(p).endswith("/nvcc") and is_file(p))


def test_a_changed_header_with_its_old_timestamp_is_a_second_version(built):
    first = built.import_anew()
    header = built.root / "common/constants.h"
    before = header.stat()
    built.edit("common/constants.h", "= 2", "= 3")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = built.import_anew()
    assert (first.answer(), second.answer(), first.answer()) == (42, 43, 42)


def test_another_nvcc_rebuilds(built, nvcc, tmp_path, monkeypatch, write_script):
    other = f'[ "$1" = --version ] && echo V12.99.1 || exec "{nvcc}" "$@"'
    other_nvcc = write_script(tmp_path / "cuda/bin/nvcc", other)
    (tmp_path / "cuda/lib").symlink_to(nvcc.parent.parent / "lib")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    library = built.import_anew().load_kernels("common")["common"]
    assert str(other_nvcc) in library.with_name("build.log").read_text()


@pytest.mark.parametrize("damaged", ["answer/*.so", "common/*.so", "question/*.*o"])
def test_a_truncated_file_is_rebuilt(built, cache, damaged):
    files = list(cache.glob(f"*/*/{damaged}"))
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    module = built.import_anew()
    assert (module.answer(), module.question()) == (42, 54)


def test_a_moved_cache_loads_with_no_programs_and_no_object_files(built, cache):
    for file in cache.rglob("*.o"):
        file.unlink()
    before = set(cache.rglob("*"))
    code = """
import os, normkern
os.path.isfile = lambda path: False  # Hides the toolkit in /usr/local.
print(normkern.question(), normkern.answer())
"""
    # The flags stand for any setting of the build machine that this one does not share.
    assert built.python(code, PATH="", NVCC_APPEND_FLAGS="-lineinfo").stdout == "54 42\n"
    assert set(cache.rglob("*")) == before


def test_another_nvcc_without_a_host_compiler_loads_the_cache(
    built, tmp_path, monkeypatch, write_script
):
    write_script(tmp_path / "cuda/bin/nvcc", "echo V12.99.1 compute_90")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert built.import_anew().answer() == 42


def test_without_nvcc_a_stale_family_is_an_error(built, hide_nvcc):
    built.edit("question/question.cpp", "52", "53")
    module = built.import_anew()
    assert module.answer() == 42
    with pytest.raises(RuntimeError, match="no suitable nvcc"):
        module.question()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_builds(built, cache, code, monkeypatch, capfd):
    def refuse(file, operation):
        raise OSError(code, os.strerror(code))

    (folder,) = cache.glob("*/*/question")
    (folder / "scratch-of-another-process").mkdir()
    monkeypatch.setattr(fcntl, "flock", refuse)
    built.edit("question/question.cpp", "52", "53")
    assert built.import_anew().question() == 55
    assert f"cannot lock {folder} ({os.strerror(code)})" in capfd.readouterr().err
    assert (folder / "scratch-of-another-process").exists()


def test_eight_processes_on_an_empty_cache_build_once(tiny):
    result = tiny.python(EIGHT_PROCESSES)
    assert result.stdout.strip() == str([0] * 8)
    assert result.stderr.count("normkern: compiling") == 1
    assert "waiting for another process" in result.stderr


def test_eight_threads_build_once(built, capfd):
    built.outdate("answer/answer.cu")
    module = built.import_anew()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: module.answer(), range(8))) == [42] * 8
    assert capfd.readouterr().err.count("normkern: compiling") == 1


def test_a_killed_build_leaves_no_lock_and_no_litter(built, cache, tmp_path, write_script):
    built.outdate("answer/answer.cu")
    # This compiler kills the builder and outlives it, as after the system ran out of memory.
    killer = write_script(tmp_path / "bin/g++", 'kill -9 "$BUILDER"; sleep 900')
    code = "import os, normkern; os.environ['BUILDER'] = str(os.getpid()); normkern.answer()"
    env = {**built.environment(), "CXX": str(killer)}
    builder = subprocess.Popen([sys.executable, "-c", code], env=env, start_new_session=True)
    try:
        assert builder.wait(timeout=600) == -signal.SIGKILL
        assert list(cache.glob("*/*/*/scratch-*"))
        assert built.python("import normkern; print(normkern.answer())").stdout == "42\n"
        assert not list(cache.glob("*/*/*/scratch-*"))
    finally:
        os.killpg(builder.pid, signal.SIGKILL)


@pytest.fixture
def unwritable(tmp_path):
    """A folder that cannot be made. Permissions would not stop root."""
    (tmp_path / "file").touch()
    return tmp_path / "file/folder"


@pytest.fixture
def no_home(unwritable, tmp_path, monkeypatch):
    """Leaves only the temporary folder to write to, and returns the cache's place in it."""
    monkeypatch.setenv("HOME", str(unwritable))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NORMKERN_CACHE", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"normkern-{os.getuid()}"


def test_the_cache_variable_wins_over_the_usual_places(no_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/normkern"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/normkern"
    monkeypatch.setenv("NORMKERN_CACHE", str(tmp_path / "chosen"))
    assert cache_folder() == tmp_path / "chosen"


def test_an_unwritable_home_falls_back_to_a_private_folder(tiny, no_home):
    assert no_home in tiny.import_anew().load_kernels("common")["common"].parents
    assert no_home.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("fault", ["open to all", "a link", "another user's"])
def test_a_fallback_that_is_not_private_is_refused(no_home, fault, tmp_path, monkeypatch):
    if fault == "open to all":
        no_home.mkdir()
        no_home.chmod(0o777)
    elif fault == "a link":
        no_home.symlink_to(tempfile.mkdtemp(dir=tmp_path))
    else:
        stranger = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: stranger)
    with pytest.raises(BuildError, match="Set NORMKERN_CACHE"):
        cache_folder()


def test_an_unwritable_chosen_cache_is_an_error(tiny, unwritable, monkeypatch):
    monkeypatch.setenv("NORMKERN_CACHE", str(unwritable))
    with pytest.raises(RuntimeError, match=f"{re.escape(str(unwritable))}.*NORMKERN_CACHE"):
        tiny.import_anew().answer()
