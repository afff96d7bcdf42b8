"""Progress is rewritten in place on a terminal, and stays readable in a log file."""

import sys
from types import SimpleNamespace

from normkern import _progress


def run(monkeypatch, capsys, steps, **options):
    """Each step takes a second."""
    clock = SimpleNamespace(monotonic=iter(range(steps + 1)).__next__)
    monkeypatch.setattr(_progress, "time", clock)
    progress = _progress.Progress("work", steps, **options)
    for _ in range(steps):
        progress.advance()
    return capsys.readouterr().err


def test_a_log_gets_a_whole_line_every_ten_seconds(monkeypatch, capsys):
    expected = "work: 10/25, 10 s\nwork: 20/25, 20 s\nwork: 25/25, 25 s\n"
    assert run(monkeypatch, capsys, 25) == expected


def test_a_terminal_gets_every_step_on_one_line(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run(monkeypatch, capsys, 2) == "work: 1/2, 1 s\rwork: 2/2, 2 s\n"


def test_it_can_be_hidden(monkeypatch, capsys):
    assert run(monkeypatch, capsys, 25, is_shown=False) == ""
