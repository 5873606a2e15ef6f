"""The places where a reward can run, each with a limit on the time of a call."""

import asyncio
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from inphase import background

# Math-Verify uses SIGALRM, and schedulers send SIGUSR1 and SIGUSR2.
_TIME_IS_UP = signal.SIGRTMIN + 5

Inbox = queue.SimpleQueue[Callable[[], None]]


class Overdue(Exception):
    """A call took longer than its limit."""


class Raised(Exception):
    """A call failed. Its cause is the error, unless that stayed in another process."""


class Runner(Protocol):
    async def run(self, argument: Any) -> Any:
        """Waiting for a turn does not count towards the limit."""

    def close(self) -> None: ...


class _Alarm(BaseException):
    """Passes through a reward's own `except Exception`."""


class OnCallersThread:
    """One call at a time, whenever the caller works through its inbox."""

    def __init__(self, call: Callable[[Any], Any], seconds: float, inbox: Inbox) -> None:
        self._call = call
        self._seconds = seconds
        self._inbox = inbox
        self._running: object = None

    async def run(self, argument: Any) -> Any:
        result: Future[Any] = Future()
        self._inbox.put(lambda: _settle(result, lambda: self._call_in_time(argument)))
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        """Nothing runs but when the caller asks."""

    def _call_in_time(self, argument: Any) -> Any:
        # Only the main thread can be interrupted.
        is_main = threading.current_thread() is threading.main_thread()
        try:
            with self._alarm() if is_main else nullcontext():
                return self._call(argument)
        except _Alarm:
            raise Overdue from None

    @contextmanager
    def _alarm(self) -> Iterator[None]:
        this_call = self._running = object()

        def strike(number: int, frame: object) -> None:
            if self._running is this_call:
                raise _Alarm

        async def wait() -> None:
            await asyncio.sleep(self._seconds)
            if self._running is this_call:
                signal.pthread_kill(threading.main_thread().ident or 0, _TIME_IS_UP)

        # The handler stays, since without one a late signal would end the process.
        signal.signal(_TIME_IS_UP, strike)
        timer = background.start(wait())
        try:
            yield
        finally:
            self._running = None
            timer.cancel()


class OnThreads:
    """A thread cannot be killed, so one that is overdue is left behind."""

    def __init__(self, call: Callable[[Any], Any], seconds: float, count: int) -> None:
        self._call = call
        self._seconds = seconds
        self._turns = asyncio.Semaphore(count)

    async def run(self, argument: Any) -> Any:
        async with self._turns:
            result: Future[Any] = Future()
            work = result, lambda: self._call(argument)
            threading.Thread(target=_settle, args=work, daemon=True).start()
            return await within(self._seconds, asyncio.wrap_future(result))

    def close(self) -> None:
        """Each thread ends with its call."""


class OnLoop:
    def __init__(self, call: Callable[[Any], Any], seconds: float, at_once: int | None) -> None:
        self._call = call
        self._seconds = seconds
        self._turns = asyncio.Semaphore(at_once) if at_once else nullcontext()

    async def run(self, argument: Any) -> Any:
        async with self._turns:
            return await within(self._seconds, self._call_blamed(argument))

    def close(self) -> None:
        """Cancelling its tasks is enough."""

    async def _call_blamed(self, argument: Any) -> Any:
        try:
            return await self._call(argument)
        except (Exception, SystemExit) as error:
            raise Raised from error


async def within(seconds: float, work: Any) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await work
    except TimeoutError:
        raise Overdue from None


def _settle(result: Future[Any], call: Callable[[], Any]) -> None:
    if not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(call())
    except Overdue as overdue:
        result.set_exception(overdue)
    except (Exception, SystemExit) as error:
        failure = Raised()
        failure.__cause__ = error
        result.set_exception(failure)
