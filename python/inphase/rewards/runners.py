"""The places where a reward can run, each with a limit on the time of a call."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from inphase.runtime import background
from inphase.runtime.children import ending_forks
from inphase.runtime.time_limits import Overdue, call_within, within

Inbox = queue.SimpleQueue[Callable[[], None]]
Runner = Callable[[Any], Awaitable[Any]]  # it fails only by Raised or Overdue


class Raised(Exception):
    """A call failed. Its cause is the error, unless that stayed in another process."""


async def on_callers_thread(
    call: Callable[[Any], Any], seconds: float, inbox: Inbox, argument: Any
) -> Any:
    """One call at a time, whenever the caller works through its inbox."""
    result: Future[Any] = Future()
    blamed = partial(_call_blamed, call, argument)

    def settle() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call_within(seconds, blamed))
            except (Overdue, Raised) as failure:
                result.set_exception(failure)

    inbox.put(settle)
    return await asyncio.wrap_future(result)


async def on_thread(call: Callable[[Any], Any], seconds: float, argument: Any) -> Any:
    """A thread cannot be killed, so one that is overdue is left behind."""
    return await within(seconds, background.in_thread(partial(_call_blamed, call, argument)))


async def on_loop(call: Callable[[Any], Any], seconds: float, argument: Any) -> Any:
    async def blamed() -> Any:
        try:
            with ending_forks():
                return await call(argument)
        except GeneratorExit:
            raise
        except BaseException as error:
            raise Raised from error  # after a cancellation of ours, nobody waits for this

    return await within(seconds, blamed())


def _call_blamed(call: Callable[[Any], Any], argument: Any) -> Any:
    try:
        with ending_forks():
            return call(argument)
    except BaseException as error:  # the time-outs of func_timeout and Math-Verify are no Exception
        is_main = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and is_main:
            raise
        raise Raised from error
