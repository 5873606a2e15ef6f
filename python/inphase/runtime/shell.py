"""An `os.system` that time limits and stop signals can break out of.

The C library's waits through every signal, and makes the whole process ignore Ctrl-C meanwhile.
"""

import os
import signal
import subprocess
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from unittest.mock import patch


def interruptible_system() -> AbstractContextManager[object]:
    return patch.object(os, "system", system)


def system(command: str | bytes | os.PathLike[str]) -> int:
    """Returns the shell's wait status. If the wait is broken, the command is killed."""
    with subprocess.Popen(
        os.fsencode(command), shell=True, close_fds=False, restore_signals=False
    ) as shell:
        try:
            code = shell.wait()
        except BaseException:
            _kill_tree(shell.pid)
            raise
    return code << 8 if code >= 0 else -code


def _kill_tree(root: int) -> None:
    """A process group of its own would cut the command off from the terminal."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # it has just ended
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    doomed = [root]
    while doomed:
        doomed += children.pop(process := doomed.pop(), [])
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
