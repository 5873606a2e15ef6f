"""The engine's service on a thread of its own, as a sampler for the server's event loop."""

import asyncio
import math
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from inphase import _engine
from inphase._engine import InputError, OutOfMemory
from inphase.runtime.messages import first_line
from inphase.serving.requests import Delta, Finish, Refusal, Request, WholeWeights

T = TypeVar("T")
# Seconds of sampling between reports. The GPU idles while each reply's news is passed on, so more
# replies get a longer slice.
_SHORTEST_SLICE, _SLICE_OF_A_REPLY, _LONGEST_SLICE = 0.01, 0.001, 0.06
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(eq=False)
class _Ticket:
    request: Request
    inbox: asyncio.Queue[Delta | Exception] = field(default_factory=asyncio.Queue)
    id: int = -1
    has_begun: bool = False


@dataclass(frozen=True)
class _Update:
    apply: Callable[[], None]
    version: str | None
    done: Future[int] = field(default_factory=Future)


class Engine:
    """Its public methods belong to the event loop, and the others to the thread."""

    def __init__(self, service: _engine.Service, max_requests: int) -> None:
        self.version = "0"
        self.open_requests = 0
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()  # with any fatal error
        self._service = service
        self._max_requests = max_requests
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tickets: dict[int, _Ticket] = {}
        self._held: deque[_Ticket] = deque()  # these wait for room for their weights
        self._whole_weights: WholeWeights | None = None
        self._has_room = asyncio.Semaphore(max_requests)
        self._updates: deque[_Update] = deque()
        self._mail: list[tuple[_Ticket, Delta | Exception]] = []
        self._is_paused = False
        self._is_closed = False
        threading.Thread(target=self._work, name="inphase-engine").start()

    async def sample(self, request: Request) -> AsyncGenerator[Delta, None]:
        if self.open_requests >= self._max_requests:
            raise Refusal(f"{self.open_requests} requests are open, as many as --max-requests", 429)
        ticket = _Ticket(request)
        self.open_requests += 1
        self._commands.put(lambda: self._held.append(ticket))
        try:
            while True:
                news = await ticket.inbox.get()
                if isinstance(news, Exception):
                    raise news
                yield news
                if news.finish:
                    return
        finally:
            self.open_requests -= 1
            self._commands.put(lambda: self._end(ticket))

    async def sample_in_turn(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Waits where `sample` would refuse one request too many."""
        async with self._has_room, aclosing(self.sample(request)) as deltas:
            async for delta in deltas:
                yield delta

    async def run(self, task: Callable[[], T]) -> T:
        """Between two steps of sampling. If the task raises, so does this, and sampling goes on."""
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(task())
                except Exception as error:
                    result.set_exception(error)

        self._commands.put(run)
        return await asyncio.wrap_future(result)

    async def abort(self, name: str | None) -> None:
        """The request of that name, or all. Each is answered with its tokens so far."""
        await self._call(lambda: self._abort(name))

    async def pause(self, mode: str) -> None:
        def pause() -> None:
            self._is_paused = True
            if mode == "abort":
                self._abort(None)
            elif mode == "retract":
                self._service.retract()

        await self._call(pause)

    async def resume(self) -> None:
        await self._call(lambda: setattr(self, "_is_paused", False))

    async def flush(self) -> bool:
        """Empties the prefix cache, unless requests are running."""

        def flush() -> bool:
            if self._service.running == 0:
                self._service.forget_prefixes()
            return self._service.running == 0

        return await self._call(flush)

    async def update(self, apply: Callable[[], None], version: str | None) -> int:
        """Changes the weights once no reply is under way, or at once in a pause.

        Requests that have not begun wait for it. Returns how many were paused or waiting.
        """
        update = _Update(apply, version)
        self._commands.put(lambda: self._updates.append(update))
        return await asyncio.wrap_future(update.done)

    async def status(self) -> dict[str, Any]:
        def status() -> dict[str, Any]:
            running = self._service.running
            waiting = len(self._tickets) + len(self._held) - running
            counts = {"num_running_reqs": running, "num_waiting_reqs": waiting}
            return counts | self._service.stats()

        return await self._call(status)

    def close(self) -> None:
        self._commands.put(lambda: setattr(self, "_is_closed", True))

    async def _call(self, task: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                result.set_result(task())

        self._commands.put(run)
        return await asyncio.wrap_future(result)

    def _work(self) -> None:
        failure = None
        try:
            while not self._is_closed:
                self._turn()
        except Exception as error:  # the cache or the weights may be in any state
            failure = error
        cause = f"the engine failed: {first_line(failure)}" if failure else "the server is closing"
        self._mail += [(ticket, Refusal(cause, 503)) for ticket in self._all_tickets()]
        self._send_mail()
        end = self.ended.set_exception if failure else self.ended.set_result
        self._loop.call_soon_threadsafe(end, failure)  # type: ignore[arg-type]

    def _turn(self) -> None:
        if not self._updates and (self._is_paused or not (self._tickets or self._held)):
            self._commands.get()()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        self._admit()
        while self._updates and (self._is_paused or not self._has_replies_under_way()):
            self._apply(self._updates.popleft())
        if self._tickets and not self._is_paused:
            seconds = min(
                max(len(self._tickets) * _SLICE_OF_A_REPLY, _SHORTEST_SLICE), _LONGEST_SLICE
            )
            for progress in self._service.run(seconds, only_begun=bool(self._updates)):
                if progress.id in self._tickets:
                    self._report(progress)
        self._send_mail()

    def _has_replies_under_way(self) -> bool:
        return any(ticket.has_begun for ticket in self._tickets.values())

    def _all_tickets(self) -> list[_Ticket]:
        return [*self._tickets.values(), *self._held]

    def _admit(self) -> None:
        """In the order of arrival, so that popular weights cannot shut others out."""
        while self._held:
            try:
                if not self._submit(self._held[0]):
                    return
            except (InputError, OutOfMemory) as error:
                self._mail.append((self._held[0], error))
            self._held.popleft()

    def _submit(self, ticket: _Ticket) -> bool:
        request = ticket.request
        if request.whole_weights not in (None, self._whole_weights):
            if self._tickets:
                return False
            self._whole_weights = None
            self._service.forget_prefixes()
            request.whole_weights.load()
            self._whole_weights = request.whole_weights
        options = _engine.SamplingOptions(
            max_new_tokens=max(request.max_new_tokens, 1),  # scoring a prompt takes one step
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            stop_tokens=request.stop_tokens,
            seed=request.seed,
        )
        if request.steering is not None:
            options.steer(request.steering.for_engine())
        if request.grammar is not None:
            options.read_grammars_with(request.grammar.reader.for_engine())
        grammar = request.grammar.text if request.grammar else ""
        id = self._service.submit(
            request.prompt, options, request.score_from, request.images, request.adapter, grammar
        )
        if id is not None:
            ticket.id = id
            self._tickets[id] = ticket
        return id is not None

    def _end(self, ticket: _Ticket) -> None:
        if self._tickets.pop(ticket.id, None):
            self._service.cancel(ticket.id)
        elif ticket.id < 0 and ticket in self._held:
            self._held.remove(ticket)

    def _abort(self, name: str | None) -> None:
        for ticket in self._all_tickets():
            if name in (None, ticket.request.name):
                self._end(ticket)
                self._mail.append((ticket, Delta(finish="abort", version=self.version)))

    def _apply(self, update: _Update) -> None:
        if not update.done.set_running_or_notify_cancel():
            return
        try:
            update.apply()
        except InputError as error:  # raised before any weight has changed
            update.done.set_exception(error)
            return
        self._service.forget_prefixes()
        self.version = self.version if update.version is None else update.version
        update.done.set_result(len(self._tickets))

    def _report(self, progress: _engine.Progress) -> None:
        ticket, reply = self._tickets[progress.id], progress.reply
        ticket.has_begun = True
        if any(map(math.isnan, [*reply.logprobs, *progress.prompt_logprobs])):
            del self._tickets[progress.id]
            if not reply.ended:
                self._service.cancel(progress.id)
            self._mail.append((ticket, Refusal("the model's output is not finite", 500)))
            return
        if reply.failure:  # which has ended it
            del self._tickets[progress.id]
            self._mail.append((ticket, Refusal(f"the grammar could not go on: {reply.failure}")))
            return
        limit = ticket.request.max_new_tokens
        finish: Finish | None = None
        if reply.ended:
            finish = "length" if reply.truncated or limit == 0 else "stop"
            del self._tickets[progress.id]
        delta = Delta(
            reply.tokens[:limit],
            [max(logprob, _LEAST_LOGPROB) for logprob in reply.logprobs[:limit]],
            finish,
            self.version,
            [max(logprob, _LEAST_LOGPROB) for logprob in progress.prompt_logprobs],
            progress.reused_tokens,
            reply.drafted,
            reply.accepted,
            progress.alternatives[:limit],
            progress.prompt_alternatives,
        )
        self._mail.append((ticket, delta))

    def _send_mail(self) -> None:
        def deliver(mail: list[tuple[_Ticket, Delta | Exception]]) -> None:
            for ticket, news in mail:
                ticket.inbox.put_nowait(news)

        if self._mail:
            self._loop.call_soon_threadsafe(deliver, self._mail)
            self._mail = []
