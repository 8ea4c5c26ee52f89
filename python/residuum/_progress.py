"""What a long call says while it runs: its progress, and warnings."""

import logging
import sys
import warnings
from types import FrameType
from typing import Any

_is_shown = True


def set_progress(shown: bool) -> None:
    """Choose whether a call that takes more than a second shows its progress."""
    global _is_shown
    _is_shown = shown


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Line:
    """One call's progress. A terminal or a notebook gets a line that is redrawn, and a log gets a few lines."""

    def __init__(self) -> None:
        self._next_at = 0.0
        self._width = 0
        self._display: Any = None
        # A method such as `discover` runs several experiments, and each counts from zero.
        self._step = 1
        self._percent = 0

    def show(self, what: str, done: int, total: int, seconds: float) -> None:
        percent = 100 * done // total if total else 0
        self._step += percent < self._percent
        self._percent = percent
        if not _is_shown or sys.stderr is None or seconds < self._next_at:
            return
        step = f" step {self._step}," if self._step > 1 else ""
        share = f" {percent}%," if total else ""
        text = f"{what}:{step}{share} {seconds:.0f} s"
        self._next_at = seconds + 0.25
        if _is_in_notebook():
            # A notebook paints standard error red, and would keep an empty red line.
            if self._display is None:
                self._display = sys.modules["IPython"].display.DisplayHandle()
                self._display.display({"text/plain": text}, raw=True)
            else:
                self._display.update({"text/plain": text}, raw=True)
        elif sys.stderr.isatty():
            self._width = max(self._width, len(text))
            print(f"\r{text:<{self._width}}", end="", file=sys.stderr, flush=True)
        else:
            self._next_at = seconds + min(2 * seconds, 60)
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._display:
            self._display.update({"text/plain": ""}, raw=True)
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def notice(kind: str, message: str) -> None:
    """Log what the command would say beside its warnings, such as a default that it has chosen."""
    logging.getLogger(__package__).info("%s: %s", kind, message)
