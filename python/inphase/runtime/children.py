"""Child processes: those that a run starts never outlive it, and users' forks never rejoin it."""

import asyncio
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

_SET_PARENT_DEATH_SIGNAL = 1
_SECONDS_TO_DIE = 3
_OF_A_RANK = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

Process = asyncio.subprocess.Process

_starting_folder: str | None = None


def note_starting_folder() -> None:
    global _starting_folder
    _starting_folder = os.getcwd()


def starting_folder() -> str:
    """Where the job began, even if users' code has called `os.chdir` since."""
    return _starting_folder or os.getcwd()


async def start(
    main: Callable[[], object], *arguments: str, variables: dict[str, str], **streams: Any
) -> Process:
    code = (
        f"from {__name__} import end_with; end_with({os.getpid()}); "
        f"from {main.__module__} import {main.__name__} as main; raise SystemExit(main())"
    )
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_A_RANK}
    # In a session of its own, it misses Ctrl-C, and can be killed with all that it started.
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", code, *arguments),
        env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables,
        cwd=starting_folder(),
        start_new_session=True,
        **streams,
    )


async def end(process: Process | None) -> None:
    if process is not None and process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # `wait` also waits for its pipes, which a child in another session may hold open.
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _SECONDS_TO_DIE)


def end_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:  # it died while this process was starting
        sys.exit(1)


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child of `os.fork` that leaves the block exits, or it would go on as a second trainer."""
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
