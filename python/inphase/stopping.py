"""Turns Ctrl-C and SIGTERM into a flag, so that a run can save before it ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from inphase._engine import Interrupted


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
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def pass_on(self) -> NoReturn:
        """Do what the signal would have done, so that a script does not carry on as if done."""
        if self._signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C breaks out of a reward function that hangs.
        if self.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
