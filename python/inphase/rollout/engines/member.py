"""Keeps one engine of a pool alive and on the latest weights."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.serve_options import KEY_VARIABLE
from inphase.rollout.engines.client import Client, Weights
from inphase.rollout.engines.process import EngineProcess
from inphase.rollout.engines.vetting import Unsuitable, check_settings, check_temperature
from inphase.runtime.http_client import BadStatus
from inphase.runtime.messages import first_line, say

_MOST_FRUITLESS_LIVES = 5
_SECONDS_BETWEEN_PROBES = 1.0


class Member:
    """`latest` gives the pool's weights, and `changed` is called when it may take more requests."""

    def __init__(
        self,
        name: str,
        place: EngineProcess | str,
        options: TrainOptions,
        latest: Callable[[], Weights],
        changed: Callable[[], None],
    ) -> None:
        self.name = name
        self.failures = 0
        self.last_fault = "it has not started"
        self.is_given_up = False
        self._place = place
        self._options = options
        self._latest = latest
        self._changed = changed
        self._client: Client | None = None
        self._requests: set[asyncio.Task[Any]] = set()
        self._fault: Exception | None = None
        self._wake = asyncio.Event()
        self._fruitless_lives = 0
        self._has_served = False

    @property
    def load(self) -> int:
        return len(self._requests)

    @property
    def is_up(self) -> bool:
        return self._client is not None and self._fault is None

    @property
    def is_current(self) -> bool:
        return self.is_up and bool(self._client and self._client.version == self._latest().version)

    def wake(self) -> None:
        self._wake.set()

    async def generate(self, prompt: list[int], parameters: dict[str, Any]) -> _engine.Reply | None:
        """None if the request must be retried."""
        client = self._client
        assert client is not None
        request = asyncio.ensure_future(client.generate(prompt, parameters))
        self._requests.add(request)
        try:
            await asyncio.wait([request])
            reply = None if request.cancelled() else request.result()
        except InputError as error:
            status = error.status if isinstance(error, BadStatus) else None
            if status == 400:
                raise InputError(f"{self.name} refused a request: {error}") from None
            if status != 429 and client is self._client:
                self._fault = self._fault or error
            return None
        finally:
            request.cancel()
            self._requests.discard(request)
            self.wake()
            self._changed()
        self._fruitless_lives *= reply is None
        return reply

    async def supervise(self) -> None:
        process = self._place if isinstance(self._place, EngineProcess) else None
        while not self.is_given_up:
            try:
                await self._live()
            except Unsuitable as error:
                raise InputError(f"{self.name} {error}") from None
            except (InputError, OSError, RuntimeError) as error:  # c10d raises RuntimeError
                self._note(error, process)
            finally:
                self._client = self._fault = None
                for request in self._requests:
                    request.cancel()
                if process is not None:
                    await process.end()
            self._changed()
            await asyncio.sleep(0 if process else _SECONDS_BETWEEN_PROBES)

    def _note(self, error: Exception, process: EngineProcess | None) -> None:
        self.last_fault = str(error) if isinstance(error, InputError) else first_line(error)
        is_news = process is not None or self._fruitless_lives == 0
        # An attached server may recover, so it is given up only if it keeps answering with a 4xx.
        is_refusal = isinstance(error, BadStatus) and error.status < 500
        self._fruitless_lives += 1
        self.is_given_up = bool(process and process.was_refused) or (
            bool(process or is_refusal) and self._fruitless_lives >= _MOST_FRUITLESS_LIVES
        )
        if is_news:
            self.failures += 1
            plan = "given up" if self.is_given_up else "restarted" if process else "left out"
            say(f"{self.name} is {plan}: {self.last_fault}")

    async def _live(self) -> None:
        """Starts or attaches to the engine, and serves with it until it fails."""
        seconds = self._options.engine_timeout
        if isinstance(self._place, str):
            client = Client(self._place, os.environ.get(KEY_VARIABLE))
        else:
            client = Client(await _within(seconds, "start", self._place.start()), self._place.key)
        await _within(self._options.engine_probe_timeout, "answer", client.greet())
        await _within(seconds, "answer", check_settings(client, self._options))
        tasks = [asyncio.ensure_future(work(client)) for work in (self._probe, self._keep_current)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()

    async def _probe(self, client: Client) -> None:
        seconds = self._options.engine_probe_timeout
        while True:
            await asyncio.sleep(min(_SECONDS_BETWEEN_PROBES, seconds))
            try:
                await client.probe(seconds)
            except TimeoutError:
                raise InputError(f"it did not answer within {seconds:g} s") from None

    async def _keep_current(self, client: Client) -> None:
        """Weights change only when no request is open, so each reply has just one version."""
        by_disk = self._options.weight_push == "disk"
        while True:
            self._wake.clear()
            if self._fault is not None:
                raise self._fault
            if client.version == self._latest().version or self._requests:
                await self._wake.wait()
                continue
            push = client.push(self._latest(), by_disk)
            try:
                await _within(self._options.engine_timeout, "take the weights", push)
            except BadStatus as error:
                if error.status == 400 and not client.is_ours and not self._has_served:
                    raise Unsuitable(
                        f"cannot load the trainer's weights ({error}); it must see the run's "
                        "folder at the same path, and be started from an unquantized model"
                    ) from None
                raise
            if self._client is None:
                check = check_temperature(client, self._options)
                await _within(self._options.engine_timeout, "answer", check)
            self._client, self._has_served = client, True
            self._changed()


async def _within(seconds: float, action: str, work: Any) -> Any:
    try:
        return await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise InputError(f"it did not {action} within {seconds:g} s") from None
