"""`inphase report`: one page that needs no other file and no network."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.config.options import ReportOptions
from inphase.config.schema import with_defaults
from inphase.runs.report.contents import contents_of
from inphase.runtime.messages import say

_MARK = b"<!doctype html>\n<!-- inphase report -->"


def report(given: Mapping[str, Any], runs: list[str]) -> None:
    options = with_defaults(ReportOptions, given)
    out = Path(options.out)
    if out.exists() and not _is_report(out):
        raise InputError(f"--out {out} exists and is not a report; choose another file")
    contents = contents_of([Path(run) for run in runs], int(options.replies_mib * 2**20))
    draft = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        draft.write_text(_page(contents), encoding="utf-8")
        draft.replace(out)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(f"cannot write --out {out}: {error.strerror}") from None
    say(f"the report is in {out}")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MARK)) in (_MARK, b"")


def _page(contents: object) -> str:
    def read(name: str) -> str:
        return (resources.files(__name__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(read, ("elements.js", "plots.js", "replies.js", "page.js")))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Without a "<", no text can end the element that holds it.
    data = json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    parts = {"digest": digest, "style": read("page.css"), "script": script, "data": data}
    return read("page.html").format(**parts)
