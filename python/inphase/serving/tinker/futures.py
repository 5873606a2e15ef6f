"""Requests that are answered with an id at once, and whose results are fetched later."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from inphase._engine import InputError
from inphase.runtime.messages import first_line
from inphase.serving.requests import Refusal

T = TypeVar("T")
Result = dict[str, Any] | bytes  # JSON, or protobuf

SECONDS_FOR_A_LATE_REQUEST = 60.0
# A fetch whose answer is lost on the way is repeated, so a result outlasts its first one.
_SECONDS_KEPT_ONCE_FETCHED = 300
_SECONDS_KEPT_UNFETCHED = 24 * 3600


@dataclass
class _Entry:
    task: asyncio.Task[Result]
    expires: float = float("inf")


class Futures:
    def __init__(self, most_open: int) -> None:
        self._entries: dict[str, _Entry] = {}
        self._most_open = most_open
        self._open = 0

    def start(self, id: str, work: Callable[[], Awaitable[Result]]) -> None:
        """A retried request has the same id, and is not started again."""
        if id in self._entries:
            return
        if self._open >= self._most_open:
            raise Refusal(f"{self._open} requests are open, as many as --max-requests", 429)
        task = asyncio.ensure_future(self._settle(id, work()))
        self._entries[id] = _Entry(task)
        self._open += 1

    async def result(self, id: str, seconds: float) -> Result | None:
        """None if it takes longer."""
        if (entry := self._entries.get(id)) is None:
            raise Refusal("the server knows no such request; has it been restarted?", 404)
        await asyncio.wait([entry.task], timeout=seconds)
        if not entry.task.done():
            return None
        entry.expires = time.monotonic() + _SECONDS_KEPT_ONCE_FETCHED
        return entry.task.result()

    def stop(self, is_abandoned: Callable[[str], bool]) -> None:
        for id, entry in self._entries.items():
            if not entry.task.done() and is_abandoned(id):
                entry.task.cancel()

    def forget_old(self) -> None:
        now = time.monotonic()
        self._entries = {id: entry for id, entry in self._entries.items() if entry.expires > now}

    async def _settle(self, id: str, work: Awaitable[Result]) -> Result:
        try:
            return await work
        except asyncio.CancelledError:
            return {"error": "it was stopped, as its session fell silent", "category": "server"}
        except InputError as error:
            is_ours = getattr(error, "status", 400) >= 500
            return {"error": str(error), "category": "server" if is_ours else "user"}
        except Exception as error:  # the SDK would poll for ever if this became a status of 500
            traceback.print_exception(error)
            return {"error": first_line(error), "category": "server"}
        finally:
            self._open -= 1
            self._entries[id].expires = time.monotonic() + _SECONDS_KEPT_UNFETCHED


class Turns:
    """Runs a client's requests one at a time, in the order of their numbers, which count from 1."""

    def __init__(self, on_gap: Callable[[], None]) -> None:
        self._next = 1
        self._arrived: set[int] = set()
        self._moved = asyncio.Condition()
        self._on_gap = on_gap

    def has_seen(self, number: int) -> bool:
        return number < self._next or number in self._arrived

    def number_after_all(self) -> int:
        return max(self._arrived, default=self._next - 1) + 1

    def take(self, number: int, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self._arrived.add(number)
        return self._in_turn(number, work)

    async def _in_turn(self, number: int, work: Callable[[], Awaitable[T]]) -> T:
        async with self._moved:
            while self._next < number:
                try:
                    await asyncio.wait_for(self._moved.wait(), SECONDS_FOR_A_LATE_REQUEST)
                except TimeoutError:
                    if self._next not in self._arrived:  # it was refused before it could be read
                        self._next = min(self._arrived)
                        self._on_gap()
                        self._moved.notify_all()
        try:
            return await work()
        finally:
            async with self._moved:
                self._arrived.remove(number)
                self._next = number + 1
                self._moved.notify_all()
