"""Shares pure Python work among copies of this process.

They are forked, since a new interpreter would spend seconds on importing torch. As with torch's
data loaders, the work must not touch CUDA. Each fork has a pipe of its own: ProcessPoolExecutor's
workers share one, and it hangs for ever if one is killed while it sends a large result.
"""

import gc
import os
import signal
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Pipe
from typing import Generic, NoReturn, TypeVar

from inphase.distributed.ranks import ranks_on_this_host
from inphase.runtime.children import end_with

Item = TypeVar("Item")
Result = TypeVar("Result")

_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
_MOST_FORKS = 16


def fork_count() -> int:
    """One for each of this rank's cores, and none if it has just one."""
    cores = len(os.sched_getaffinity(0)) // ranks_on_this_host()
    return min(cores, _MOST_FORKS) if cores > 1 else 0


def map_on_forks(
    function: Callable[[Item], Result], items: Iterable[Item], forks: int
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result. Results and exceptions come in the order of a plain loop.

    What `function` changes in a fork stays there. Closing the iterator ends the forks.
    """
    rest = iter(items)
    busy: deque[_Fork[Item, Result]] = deque()
    with ExitStack() as held:
        while True:
            try:
                item = next(rest)
            except Exception as ending:
                yield from (fork.take() for fork in busy)
                if isinstance(ending, StopIteration):
                    return
                raise
            if forks == 0:
                yield item, function(item)
                continue
            if len(busy) < forks:
                fork = held.enter_context(closing(_Fork(function)))
                fork.start()
            else:
                fork = busy.popleft()
                yield fork.take()
            fork.give(item)
            busy.append(fork)


class _Fork(Generic[Item, Result]):
    """Holds one item at a time. If it cannot start, fails or is killed, this process does its work.

    So an exception is raised here, with its traceback, and never has to cross the pipe.
    """

    def __init__(self, function: Callable[[Item], Result]) -> None:
        self._function = function
        self._process = 0
        self._pipe, self._other_end = Pipe()

    def start(self) -> None:
        parent = os.getpid()
        with self._other_end, suppress(OSError), _safe_to_fork():
            self._process = os.fork()
            if self._process == 0:
                self._serve(parent)

    def give(self, item: Item) -> None:
        self._item = item
        with suppress(OSError):
            self._pipe.send(item)

    def take(self) -> tuple[Item, Result]:
        with suppress(EOFError, OSError):
            return self._item, self._pipe.recv()
        return self._item, self._function(self._item)

    def close(self) -> None:
        self._pipe.close()
        if self._process:
            with suppress(ProcessLookupError, ChildProcessError):  # a program may ignore SIGCHLD
                os.kill(self._process, signal.SIGKILL)
                os.waitpid(self._process, 0)

    def _serve(self, parent: int) -> NoReturn:
        try:
            gc.freeze()  # or a collection would copy the parent's pages, and finalise its objects
            self._pipe.close()  # so that it sees the end, even if Ctrl-C lost the parent its id
            end_with(parent)
            while True:
                self._other_end.send(self._function(self._other_end.recv()))
        finally:
            os._exit(0)


@contextmanager
def _safe_to_fork() -> Iterator[None]:
    """Blocks signals and the tokenizer's threads. A fork never leaves the block, so keeps both."""
    signals = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    setting = os.environ.get(_TOKENIZER_THREADS)
    os.environ[_TOKENIZER_THREADS] = "false"
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # on threads
            yield
    finally:
        if setting is None:
            del os.environ[_TOKENIZER_THREADS]
        else:
            os.environ[_TOKENIZER_THREADS] = setting
        signal.pthread_sigmask(signal.SIG_SETMASK, signals)
