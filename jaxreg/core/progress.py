"""A progress bar and Ctrl-C for long plain calls.

Compiled code cannot be interrupted, so it runs in a thread and calls back between pieces of work. Traced
calls and short ones are compiled without any callback.
"""

import contextvars
import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import jax

_QUIET_SECONDS = 2.0
_BAR_WIDTH = 30
_reporting = contextvars.ContextVar("reporting", default=False)
_one_at_a_time = threading.Lock()  # callbacks are compiled in, so they all report to the one `_watch`


class _Watch:
    done = 0
    stopped = False


_watch = _Watch()


def _report(finished: int) -> None:
    _watch.done += int(finished)
    if _watch.stopped:
        raise InterruptedError("stopped by Ctrl-C")


def checkpoint() -> None:
    """While tracing: a place where a watched call may be stopped."""
    if _reporting.get():
        jax.debug.callback(_report, 0)


def advance() -> None:
    """While tracing: one more piece of a watched call is done."""
    if _reporting.get():
        jax.debug.callback(_report, 1)


def run_watched(call: Callable[[], Any], pieces: int) -> Any:
    result: Future[Any] = Future()

    def work() -> None:
        _reporting.set(True)
        try:
            result.set_result(jax.block_until_ready(call()))
        except BaseException as error:
            result.set_exception(error)

    with _one_at_a_time:
        _watch.done, _watch.stopped = 0, False
        visible, started, drawn = sys.stderr.isatty() or "ipykernel" in sys.modules, time.monotonic(), False
        threading.Thread(target=contextvars.copy_context().run, args=(work,)).start()
        try:
            while not wait([result], timeout=0.2).done:
                if visible and (elapsed := time.monotonic() - started) > _QUIET_SECONDS:
                    share, drawn = min(_watch.done / pieces, 1), True
                    bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH)
                    print(f"\rjaxreg [{bar}] {share:4.0%} {elapsed:5.0f} s", end="", file=sys.stderr, flush=True)
        except KeyboardInterrupt:
            _watch.stopped = True
            level = logging.root.manager.disable
            logging.disable(logging.ERROR)  # JAX would log the exception that stops it
            wait([result])
            logging.disable(level)
            raise
        finally:
            if drawn:
                print("\r" + " " * (_BAR_WIDTH + 24) + "\r", end="", file=sys.stderr, flush=True)
    return result.result()
