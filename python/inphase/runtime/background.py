"""The event loop on which async rewards, generate hooks and HTTP requests run.

There is one for the whole process, since users' modules keep locks that belong to one loop.
"""

import asyncio
import os
import threading
import time
from asyncio import selector_events
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from inphase.runtime.children import ending_forks
from inphase.runtime.messages import first_line

T = TypeVar("T")


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


@contextmanager
def ordinary_errors() -> Iterator[None]:
    """Whatever users' code raises within it leaves as an Exception, and fails only that call."""
    try:
        with ending_forks():
            yield
    except (Exception, asyncio.CancelledError, GeneratorExit):
        raise
    except SystemExit as error:
        raise RuntimeError(f"it exited with status {error.code}") from None
    except BaseException as error:
        raise RuntimeError(first_line(error)).with_traceback(error.__traceback__) from None


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread, so that exiting does not wait for it."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                with ordinary_errors():
                    value = call()
                result.set_result(value)
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A forked process lacks its parent's thread, and gets a loop of its own."""
    _guard_reused_descriptors()
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=(loop,), name="inphase-hooks", daemon=True).start()
    return loop


@cache
def _guard_reused_descriptors() -> None:
    """Makes a connection that the garbage collector has closed count as closed.

    OpenAI's and Anthropic's clients, if left open, close their connections again afterwards.
    asyncio would then stop reading from whichever new connection has taken the same descriptor.
    """
    transport: Any = selector_events._SelectorTransport  # type: ignore[attr-defined]
    finalize = transport.__del__

    def finalize_for_good(self: Any) -> None:
        self._closing = True
        finalize(self)

    transport.__del__ = finalize_for_good


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A task's `sys.exit` stops its loop. Once that runs again, whoever awaits the task gets it."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt), ending_forks():
            loop.run_forever()


class Pulse:
    """Measures how long the event loop has been blocked, in which case no timeout can fire."""

    def __init__(self) -> None:
        self._beat: Future[None] | None = None
        self._polled_at = self._seconds = 0.0

    def seconds_blocked(self) -> float:
        """Poll it often. A long gap counts as a second: the process may have been paused."""
        earlier, self._polled_at = self._polled_at, time.monotonic()
        self._seconds += min(self._polled_at - earlier, 1)
        if self._beat is None or self._beat.done():
            self._beat, self._seconds = start(asyncio.sleep(0)), 0.0
        return self._seconds
