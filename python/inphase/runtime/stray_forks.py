"""Ends a child that users' code has forked, before it can carry on as a second trainer."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child of `os.fork` that leaves the block exits as it would at the end of a script."""
    process = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != process:
            _exit(error)
        raise
    if os.getpid() != process:
        _exit(SystemExit())


def _exit(error: BaseException) -> NoReturn:
    status = 1
    with suppress(BaseException):
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
