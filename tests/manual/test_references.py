"""What the manual names exists: its links, and the scripts, flags and paths of its commands."""

import functools
import os
import re
import shlex
import subprocess
import sys

import pytest
from ci_tools import ROOT

from .pages import PAGES, examples, text_of

pytestmark = pytest.mark.xdist_group("manual references")

OURS = re.compile(r"(?:python -m (?:benchmarks|normkern)|(?:python )?scripts/)[^#\n]*")
COMMANDS = sorted({line.strip() for each in examples("sh") for line in OURS.findall(each.code)})


@functools.cache
def help_of(*command):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.check_output(
        [sys.executable, *command, "--help"], cwd=ROOT, env=env, text=True
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command):
    program, *words = shlex.split(command)
    if program == "python":
        known = help_of(*words[: 2 if words[0] == "-m" else 1])
    else:
        assert os.access(ROOT / program, os.X_OK)
        known = help_of("-m", "pytest")  # The shell scripts that take flags pass them to pytest.
    for word in words:
        if word.startswith("--"):
            assert re.search(rf"{word.partition('=')[0]}\b", known)
        if word.startswith("tests/"):
            assert (ROOT / word).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            heading = anchor.replace("-", "[- ]")
            assert re.search(rf"^#+ {heading}$", target.read_text(), re.M | re.I), anchor


def test_the_card_has_the_readmes_table_of_speeds():
    readme, card = (re.findall(r"^\|.*×.*", text_of(page), re.M) for page in PAGES[:2])
    assert readme and card == readme
