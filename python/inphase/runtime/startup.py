"""Lets Ctrl-C, or the wrong torch, end the `inphase` command quietly while it is importing.

Python imports the package, and with it torch, before any line of the command runs. A
KeyboardInterrupt in there prints a traceback, or aborts inside torch's C++. A program that imports
inphase as a library keeps its own handling of signals.
"""

import os
import signal
import sys
from types import FrameType

from inphase.runtime.build_info import torch_mismatch


def exit_on_ctrl_c() -> None:
    if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


def raise_on_ctrl_c() -> None:
    """Back to Python's own way, once there may be something to save or to clean up."""
    if signal.getsignal(signal.SIGINT) is _exit:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def require_matching_torch(version: str, cuda: str | None) -> None:
    if problem := torch_mismatch(version, cuda):
        raise (
            SystemExit(f"inphase: error: {problem}") if _is_the_command() else ImportError(problem)
        )


def _is_the_command() -> bool:
    # While `python -m NAME` imports the package, argv has "-m" where the name was.
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv)] in ("inphase", "-minphase")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "inphase"


def _exit(number: int, frame: FrameType | None) -> None:
    os._exit(128 + number)
