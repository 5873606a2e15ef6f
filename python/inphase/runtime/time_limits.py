"""Time limits that hold even if the code under them has a bare `except:`."""

import asyncio
import ctypes
import math
import os
import signal
import struct
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

# Math-Verify and users' rewards take SIGALRM, and schedulers send SIGUSR1 and SIGUSR2.
_TIME_IS_UP = signal.SIGRTMIN + 5
_SECONDS_TO_CLEAN_UP = 1.0
_SIGEV_THREAD_ID = 4
_LIBRT = ctypes.CDLL("librt.so.1", use_errno=True)


class Overdue(Exception):
    """A call took longer than its limit."""


class _Alarm(BaseException):
    """Passes through the call's own `except Exception`."""


@dataclass(eq=False)
class _Limit:
    deadline: float
    least_seconds: float
    strikes: int = 0
    is_over: bool = False
    trapped: list[FrameType] = field(default_factory=list)

    def has_passed(self) -> bool:
        return time.monotonic() >= self.deadline

    def shortened(self) -> float:
        return max(_most_seconds, self.least_seconds)


_timers: dict[_Limit, ctypes.c_void_p] = {}  # of the main thread's running calls
_most_seconds = math.inf


def call_within(seconds: float, call: Callable[[], T], least_seconds: float = 0) -> T:
    """Whatever a late call returns or raises, the result is Overdue.

    Only the main thread can be interrupted. On another, the call runs to its end.
    `shorten_limits` leaves it `least_seconds`.
    """
    limit, tracer = _Limit(time.monotonic() + seconds, least_seconds), sys.gettrace()
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with _timer(limit, seconds) if is_main else nullcontext():
            value = _invoke(call, limit)
    except (Exception, _Alarm):
        if not limit.has_passed():
            raise
        raise Overdue from None
    finally:
        limit.is_over = True
        if limit.trapped:
            sys.settrace(tracer)
        while limit.trapped:
            limit.trapped.pop().f_trace = None
    if limit.has_passed():
        raise Overdue
    return value


def shorten_limits(seconds: float) -> None:
    """Leaves the main thread's running and later calls at most so long; `math.inf` lifts that.

    A signal's handler may call it.
    """
    global _most_seconds
    _most_seconds = seconds
    for limit, timer in [*_timers.items()][:1]:  # the outermost ends those inside it
        if time.monotonic() + (left := limit.shortened()) < limit.deadline:
            _set_timer(timer, limit, left)


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Work that swallows its cancellation is left behind, and its result is dropped."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio logs it
    try:
        if (await asyncio.wait([task], timeout=seconds))[0]:
            return task.result()
    finally:
        task.cancel()
    await asyncio.wait([task], timeout=_SECONDS_TO_CLEAN_UP)
    raise Overdue(f"no answer within {seconds:g} s")


def _invoke(call: Callable[[], T], limit: _Limit) -> T:
    """Its frame marks the start of the code that may be interrupted."""
    return call()


@contextmanager
def _timer(limit: _Limit, seconds: float) -> Iterator[None]:
    """Signals this thread after so long, and then again and again.

    It is the kernel's, since a thread of ours could not run while a regular expression or a huge
    power holds the GIL. Python offers only the process's one alarm, which is the users'.
    """
    signal.signal(_TIME_IS_UP, _strike)  # it stays, or a late signal would end the process
    event = struct.pack("Piii44x", 0, _TIME_IS_UP, _SIGEV_THREAD_ID, threading.get_native_id())
    timer = ctypes.c_void_p()
    if _LIBRT.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        _timers[limit] = timer
        _set_timer(timer, limit, seconds if len(_timers) > 1 else min(seconds, limit.shortened()))
        yield
    finally:
        _timers.pop(limit, None)
        _LIBRT.timer_delete(timer)


def _set_timer(timer: ctypes.c_void_p, limit: _Limit, seconds: float) -> None:
    limit.deadline = min(limit.deadline, time.monotonic() + seconds)
    interval, first = (
        divmod(round(each * 1e9) + 1, 10**9)
        for each in (min(seconds, _SECONDS_TO_CLEAN_UP), seconds)
    )
    _LIBRT.timer_settime(timer, 0, struct.pack("4l", *interval, *first), None)


def _strike(number: int, frame: FrameType | None) -> None:
    """The first signal lets the call clean up. After a later one, each of its lines raises."""
    for limit, inside in _running_calls(frame):
        if limit.has_passed():
            limit.strikes += 1
            for each in inside if limit.strikes > 1 else []:
                _trap(each, limit)
            raise _Alarm


def _running_calls(frame: FrameType | None) -> list[tuple[_Limit, list[FrameType]]]:
    """The outermost first, each with the frames that it has led to."""
    calls = []
    inside: list[FrameType] = []
    while frame is not None:
        if frame.f_code is _invoke.__code__:
            calls.append((frame.f_locals["limit"], list(inside)))
        inside.append(frame)
        frame = frame.f_back
    return calls[::-1]


def _trap(frame: FrameType, limit: _Limit) -> None:
    """Makes each of the frame's next lines raise, the lines of its `except:` among them."""
    if limit.is_over or frame.f_trace is not None:
        return
    # Python stops tracing when a trace function raises, and drops it. That sets the trap again.
    limit.trapped.append(frame)
    frame.f_trace = trace = partial(_raise)
    weakref.finalize(trace, _trap, frame, limit).atexit = False
    sys.settrace(lambda *_: None)


def _raise(*_: Any) -> NoReturn:
    raise _Alarm
