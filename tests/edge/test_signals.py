"""A signal saves a run, whatever its user's code is doing or has forked."""

import itertools
import multiprocessing
import os
import pty
import re
import signal
import subprocess
import sys
import time

import inphase
import pytest
import torch
from edge_support import (
    NEVER,
    ROOT,
    flags,
    in_second_step,
    parity,
    read_metrics,
    saved,
    weights,
)
from inphase.runs.run_folder import claim_folder
from inphase.runtime import stopping
from inphase.training import hooks

# These tests fork as users' rewards do, from a process that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGTERM"])
def test_every_usual_signal_saves(job, name):
    number = getattr(signal, name)
    outer = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as ending:
            reward = in_second_step(lambda: signal.raise_signal(number))
            inphase.train(**job, reward=reward, shuffle=False)
        assert signal.getsignal(number) is signal.SIG_DFL
    finally:
        signal.signal(number, outer)
    assert ending.value.code == 128 + number
    assert saved(job["out"]) == ["step-000001"]


@pytest.mark.slow
def test_a_terminal_that_closes_ends_the_run_as_a_signal_does(sft):
    command = [sys.executable, "-m", "inphase", "train", *flags(**sft | {"steps": 10**6})]
    run, terminal = pty.fork()
    if run == 0:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.execve(sys.executable, command, os.environ | {"PYTHONPATH": str(ROOT / "python")})
    while not (sft["out"] / "metrics.jsonl").exists():
        os.read(terminal, 4096)
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]) == 128 + signal.SIGHUP
    assert saved(sft["out"])[-1] == f"step-{len(read_metrics(sft['out'])):06}"


def test_a_run_under_nohup_goes_on(job):
    outer = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        reward = in_second_step(lambda: signal.raise_signal(signal.SIGHUP))
        assert len(inphase.train(**job, reward=reward, shuffle=False)) == 2
    finally:
        signal.signal(signal.SIGHUP, outer)


def sleeps():
    time.sleep(600)


def swallows_everything():
    while True:
        try:  # noqa: SIM105
            time.sleep(600)
        except:  # noqa: E722
            pass


def holds_the_gil():
    re.match(r"(a+)+b", "a" * 60)


def waits_for_a_program():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])


def waits_for_a_shell():
    os.system("sleep 600")


@pytest.mark.parametrize(
    "hang", [sleeps, swallows_everything, holds_the_gil, waits_for_a_program, waits_for_a_shell]
)
def test_a_signal_saves_while_a_reward_hangs(job, hang):
    reward = in_second_step(lambda: (signal.raise_signal(signal.SIGTERM), hang()))
    with pytest.raises(SystemExit):
        inphase.train(**job, reward=reward, shuffle=False, reward_timeout=600)
    assert saved(job["out"]) == ["step-000001"]


def test_a_signal_saves_while_a_filter_hangs(job):
    reward = in_second_step(lambda: (signal.raise_signal(signal.SIGTERM), sleeps()))

    def keeps(args, samples):
        return bool([reward(sample) for sample in samples])

    with pytest.raises(SystemExit):
        inphase.train(**job, reward=parity, dynamic_filter=keeps, shuffle=False)
    assert saved(job["out"]) == ["step-000001"]


def test_ctrl_c_is_heard_while_a_reward_waits_for_a_shell(job):
    reward = in_second_step(lambda: os.system(f"kill -INT {os.getpid()}"))
    with pytest.raises(KeyboardInterrupt):
        inphase.train(**job, reward=reward, shuffle=False)
    assert saved(job["out"]) == ["step-000001"]


def outlasts_the_grace():
    time.sleep(2 * stopping._SECONDS_TO_RETURN)


def loss_that(action, at_call):
    calls = itertools.count(1)

    def loss(args, batch, logits, reducer):
        if next(calls) == at_call:
            signal.raise_signal(signal.SIGTERM)
            action()
        return -reducer(torch.cat(logits.log_probs) * torch.cat(batch["advantages"]))

    return loss


