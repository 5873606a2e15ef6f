"""Keeps keys and passwords out of messages and stored files.

A library's exception may quote a URL, a header or a command line. For the terminal, whatever looks
like a secret is taken out. No such search finds them all, so a file gets only plain words,
and of an exception only those that stand in the code which raised it.
"""

import linecache
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

HIDDEN = "..."
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|pwd|auth|authorization|credentials?|cookie|signature|bearer)\b",
    re.IGNORECASE,
)
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,20}://[^\s'\"<>]+", re.IGNORECASE)
# A match is replaced, but for its first group.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(\?)[\w.%-]+=[^\s'\"]*",
        r"(--(?:[\w-]*-)?(?:api-?key|token|secret|password)['\"]?,? )[^\s,]+",
        r"(\burl: ?)/[^\s'\"]+",
        r"(\b(?:bearer|basic) )[\w.~+/=-]{6,}",
        r"((?:key|token|secret|passw(?:or)?d|pwd|auth|authorization|cookie|signature)"
        r"(?: provided)?\\?['\"]? ?[:=] ?)(?:b?'[^']*'?|b?\"[^\"]*\"?|(?:bearer |token )?[^\s,]+)",
        r"(?<![\w/.-])()(?=[\w-]{0,200}\d)[\w-]{24,}(?![\w/-])",
    )
]
_PLAIN_WORD = re.compile(
    r"\(?([A-Za-z][a-z']{0,15}(-[a-z]{1,15})?|[A-Z]{2,5}|--[a-z-]+|-?\d{1,4}(\.\d{1,3})?)[).,:;]*"
)
_RAISED = re.compile(r"(.*?\braised [A-Za-z_]\w*:?(?: |$))?(.*?)( \(at [^()]+:\d+\))?,?", re.DOTALL)

_known: set[str] = set()


def origin(url: str) -> str:
    """The scheme, host and port. Any other part of a URL may be its key."""
    scheme, _, rest = url.partition("://")
    host = re.split("[/?#]", rest)[0].rpartition("@")[2]
    is_host = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", host)
    return f"{scheme}://{host if is_host else HIDDEN}"


def without_paths(text: str) -> str:
    """Each URL in it is cut down to its origin."""
    return _URL.sub(lambda url: origin(url[0]), text)


def remember_url(url: str) -> None:
    """A server may quote a part of its URL back, with nothing to say that it is a secret."""
    parts = urlsplit(url)
    values = [value or name for name, value in parse_qsl(parts.query, keep_blank_values=True)]
    values += [parts.username or "", parts.password or "", parts.query]
    values += [step for step in parts.path.split("/") if not _PLAIN_WORD.fullmatch(step)]
    _known.update(values, map(unquote, values))


def redacted(text: str) -> str:
    of_environment = {value for name, value in os.environ.items() if _is_secret_variable(name)}
    for secret in sorted(_known | of_environment, key=len, reverse=True):
        if len(secret) >= 2 * _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
        elif len(secret) >= _SHORTEST_SECRET:  # it may also be a part of an ordinary word
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    text = without_paths(text)
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def storable(failure: str) -> str:
    """An exception's type and place, and its message as far as that is plain, fixed prose."""
    if not failure:
        return ""
    parts = _RAISED.fullmatch(failure)
    assert parts is not None
    start, message, place = parts.groups("")
    code = _code_at(place) if start.endswith(": ") else None
    kept: list[str] = []
    for word in (words := redacted(message).split()):
        so_far = re.escape(" ".join([*kept, word]))
        is_fixed = code is None or re.search(rf"['\"]{so_far}(?!\w)", code)
        if not (is_fixed and _PLAIN_WORD.fullmatch(word)):
            break
        kept.append(word)
        # What follows a colon is most often a value, and a password may be a plain word.
        if word.endswith(":") or (_SECRET_NAME.search(word) and "--reward-key" not in word):
            break
    if start and not all(map(_PLAIN_WORD.fullmatch, start.split()[:-1])):
        start = ""
    return start + " ".join(kept if kept == words else [*kept, HIDDEN]) + place


def _code_at(place: str) -> str:
    """The line that " (at FILE:LINE)" names, and the next, where a long message begins."""
    file, _, line = place.removeprefix(" (at ").removesuffix(")").rpartition(":")
    if not os.path.isfile(file):
        return ""
    file = os.path.abspath(file)  # a relative name may be cached for another folder's file
    linecache.checkcache(file)
    return linecache.getline(file, int(line)) + linecache.getline(file, int(line) + 1)


def _is_secret_variable(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and bool(_SECRET_NAME.search(name))
