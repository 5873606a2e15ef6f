"""Rewards in processes of their own, which are killed when they overrun.

A worker reads calls from its standard input. Pickles pass only between it and its parent.
"""

import asyncio
import os
import pickle
import struct
import sys
from contextlib import suppress
from typing import IO, Any

from inphase.rewards.function import find_reward
from inphase.rewards.runners import Raised
from inphase.rewards.user_code import located
from inphase.runtime import background, children
from inphase.runtime.children import Process, ending_forks
from inphase.runtime.messages import first_line
from inphase.runtime.time_limits import within

_LENGTH = struct.Struct("<Q")
_SECONDS_TO_START = 600


class InProcesses:
    def __init__(self, choice: str, args: object, seconds: float, count: int) -> None:
        self._setup = choice, args
        self._seconds = seconds
        self._turns = asyncio.Semaphore(count)
        self._idle: list[Process] = []
        self._busy: set[asyncio.Task[Any]] = set()

    async def run(self, argument: Any) -> Any:
        await self._turns.acquire()
        # A call that is no longer wanted runs on, which is cheaper than starting a new worker.
        call = asyncio.create_task(self._call(argument))
        self._busy.add(call)
        call.add_done_callback(self._end_turn)
        failure, value, changed = await asyncio.shield(call)
        if failure:
            raise Raised(failure)
        for sample, other in zip(_listed(argument), _listed(changed), strict=True):
            vars(sample).update(vars(other))
        return value

    def close(self) -> None:
        async def end_all() -> None:
            for call in self._busy:
                call.cancel()
            await asyncio.gather(*self._busy, return_exceptions=True)
            while self._idle:
                await children.end(self._idle.pop())

        with suppress(TimeoutError):
            background.start(end_all()).result(timeout=5)

    async def _call(self, argument: Any) -> Any:
        worker = self._idle.pop() if self._idle else None
        try:
            if worker is None:
                worker = await _start_worker()
                await within(_SECONDS_TO_START, _ask(worker, self._setup))
            answer = await within(self._seconds, _ask(worker, argument))
        except BaseException:
            await children.end(worker)
            raise
        self._idle.append(worker)
        return answer

    def _end_turn(self, call: asyncio.Task[Any]) -> None:
        self._busy.remove(call)
        self._turns.release()
        if not call.cancelled():
            call.exception()  # or asyncio would log one that nobody waits for


def _listed(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]


async def _start_worker() -> Process:
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    return await children.start(serve, variables={"OMP_NUM_THREADS": "1"}, **pipes)


async def _ask(worker: Process, question: object) -> Any:
    assert worker.stdin is not None and worker.stdout is not None
    try:
        worker.stdin.write(_framed(question))
        await worker.stdin.drain()
        (length,) = _LENGTH.unpack(await worker.stdout.readexactly(_LENGTH.size))
        return pickle.loads(await worker.stdout.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        raise Raised(f"ended its process with status {await worker.wait()}") from None


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def _read(source: IO[bytes]) -> Any:
    header = source.read(_LENGTH.size)
    if not header:
        sys.exit()
    return pickle.loads(source.read(_LENGTH.unpack(header)[0]))


def serve() -> None:
    # A reward may print or read, and must not touch the pipes in doing so.
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    reward = find_reward(*_read(questions))
    loop = asyncio.new_event_loop()
    answer = _framed(None)
    while True:
        answers.write(answer)
        answers.flush()
        argument = _read(questions)
        try:
            with ending_forks():
                value = reward.call(argument)
                value = loop.run_until_complete(value) if reward.is_async else value
        except BaseException as error:
            answer = _framed((f"raised {located(error)}", None, None))
            continue
        try:
            answer = _framed(("", value, argument))
        except Exception as error:  # pickle has no one error for what it cannot take
            failure = f"gave what cannot leave its process ({first_line(error)})"
            answer = _framed((failure, None, None))
