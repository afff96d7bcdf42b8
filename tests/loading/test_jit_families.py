"""Each family is built, cached and loaded by itself, and all share one common library."""

import re
import shutil

import pytest

from normkern._jit.includes import files_read_by
from normkern._jit.sources import Unit


def compiled_files(progress):
    return set(re.findall(r"\[\d+/\d+\] (\S+)", progress))


def test_loading_everything_compiles_the_families_side_by_side(built, capfd):
    built.outdate("common/constants.h")
    module = built.import_anew()
    assert set(module.load_kernels()) == {"common", "answer", "question"}
    assert re.findall(r"compiling (\d+) files", capfd.readouterr().err) == ["2"]
    assert (module.ops.answer(), module.ops.question()) == (42, 54)


def test_a_second_family_compiles_only_its_own_files(built, cache, capfd):
    shutil.rmtree(*cache.glob("*/*/question"))
    assert built.import_anew().question() == 54
    own_files = {"question/question.cpp", "torch-ext/binding/question.cpp"}
    assert compiled_files(capfd.readouterr().err) == own_files


def test_a_loaded_family_needs_nothing_from_the_cache(built, cache):
    module = built.import_anew()
    module.answer()
    shutil.rmtree(cache)
    assert module.answer() == 42
    assert not cache.exists()


def test_an_unknown_family_is_refused(tiny):
    with pytest.raises(ValueError, match="common, answer, question, not 'riddle'"):
        tiny.import_anew().load_kernels("riddle")


@pytest.mark.parametrize(
    ("path", "old", "new", "recompiled", "results"),
    [
        ("torch-ext/normkern/_jit/build.py", "\nimport os", "\n\nimport os", [], (42, 54)),
        ("build.toml", "# A project", "# Some project", [], (42, 54)),
        ("build.toml", "MANIFEST=40", "MANIFEST=30", ["answer/answer.cu"], (32, 54)),
        ("question/question.cpp", "52", "62", ["question/question.cpp"], (42, 64)),
        (
            "common/constants.h",
            "= 2",
            "= 5",
            ["answer/answer.cu", "question/question.cpp"],
            (45, 57),
        ),
        ("common/limit.cpp", "1000", "50", ["common/limit.cpp"], (42, 50)),
    ],
)
def test_an_edit_recompiles_only_what_it_reaches(built, capfd, path, old, new, recompiled, results):
    before = built.import_anew()
    before.load_kernels()
    built.edit(path, old, new)
    after = built.import_anew()
    assert after.ops is not before.ops
    assert (after.answer(), after.question()) == results
    assert compiled_files(capfd.readouterr().err) == set(recompiled)
    assert (before.answer(), before.question()) == (42, 54)


def test_an_identical_copy_shares_the_kernels_without_a_warning(built):
    code = """
import importlib, sys
for _ in range(2):
    print(importlib.import_module("normkern").answer())
    for name in [name for name in sys.modules if name.startswith("normkern")]:
        del sys.modules[name]
"""
    result = built.python(code)
    assert result.stdout == "42\n42\n"
    assert "Overriding" not in result.stderr


def test_a_limit_reaches_families_loaded_before_and_after(built):
    built.outdate("common/limit.cpp")  # So that no other test shares the limit.
    module = built.import_anew()
    assert module.answer() == 42
    module.impose_limit(7)
    assert (module.answer(), module.question()) == (7, 7)


def test_a_limit_reaches_the_families_of_a_second_cache(built, cache, tmp_path, monkeypatch):
    built.outdate("common/limit.cpp")  # So that no other test shares the limit.
    built.import_anew().answer()
    monkeypatch.setenv("NORMKERN_CACHE", str(shutil.copytree(cache, tmp_path / "second")))
    built.edit("torch-ext/normkern/__init__.py", "def answer", "\ndef answer")
    second = built.import_anew()
    second.impose_limit(7)
    assert second.answer() == 7


def test_includes_are_followed_however_they_are_spelt():
    read = {
        "a/unit.cu": b'#include "beside.h"\n  #  include <rooted.h>\n#include <vector>\n',
        "a/beside.h": b'#if 0\n#include "../b/above.h"\n#endif\n',
        "b/above.h": b'#include "a/beside.h"  // A cycle.\n',
        "include/rooted.h": b"",
        "forced.h": b"",
    }
    unit = Unit("a/unit.cu", ("-I.", "-Iinclude", "-include", "forced.h"), is_binding=False)
    assert files_read_by(unit, {**read, "b/beside.h": b"", "a/other.h": b""}) == read
