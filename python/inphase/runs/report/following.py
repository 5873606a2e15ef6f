"""`inphase report --follow`: the page and its newer data, served on this machine only."""

import asyncio
import secrets

from aiohttp import web

from inphase._engine import InputError
from inphase.runs.report.contents import Contents
from inphase.runs.report.page import as_json, page
from inphase.runtime.messages import say
from inphase.serving.web import listen

_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}


def follow(contents: Contents, port: int) -> None:
    contents.read()  # so that a bad file is refused here, and not only in the browser
    asyncio.run(_serve(contents, port))


async def _serve(contents: Contents, port: int) -> None:
    async def answer(request: web.Request) -> web.Response:
        try:
            # The version is taken first, so what is written during the reading is sent again.
            version = contents.version()
            if request.query.get("version") == version:
                return web.Response(status=204, headers=_HEADERS)
            runs = contents.read()
        except (InputError, OSError) as error:  # a run that resumes removes files
            return web.Response(status=503, text=str(error), headers=_HEADERS)
        if request.path.endswith("/data"):
            text, kind = as_json({"runs": runs, "version": version}), "application/json"
        else:
            text, kind = page(runs, version), "text/html"
        return web.Response(text=text, content_type=kind, headers=_HEADERS)

    # The path cannot be guessed, and so keeps out the machine's other users and other web pages.
    path = f"/{secrets.token_urlsafe(18)}/"
    app = web.Application()
    app.add_routes([web.get(path, answer), web.get(f"{path}data", answer)])
    runner, port = await listen(app, "127.0.0.1", port)
    try:
        print(f"http://127.0.0.1:{port}{path}", flush=True)
        say("the report follows the runs there, until Ctrl-C")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
