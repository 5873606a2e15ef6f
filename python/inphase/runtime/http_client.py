"""Requests to the URLs that a user has named. They run on the background loop."""

import asyncio
import atexit
import json
import random
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from inphase._engine import InputError
from inphase.runtime import background
from inphase.runtime.messages import brief
from inphase.runtime.redaction import redacted, remember_url

if TYPE_CHECKING:
    import aiohttp

CONNECTIONS = 64
MAX_ANSWER_BYTES = 64 << 20


def check_url(url: str, option: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{option} is not a URL such as http://HOST:PORT/PATH")
    remember_url(url)


def seconds_before_retry(failures: int) -> float:
    return min(2.0 ** min(failures, 5), 30) + random.random()


class BadStatus(InputError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(
            f"the server answered with status {status}: {redacted(text[:2000])[:300]!r}"
        )
        self.status = status


async def post_json(url: str, payload: object) -> Any:
    return await request_json("POST", url, payload)


async def request_json(method: str, url: str, payload: object, key: str | None = None) -> Any:
    """One try, for as long as the caller waits. A redirect is not followed."""
    import aiohttp

    body = bytearray()
    try:
        session = _session(asyncio.get_running_loop())
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
        data = None if method == "GET" else json.dumps(payload, default=str)
        sent = session.request(method, url, data=data, headers=headers, allow_redirects=False)
        async with sent as answer:
            async for chunk in answer.content.iter_any():
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise InputError(f"the answer is longer than {MAX_ANSWER_BYTES >> 20} MiB")
    except aiohttp.ClientResponseError as error:  # its own text has the URL, with any key in it
        raise InputError(f"the answer is not HTTP: {brief(redacted(error.message))}") from None
    except aiohttp.ClientError as error:
        raise InputError(f"the request failed: {redacted(str(error))}") from None
    text = body.decode(errors="replace")
    if answer.status >= 300:
        raise BadStatus(answer.status, text)
    try:
        return json.loads(text or "null")
    except (ValueError, RecursionError):
        raise InputError(f"the answer is not JSON: {brief(redacted(text[:2000]))}") from None


@cache
def _session(loop: asyncio.AbstractEventLoop) -> "aiohttp.ClientSession":
    import aiohttp  # slow to import, and most runs do without it

    connector = aiohttp.TCPConnector(limit=0)
    session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
    atexit.register(_close, session)
    return session


def _close(session: "aiohttp.ClientSession") -> None:
    with suppress(TimeoutError):
        background.start(session.close()).result(timeout=1)
