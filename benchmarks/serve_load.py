"""Starts a server on loopback, and keeps many clients on it, some of them rude.

It fails if a valid request goes unanswered, and prints the server's memory over time.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

BAD_BODIES = [b"{", b"[" * 5000, b'{"input_ids": [-1]}', b'{"input_ids": [1], "stream": 3}']


def memory_mib(process: int) -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


class Client:
    def __init__(self, session: aiohttp.ClientSession, seed: int, counts: Counter[str]) -> None:
        self.session = session
        self.rng = random.Random(seed)
        self.counts = counts
        self.history: list[int] = []

    async def run(self, until: float) -> None:
        actions = {self.converse: 6, self.abort: 1, self.hang_up: 1, self.misbehave: 2}
        while time.monotonic() < until:
            (action,) = self.rng.choices(list(actions), list(actions.values()))
            await action()
            self.counts[action.__name__] += 1

    def request(self, limit: int, **more: Any) -> dict[str, Any]:
        self.history = self.history if len(self.history) < 300 else []
        self.history += self.rng.choices(range(32), k=self.rng.randint(1, 60))
        temperature = self.rng.choice([0, 0.7, 1])
        parameters = {"max_new_tokens": limit, "ignore_eos": True, "temperature": temperature}
        return {"input_ids": self.history, "sampling_params": parameters, **more}

    async def post(self, path: str, payload: dict[str, Any]) -> Any:
        async with self.session.post(path, json=payload, raise_for_status=True) as response:
            return json.loads(await response.read() or "null")

    async def converse(self) -> None:
        limit = self.rng.randint(1, 40)
        answer = await self.post("/generate", self.request(limit))
        assert len(answer["output_ids"]) == limit, answer
        self.history += answer["output_ids"]
        self.counts["cached tokens"] += answer["meta_info"]["cached_tokens"]

    async def abort(self) -> None:
        name = str(self.rng.random())
        answer = asyncio.ensure_future(self.post("/generate", self.request(100, rid=name)))
        await asyncio.sleep(self.rng.random() / 2)
        await self.post("/abort_request", {"rid": name})
        assert (await answer)["meta_info"]["finish_reason"]["type"] in ("abort", "length")

    async def hang_up(self) -> None:
        payload = self.request(100, stream=self.rng.random() < 0.5)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rng.random() / 2):
                async with self.session.post("/generate", json=payload) as response:
                    await response.read()

    async def misbehave(self) -> None:
        async with self.session.post("/generate", data=self.rng.choice(BAD_BODIES)) as response:
            assert response.status == 400, await response.text()


async def load(url: str, process: int, clients: int, seconds: float) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    memory = []
    limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(120)}
    async with aiohttp.ClientSession(url, **limits) as session, asyncio.TaskGroup() as tasks:
        until = time.monotonic() + seconds
        crowd = [tasks.create_task(Client(session, n, counts).run(until)) for n in range(clients)]
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            memory.append(round(memory_mib(process)))
        await asyncio.wait(crowd)
        await asyncio.sleep(0.5)
        async with session.get("/v1/loads") as response:
            (state,) = (await response.json())["loads"]
    left = state["num_running_reqs"] + state["num_waiting_reqs"]
    return {**counts, "left over": left, "memory in MiB": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=300)
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "inphase", "serve", *flags, "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().strip() or sys.exit("the server did not start")
            print(json.dumps(asyncio.run(load(url, server.pid, args.clients, args.seconds))))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
