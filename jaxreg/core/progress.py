"""A progress bar for plain calls that turn out long. Each loop in Python divides up the part of it that it is in."""

import contextlib
import contextvars
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

lazy from tqdm import tqdm

_QUIET_SECONDS = 1.0
_LATENESS, _LONGEST_SLEEP = 0.01, 0.1  # of a wait: as a fraction of its length so far, and in seconds
_FORMAT = "{desc} |{bar}| {percentage:3.0f}% {elapsed}"


@dataclasses.dataclass
class _Progress:
    shown_from: float
    start: float = 0.0  # of the current part
    width: float = 1.0
    done: float = 0.0
    bar: Any = None


_current = contextvars.ContextVar[_Progress | None]("progress", default=None)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """A bar on a terminal or in a notebook, after a second."""
    visible = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    progress = _Progress(time.monotonic() + _QUIET_SECONDS)
    token = _current.set(progress if visible else None)
    try:
        yield
    finally:
        _current.reset(token)
        if progress.bar is not None:
            progress.bar.close()


def report(fraction: float, label: str = "jaxreg") -> None:
    """This fraction of the current part is done."""
    if (progress := _current.get()) is None:
        return
    progress.done = max(progress.done, min(progress.start + fraction * progress.width, 1))
    if time.monotonic() < progress.shown_from:
        return
    if progress.bar is None:
        unmonitored = type("Bar", (tqdm,), {"monitor_interval": 0})  # tqdm would start a thread
        progress.bar = unmonitored(total=1, desc=label, leave=False, bar_format=_FORMAT, miniters=0)
    progress.bar.set_description_str(label, refresh=label != progress.bar.desc)
    progress.bar.update(progress.done - progress.bar.n)


def wait(array: Any) -> Any:
    """The array, once it is ready. Meanwhile the bar keeps time, and Ctrl-C is heard."""
    started = time.monotonic()
    while _current.get() is not None and not array.is_ready():
        report(0)
        time.sleep(min(_LATENESS * (time.monotonic() - started), _LONGEST_SLEEP))
    return array.block_until_ready()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    report(0, "jaxreg (compiling)")
    yield
    report(0)


def parts(count: int) -> Iterator[int]:
    """`range(count)`, in which each turn is an equal part of the current one."""
    progress = _current.get() or _Progress(0)
    start, width = progress.start, progress.width
    for turn in range(count):
        progress.start, progress.width = start + width * turn / count, width / count
        yield turn
        report(1)
    progress.start, progress.width = start, width
