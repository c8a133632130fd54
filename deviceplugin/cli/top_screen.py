"""The terminal of `top`: what it can show, its keys, and the live screen."""

import codecs
import contextlib
import locale
import os
import select
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.segment import SegmentLines

from deviceplugin.agent.client import InterruptedWaitError, interruptible
from deviceplugin.cli.top_layout import Canvas, Line, screen
from deviceplugin.errors import describe
from deviceplugin.model.top import Top

_KEY_SECONDS = 0.1  # also how soon a new reading or a new size is drawn
_QUIT = (b"q", b"Q")


def can_go_live() -> bool:
    return sys.stdout.isatty() and not _console().is_dumb_terminal


def canvas() -> Canvas:
    return Canvas(width=shutil.get_terminal_size().columns, encoding=_encoding(), is_pipe=not sys.stdout.isatty())


def print_lines(lines: list[Line]) -> None:
    _console().print(SegmentLines(lines, new_lines=True), crop=False)


def _console() -> Console:
    return Console(force_terminal=sys.stdout.isatty())


def _encoding() -> str:
    """Under LC_ALL=C, Python writes UTF-8 although the locale says that the terminal cannot show it."""
    encoding = codecs.lookup(sys.stdout.encoding or "ascii").name
    if encoding == "utf-8" and hasattr(locale, "nl_langinfo") and locale.nl_langinfo(locale.CODESET) != "UTF-8":
        return "ascii"
    return encoding


class _Readings:
    """Reads on a thread of its own, so that a slow node does not hold up a key."""

    def __init__(self, first: Top, read: Callable[[], Top], pause: float) -> None:
        self.latest = first, ""  # with why there is no reading
        threading.Thread(target=self._run, args=(read, pause), name="top", daemon=True).start()

    def _run(self, read: Callable[[], Top], pause: float) -> None:
        while True:
            time.sleep(pause)
            try:
                self.latest = read(), ""
            except Exception as error:  # The old figures must not stay on the screen as if they were live.
                self.latest = Top(), f"trying again: {describe(error)}"


def run_live(first: Top, read: Callable[[], Top], pause: float) -> None:
    """Until q, Ctrl-C or a signal to end."""
    console, readings, drawn = _console(), _Readings(first, read, pause), None
    with contextlib.suppress(InterruptedWaitError), interruptible(), _keys() as next_key, console.screen() as display:
        while True:
            latest, (width, height) = readings.latest, _size()
            if drawn != (latest, width, height):
                drawn = latest, width, height
                console.size = width, height
                lines = screen(*latest, Canvas(width=width, encoding=_encoding()), height)
                display.update(SegmentLines(lines, new_lines=True))
            if next_key() in _QUIT:
                return


def _size() -> tuple[int, int]:
    """Not from COLUMNS and LINES, which do not follow a resize. A serial console gives 0."""
    width, height = os.get_terminal_size(sys.stdout.fileno())
    return width or 80, height or 24


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[], bytes]]:
    """Gives a function that waits a moment for a key, and returns nothing if none came."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield _no_key
    elif sys.platform == "win32":
        import msvcrt

        yield lambda: msvcrt.getch() if msvcrt.kbhit() else _no_key()
    else:
        import termios

        keyboard = sys.stdin.fileno()
        before, mode = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
        mode[3] &= ~(termios.ECHO | termios.ICANON)
        mode[6][termios.VMIN] = 1
        # Ctrl-Z and Ctrl-\ would leave the shell on our screen, without its echo.
        mode[6][termios.VSUSP] = mode[6][termios.VQUIT] = os.fpathconf(keyboard, "PC_VDISABLE")
        termios.tcsetattr(keyboard, termios.TCSADRAIN, mode)
        try:
            yield lambda: _next_key(keyboard)
        finally:
            with contextlib.suppress(termios.error):  # The terminal has hung up.
                termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)


def _next_key(keyboard: int) -> bytes:
    if not select.select([keyboard], [], [], _KEY_SECONDS)[0]:
        return b""
    return os.read(keyboard, 1) or _QUIT[0]  # A terminal that has hung up is always at its end.


def _no_key() -> bytes:
    time.sleep(_KEY_SECONDS)
    return b""
