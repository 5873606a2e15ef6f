"""The report's HTML, with its style, script and data inside it."""

import base64
import hashlib
import json
from importlib import resources

MARK = b"<!doctype html>\n<!-- inphase report -->"
_SCRIPTS = ("elements.js", "plots.js", "cards.js", "prompts.js", "replies.js", "page.js")


def as_json(contents: object) -> str:
    """Without a "<", no text can end the element that holds it."""
    return json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def page(runs: object, version: str | None = None) -> str:
    """With a `version`, the page asks its server for newer data."""

    def read(name: str) -> str:
        return (resources.files(__package__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(read, _SCRIPTS))
    return read("page.html").format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        connect="none" if version is None else "self",
        style=read("page.css"),
        script=script,
        data=as_json({"runs": runs, "version": version}),
    )
