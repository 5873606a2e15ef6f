"""The event loop on which async rewards, generate hooks and HTTP requests run.

There is one for the whole process, since users' modules keep locks that belong to one loop.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from inphase.stray_forks import ending_forks

T = TypeVar("T")


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


async def in_thread(call: Callable[[], T]) -> T:
    """On a thread of its own, which neither a cancellation nor the process's end waits for."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                with ending_forks():
                    value = call()
                result.set_result(value)
            except Exception as error:
                result.set_exception(error)
            except SystemExit as error:  # it would end the loop
                result.set_exception(RuntimeError(f"it exited with status {error.code}"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A forked process lacks its parent's thread, and gets a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="inphase-hooks", daemon=True).start()
    return loop


class Pulse:
    """Tells when a coroutine has stopped awaiting, so that not even its timeout can strike."""

    def __init__(self) -> None:
        self._beat: Future[None] | None = None
        self._asked_at = 0.0

    def seconds_blocked(self) -> float:
        if self._beat is None or self._beat.done():
            self._beat, self._asked_at = start(asyncio.sleep(0)), time.monotonic()
        return time.monotonic() - self._asked_at
