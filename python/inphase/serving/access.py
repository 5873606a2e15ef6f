"""Who may use the server."""

import hmac
import ipaddress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from inphase.serving.requests import Refusal


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def guard(key: str | None) -> Middleware:
    """With a key, every route but /health needs it. Without one, only local programs may call."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if key is None:
            # A web page can make its visitor's browser call a local port, also under another name.
            is_from_a_page = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
            if is_from_a_page or not is_loopback(_host_of(request)):
                raise Refusal("without an API key, only programs on this machine are served", 403)
        elif request.path != "/health":
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {key}".encode()):
                raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")
        return await handler(request)

    return check


def _host_of(request: web.Request) -> str | None:
    try:
        return request.url.host
    except ValueError:
        return None
