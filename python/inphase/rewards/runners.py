"""The places where a reward can run, each with a limit on the time of a call."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

from inphase.runtime.stray_forks import ending_forks
from inphase.runtime.time_limits import Overdue, call_within, within

Inbox = queue.SimpleQueue[Callable[[], None]]


class Raised(Exception):
    """A call failed. Its cause is the error, unless that stayed in another process."""


class Runner(Protocol):
    async def run(self, argument: Any) -> Any:
        """Waiting for a turn does not count towards the limit."""

    def close(self) -> None: ...


class OnCallersThread:
    """One call at a time, whenever the caller works through its inbox."""

    def __init__(self, call: Callable[[Any], Any], seconds: float, inbox: Inbox) -> None:
        self._call = call
        self._seconds = seconds
        self._inbox = inbox

    async def run(self, argument: Any) -> Any:
        result: Future[Any] = Future()
        call = partial(_call_blamed, self._call, argument)
        self._inbox.put(lambda: _settle(result, lambda: call_within(self._seconds, call)))
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        """Nothing runs but when the caller asks."""


class OnThreads:
    """A thread cannot be killed, so one that is overdue is left behind."""

    def __init__(self, call: Callable[[Any], Any], seconds: float, count: int) -> None:
        self._call = call
        self._seconds = seconds
        self._turns = asyncio.Semaphore(count)

    async def run(self, argument: Any) -> Any:
        async with self._turns:
            result: Future[Any] = Future()
            work = result, partial(_call_blamed, self._call, argument)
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
            with ending_forks():
                return await self._call(argument)
        except GeneratorExit:
            raise
        except BaseException as error:
            raise Raised from error  # after a cancellation of ours, nobody waits for this


def _call_blamed(call: Callable[[Any], Any], argument: Any) -> Any:
    try:
        with ending_forks():
            return call(argument)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the time-outs of func_timeout and Math-Verify are no Exception
        raise Raised from error


def _settle(result: Future[Any], call: Callable[[], Any]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(call())
        except (Overdue, Raised) as failure:
            result.set_exception(failure)
