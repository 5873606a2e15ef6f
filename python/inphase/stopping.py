"""Turns the signals that would end a run into a flag, so that it can save before it ends."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from inphase._engine import Interrupted
from inphase.time_limits import shorten_limits

_ALWAYS_TAKEN = (signal.SIGINT, signal.SIGTERM)
# These are left alone if the program handles or ignores them, as `nohup` does with SIGHUP.
_TAKEN_IF_FREE = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_SECONDS_TO_RETURN = 0.5  # for a user's function that is running when the signal comes

_replaced_handlers: dict[int, Any] = {}
_forking = threading.local()


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None

    def is_set(self) -> bool:
        return self._signal is not None

    def raise_if_set(self) -> None:
        if self.is_set():
            raise Interrupted

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread can have handlers. Elsewhere, signals are the caller's business.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        free = [number for number in _TAKEN_IF_FREE if signal.getsignal(number) is signal.SIG_DFL]
        for number in (*_ALWAYS_TAKEN, *free):
            previous = signal.signal(number, self._handle)
            _replaced_handlers[number] = signal.SIG_DFL if previous is None else previous
        try:
            yield
        finally:
            _restore_handlers()
            shorten_limits(math.inf)

    def pass_on(self) -> NoReturn:
        """Do what the signal would have done, so that a script does not carry on as if done."""
        if self._signal in (None, signal.SIGINT):
            raise KeyboardInterrupt
        raise SystemExit(128 + (self._signal or 0))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = number
            # The save cannot begin while the main thread is inside a reward or a hook.
            shorten_limits(_SECONDS_TO_RETURN)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def _restore_handlers() -> None:
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())


def _hold_signals() -> None:
    """Python drops a signal that reaches a child before that has its own handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    """A process that a reward forks answers signals as it would outside a run."""
    _restore_handlers()
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_start_child
)