@pytest.mark.parametrize(
    ("options", "at_call", "action", "step"),
    [
        ({"updates_per_step": 2}, 3, sleeps, 1),
        ({"updates_per_step": 2}, 4, outlasts_the_grace, 2),
        ({"algorithm": "ppo"}, 2, outlasts_the_grace, 2),
    ],
    ids=["hangs", "is slow in mid-step", "is slow after the critic"],
)
def test_a_signal_during_a_loss_hook_saves(
    job, tmp_path, monkeypatch, options, at_call, action, step
):
    assert hooks._SECONDS_IN_MID_STEP > 2 * stopping._SECONDS_TO_RETURN
    monkeypatch.setattr(hooks, "_SECONDS_IN_MID_STEP", NEVER)
    job |= options | {"reward": parity, "steps": 3}
    with pytest.raises(SystemExit):
        inphase.train(**job, loss_hook=loss_that(action, at_call))
    assert saved(job["out"]) == [f"step-{step:06}"]
    inphase.train(**job, loss_hook=loss_that(None, 0))
    inphase.train(**job | {"out": tmp_path / "unbroken"}, loss_hook=loss_that(None, 0))
    assert weights(job["out"] / "model") == weights(tmp_path / "unbroken/model")


def test_a_loss_hook_that_hangs_in_mid_step_is_left_for_the_last_checkpoint(
    job, monkeypatch, capsys
):
    monkeypatch.setattr(hooks, "_SECONDS_IN_MID_STEP", 0.6)
    job |= {"reward": parity, "steps": 4, "updates_per_step": 2, "save_every": 2}
    with pytest.raises(SystemExit):
        inphase.train(**job, loss_hook=loss_that(sleeps, 8))
    assert saved(job["out"]) == ["step-000002"]
    assert "stopped: step 2 is saved" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["exits", "default", "ignores"])
def test_a_reward_s_own_handler_does_not_keep_the_run_from_saving(job, number, kind):
    seen = []

    def exits(*_):
        seen.append(saved(job["out"]))
        sys.exit(0)

    def sets_handler_and_hangs():
        assert set_handler(number, handler) is outer and signal.getsignal(number) is handler
        signal.raise_signal(number)
        sleeps()

    handler = {"exits": exits, "default": signal.SIG_DFL, "ignores": signal.SIG_IGN}[kind]
    set_handler, outer = signal.signal, signal.getsignal(number)
    try:
        with pytest.raises((SystemExit, KeyboardInterrupt)) as ending:
            inphase.train(**job, reward=in_second_step(sets_handler_and_hangs), shuffle=False)
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, outer)
    assert getattr(ending.value, "code", 130) == 128 + number
    assert saved(job["out"]) == ["step-000001"]
    assert seen == ([["step-000001"]] if kind == "exits" else [])


def test_a_reward_s_forked_children_end_as_in_plain_python(job):
    codes = []

    def forks():
        context = multiprocessing.get_context("fork")
        for _ in range(5):  # each is signalled while it is still starting
            child = context.Process(target=time.sleep, args=[60])
            child.start()
            child.terminate()
            child.join()
            codes.append(child.exitcode)
        with context.Pool(2) as pool:
            pool.apply_async(time.sleep, [600])
            codes.append(pool.apply(abs, [-1]))

    assert len(inphase.train(**job, reward=in_second_step(forks), shuffle=False)) == 2
    assert codes == [-signal.SIGTERM] * 5 + [1]


def test_a_child_that_outlives_a_killed_run_does_not_hold_its_lock(sft):
    (ready, tell_ready), (end, tell_end) = os.pipe(), os.pipe()
    if (run := os.fork()) == 0:
        try:
            with claim_folder(sft["out"]):
                if os.fork() == 0:
                    os.write(tell_ready, b"!")
                    os.read(end, 1)
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]) == -signal.SIGKILL
        os.read(ready, 1)
        assert len(inphase.train(**sft)) == 2
    finally:
        os.write(tell_end, b"!")
        for descriptor in (ready, tell_ready, end, tell_end):
            os.close(descriptor)
