"""Tells whether what an option names has changed, where the option's own value does not show it."""

import hashlib
import inspect
import json
import os
import sys
from functools import partial
from types import CodeType
from typing import Any

from inphase.config.options import TrainOptions
from inphase.config.rl_options import is_url
from inphase.config.schema import options_of


def code_fingerprints(options: TrainOptions, salt: str) -> dict[str, str]:
    """Of each reward and hook and of their arguments, by option. They must have been loaded."""
    found = {}
    for name, declared in options_of(TrainOptions).items():
        value = getattr(options, name)
        if is_url(value) and name in ("reward", "teacher"):
            found[name] = _of_secret(value, salt)
        elif declared.kind == "function" and (code := _code_of(value)):
            found[name] = hashlib.sha256(code).hexdigest()
    arguments = json.dumps(options.hook_args, default=lambda x: type(x).__name__, skipkeys=True)
    return found | {"hook_args": _of_secret(arguments, salt) if options.hook_args else ""}


def _of_secret(text: str, salt: str) -> str:
    """Slow, salted and short, so that it does not give a password away."""
    secret = text.encode(errors="backslashreplace")
    return hashlib.scrypt(secret, salt=salt.encode(), n=2**14, r=8, p=1, dklen=3).hex()


def _code_of(choice: object) -> bytes:
    if isinstance(choice, str):
        module = sys.modules.get(choice.rpartition(".")[0])
        file = choice.rpartition(":")[0] or getattr(module, "__file__", None) or ""
        if not os.path.isfile(file):
            return b""
        with open(file, "rb") as source:
            return source.read()
    function: Any = choice.func if isinstance(choice, partial) else choice
    code = getattr(inspect.unwrap(function), "__code__", None)
    return ascii(_without_places(code)).encode() if isinstance(code, CodeType) else b""


def _without_places(part: object) -> object:
    """A notebook's function has no file, and another line number in each session."""
    if isinstance(part, CodeType):
        return part.co_code, part.co_names, [*map(_without_places, part.co_consts)]
    return sorted(map(ascii, part)) if isinstance(part, frozenset) else part
