"""Turns the signals that would end a run into a flag, so that it can save before it ends."""

import errno
import importlib
import inspect
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

from inphase._engine import Interrupted
from inphase.runtime.time_limits import shorten_limits

_ALWAYS_TAKEN = (signal.SIGINT, signal.SIGTERM)
# These are left alone if the program handles or ignores them, as `nohup` does with SIGHUP.
_TAKEN_IF_FREE = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_SECONDS_TO_RETURN = 0.5  # for a user's function that is running when the signal comes

# `signal.signal` and `signal.getsignal` call this module's, under whatever name they were imported.
_C_SIGNAL = importlib.import_module("_signal")
_set_handler, _get_handler = _C_SIGNAL.signal, _C_SIGNAL.getsignal

_replaced_handlers: dict[int, Any] = {}  # the program's own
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
            previous = _set_handler(number, self._handle)
            _replaced_handlers[number] = _C_SIGNAL.SIG_DFL if previous is None else previous
        try:
            with (
                patch.object(_C_SIGNAL, "signal", _set_programs_handler),
                patch.object(_C_SIGNAL, "getsignal", _get_programs_handler),
            ):
                yield
        finally:
            _restore_handlers()
            shorten_limits(math.inf)

    def pass_on(self) -> NoReturn:
        """Do what the signal would have done, so that a script does not carry on as if done."""
        number = self._signal or signal.SIGINT
        if self._signal and callable(handler := signal.getsignal(number)):
            with suppress(SystemExit):  # its status might say that the run is done
                handler(number, inspect.currentframe())
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal = number
            if number == signal.SIGHUP:
                _leave_terminal()
            # The save cannot begin while the main thread is inside a reward or a hook.
            shorten_limits(_SECONDS_TO_RETURN)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def _leave_terminal() -> None:
    """Writing to a terminal that has hung up is an error, which would replace the stop."""
    for descriptor in (1, 2):
        try:
            os.get_terminal_size(descriptor)
        except OSError as error:
            if error.errno == errno.EIO:
                with open(os.devnull, "w") as nothing:
                    os.dup2(nothing.fileno(), descriptor)


def _is_ours(number: int) -> bool:
    return number in _ALWAYS_TAKEN and number in _replaced_handlers


def _get_programs_handler(number: int) -> Any:
    return _replaced_handlers[number] if _is_ours(number) else _get_handler(number)


def _set_programs_handler(number: int, handler: Any) -> Any:
    """Defers a handler that a library sets during a run: it is called once the run is saved."""
    is_valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
    is_main = threading.current_thread() is threading.main_thread()
    if not (_is_ours(number) and is_valid and is_main):
        return _set_handler(number, handler)
    previous, _replaced_handlers[number] = _replaced_handlers[number], handler
    return previous


def _restore_handlers() -> None:
    while _replaced_handlers:
        _set_handler(*_replaced_handlers.popitem())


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
