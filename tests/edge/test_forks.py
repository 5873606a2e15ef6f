"""Work that is shared among forks ends as a plain loop would, and leaves no process behind."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from inphase.data.forks import fork_count, map_on_forks


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    def state():
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return children(), blocked, os.environ.get("TOKENIZERS_PARALLELISM")

    before = state()
    yield
    assert state() == before


@pytest.mark.parametrize("forks", [0, 1, 3])
def test_results_come_in_order_from_as_many_processes(forks):
    done = list(map_on_forks(lambda n: (n * n, os.getpid()), range(10), forks))
    assert [(n, square) for n, (square, _) in done] == [(n, n * n) for n in range(10)]
    processes = {process for _, (_, process) in done}
    assert len(processes - {os.getpid()}) == forks
    assert (os.getpid() in processes) == (forks == 0)


def test_items_and_results_may_be_larger_than_a_pipe():
    texts = [letter * 3_000_000 for letter in "abcde"]
    assert dict(map_on_forks(str.upper, texts, 2)) == {text: text.upper() for text in texts}


@pytest.mark.parametrize("forks", [0, 3])
@pytest.mark.parametrize(("bad", "error"), [(3, KeyError), (4, KeyError), (None, OSError)])
def test_the_first_exception_is_raised_after_the_results_before_it(bad, error, forks):
    def items():
        yield from range(5)
        raise OSError("the file is gone")

    def work(n):
        if n == bad:
            raise KeyError(n)
        return n

    seen = []
    with pytest.raises(error):
        for _, result in map_on_forks(work, items(), forks):
            seen.append(result)
    assert seen == list(range(bad or 5))


def test_the_work_of_a_killed_fork_is_done_here():
    parent = os.getpid()

    def work(n):
        if n == 2 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return -n

    assert dict(map_on_forks(work, range(9), 2)) == {n: -n for n in range(9)}


def test_the_work_is_done_here_if_no_fork_can_start(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert dict(map_on_forks(abs, [-1, -2, -3], 2)) == {-1: 1, -2: 2, -3: 3}


def test_a_fork_ends_if_ctrl_c_comes_as_it_is_made(monkeypatch):
    fork, made = os.fork, []

    def interrupted():
        if process := fork():
            made.append(process)
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(30)
        return 0

    monkeypatch.setattr(os, "fork", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(map_on_forks(abs, [1], 2))
    assert os.waitpid(made[0], 0)[1] == 0  # by itself, and not by the alarm


def test_closing_ends_forks_that_are_still_at_work():
    before = children()
    with closing(map_on_forks(lambda n: n and signal.pause(), range(5), 3)) as results:
        assert next(results) == (0, 0)
        assert len(children() - before) == 3
    assert children() == before


def test_a_fork_runs_none_of_the_programs_endings_and_dies_with_it():
    program = """
import atexit, os, signal
from inphase.data.forks import map_on_forks
parent = os.getpid()
atexit.register(print, "at exit")
print("buffered")
print(len(list(map_on_forks(lambda n: 1 / 0 if os.getpid() != parent else n, range(4), 2))))
results = map_on_forks(lambda n: n and signal.pause(), range(3), 2)
next(results)
print(flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # A fork that lived on would hold the output open, until the time is up.
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.stdout.split(), ended.stderr) == ([b"buffered", b"4"], b"")


@pytest.mark.parametrize(
    ("cores", "ranks", "forks"), [(1, 1, 0), (2, "", 2), (2, 4, 0), (64, 8, 8), (200, 1, 16)]
)
def test_the_ranks_of_a_host_share_its_cores(cores, ranks, forks, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert fork_count() == forks
