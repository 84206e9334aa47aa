"""Progress bars, shown only for work that turns out to be long. A log file gets a line now and then, and no redraws."""

import sys
import weakref
from typing import Any, TextIO

from tqdm import tqdm

SECONDS_BEFORE_SHOWING = 2
SECONDS_BETWEEN_REDRAWS = 0.5
SECONDS_BETWEEN_LINES = 30

_bars: weakref.WeakSet[tqdm] = weakref.WeakSet()


def progress_bar(label: str, total: int, unit: str, show: bool) -> tqdm:
    return _bar(desc=label, total=total, unit=unit, disable=not show)


def inner_bar(label: str, total: int, unit: str) -> tqdm:
    """For a long step inside a stage. It shows if the stage's own bar does, and goes when it is done."""
    return _bar(desc=label, total=total, unit=unit, disable=all(bar.disable for bar in _bars), leave=False)


def _bar(**settings: Any) -> tqdm:
    if _can_redraw(sys.stderr):
        settings |= {"mininterval": SECONDS_BETWEEN_REDRAWS, "dynamic_ncols": True}
    else:
        # No columns means the figures alone, with no drawn bar.
        settings |= {"file": _Lines(sys.stderr), "mininterval": SECONDS_BETWEEN_LINES, "ncols": 0, "position": 0}
    _bars.add(bar := tqdm(delay=SECONDS_BEFORE_SHOWING, miniters=0, **settings))
    return bar


def _can_redraw(stream: TextIO | None) -> bool:
    """A terminal can, and so can a notebook's cell."""
    return stream is not None and (stream.isatty() or type(stream).__module__.startswith("ipykernel"))


class _Lines:
    """A stream that turns each redraw into a line of its own."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if (line := text.strip()) and self._stream is not None:
            print(line, file=self._stream, flush=True)
