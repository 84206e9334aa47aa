import io
import sys

import pytest

from dispersive_heads import progress


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 1e-9)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)


def stage(show):
    with progress.progress_bar("sweep", 2, "block", show) as bar:
        with progress.inner_bar("donors", 5, "prompt") as inner:
            inner.update(5)
        bar.update()
        bar.update()


def test_a_log_gets_whole_lines_with_totals(capsys):
    stage(show=True)
    written = capsys.readouterr().err
    lines = [line.partition(" [")[0] for line in written.split("\n")]
    assert list(dict.fromkeys(lines)) == ["donors: 100% 5/5", "sweep:  50% 1/2", "sweep: 100% 2/2", ""]
    assert "\r" not in written and "\x1b" not in written


def test_short_or_hidden_work_writes_nothing(capsys, monkeypatch):
    stage(show=False)
    monkeypatch.undo()
    stage(show=True)
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_REDRAWS", 0)
    stage(show=True)
    assert "\rsweep: 100%|" in sys.stderr.getvalue()
