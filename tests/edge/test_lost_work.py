"""Whatever happens to a run, it keeps its work and its user's files, or stops and says why."""

import itertools
import json
import math
import multiprocessing
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import huggingface_hub
import inphase
import pytest
import torch
from edge_support import NEVER, ROOT, flags, parity, read_metrics, snapshot, write_rows
from inphase import InputError, _engine
from inphase._engine import Diverged
from inphase.runs.run_folder import claim_folder
from inphase.runtime import stopping
from inphase.training import hooks

# These tests fork as users' rewards do, from a process that has threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@pytest.fixture
def sft(job):
    return job | {"algorithm": "sft"}


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").glob("*"))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def in_second_step(action):
    """A reward that does something else first, once. The rows must not be shuffled."""
    pending = [action]

    def reward(sample):
        if sample.prompt == "2+1=" and pending:
            pending.pop()()
        return parity(sample)

    return reward


def test_a_damaged_checkpoint_is_passed_over_by_export_and_by_training(sft, cli, tmp_path):
    out = sft["out"]
    inphase.train(**sft, save_every=1)
    path = out / "checkpoints/step-000002/weights.safetensors"
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)

    status, _, errors = cli("export", out, out=tmp_path / "export")
    assert status == 0 and "is corrupt" in errors and "the model of step 1" in errors
    assert cli("export", path.parent, out=tmp_path / "named")[0] == 2
    status, _, errors = cli("train", **sft | {"steps": 3})
    assert status == 0 and "set aside as damaged-step-000002" in errors
    assert "resuming after step 1" in errors
    inphase.train(**sft | {"steps": 3, "out": tmp_path / "unbroken"})
    assert weights(out / "model") == weights(tmp_path / "unbroken/model")
    assert [entry["step"] for entry in read_metrics(out)] == [1, 2, 3]


@pytest.mark.parametrize("lr", [1e9, 1e4, 30])
@pytest.mark.parametrize("how", [{"algorithm": "sft"}, {"reward": parity}], ids=["sft", "grpo"])
def test_a_run_that_diverges_stops_and_keeps_its_sound_state(job, how, lr, tmp_path):
    job |= how | {"save_every": 1, "keep_checkpoints": 1}
    inphase.train(**job)
    before = snapshot(job["out"] / "checkpoints"), snapshot(job["out"] / "model")
    with pytest.raises(Diverged, match=r"diverged by step 3: .*checkpoint of step 2 is kept"):
        inphase.train(**job | {"steps": 20, "lr": lr})
    assert (snapshot(job["out"] / "checkpoints"), snapshot(job["out"] / "model")) == before

    inphase.train(**job | {"steps": 4})
    inphase.train(**job | {"steps": 4, "out": tmp_path / "unbroken"})
    assert weights(job["out"] / "model") == weights(tmp_path / "unbroken/model")


@pytest.mark.parametrize("steps", [1, 20])
def test_a_run_that_diverges_at_once_exits_with_an_error_and_no_model(sft, cli, steps):
    status, _, errors = cli("train", **sft | {"steps": steps, "lr": 1e9, "save_every": 2})
    assert status == 1
    assert "inphase: error: the run has diverged" in errors and "the trained model" not in errors
    assert not saved(sft["out"]) and not (sft["out"] / "model").exists()


def test_a_spike_that_lasts_stops_the_run_and_one_that_passes_does_not(sft, tmp_path):
    inphase.train(**sft | {"steps": 40, "lr": 1e-2})
    sft |= {"model": sft["out"] / "model", "steps": 20}
    passing = inphase.train(**sft | {"out": tmp_path / "passing", "lr": 0.1})
    first, *later = (step["train/loss"] for step in passing)
    assert max(later) > first + 3 > later[-1]

    erasing = {"out": (out := tmp_path / "lasting"), "lr": 1e-2, "weight_decay": 90}
    with pytest.raises(Diverged, match=r"has stayed up for 5 steps\. Nothing was saved"):
        inphase.train(**sft | erasing, save_every=2)
    assert not saved(out) and not (out / "model").exists()


def test_updates_that_keep_failing_stop_the_run_and_prune_nothing(job):
    calls = []

    def loss(args, batch, logits, reducer):
        calls.append(1)
        total = sum(each.sum() for each in logits.log_probs)
        return total * (math.nan if calls[2:] else 1), {}

    with pytest.raises(Diverged, match=r"by step 7: .* not been finite since step 3"):
        inphase.train(**job | {"steps": 20}, reward=parity, loss_hook=loss, save_every=2)
    assert saved(job["out"]) == ["step-000002", "step-000004", "step-000006"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": lambda sample: 0}, "cut off; raise --max-new-tokens"),
        ({"reward": lambda sample: 0, "entropy_coef": 0.1}, "the same reward (0)"),
        ({"reward": lambda sample: 1, "stop_token_ids": list(range(288))}, "too easy"),
    ],
)
def test_a_run_without_gradient_says_why(job, capsys, options, cause):
    inphase.train(**job | {"steps": 11, "batch_size": 2, "group_size": 4} | options)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "no gradient" in line]
    assert line.startswith("step 10: no gradient for 10 steps") and cause in line


def test_a_run_that_learns_is_not_told_so(job, capsys):
    inphase.train(**job | {"steps": 11}, reward=parity)
    assert "no gradient" not in capsys.readouterr().err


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


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_a_run_is_safe_from_the_run_whose_model_it_started_from(sft, lora, cli, tmp_path):
    first = sft["out"]
    inphase.train(**sft)
    shutil.copytree(first / "model", tmp_path / "as it was")
    second = sft | lora | {"model": first / "model", "out": tmp_path / "second"}
    inphase.train(**second)
    inphase.train(**sft | {"steps": 3})
    assert weights(first / "model") != weights(tmp_path / "as it was")
    inphase.train(**second | {"steps": 3})
    shutil.rmtree(first)
    inphase.train(**second | {"steps": 4})
    assert cli("export", second["out"], out=tmp_path / "export")[0] == 0

    unbroken = {"model": tmp_path / "as it was", "out": tmp_path / "unbroken", "steps": 4}
    inphase.train(**second | unbroken)
    expected = weights(tmp_path / "unbroken/model")
    assert weights(second["out"] / "model") == weights(tmp_path / "export") == expected
    if lora:
        config = json.loads((second["out"] / "adapter/adapter_config.json").read_text())
        assert weights(Path(config["base_model_name_or_path"])) == weights(tmp_path / "as it was")


def test_also_if_that_model_is_a_link_to_another_disk(sft, tmp_path):
    inphase.train(**sft)
    model = sft["out"] / "model"
    model.symlink_to(model.rename(tmp_path / "elsewhere"))
    second = sft | {"model": model, "out": tmp_path / "second"}
    inphase.train(**second)
    inphase.train(**sft | {"steps": 3})
    assert model.is_symlink() and len(inphase.train(**second | {"steps": 3})) == 3


def test_the_starting_model_may_be_replaced_in_mid_run(job, sft, tmp_path):
    inphase.train(**sft)
    reward = in_second_step(lambda: shutil.rmtree(sft["out"] / "model"))
    second = {"model": sft["out"] / "model", "out": tmp_path / "second"}
    inphase.train(**job | second, reward=reward, shuffle=False)
    assert weights(tmp_path / "second/model")


def test_a_user_s_file_is_in_the_model_folder_at_every_moment_of_a_replacement(sft):
    """So it is there whenever the process is killed."""
    inphase.train(**sft)
    note = sft["out"] / "model/scores/gsm8k.txt"
    note.parent.mkdir()
    note.write_text("mine")
    done, misses = threading.Event(), []

    def watch():
        while not done.is_set():
            # A look-up that began in the old folder may find it emptied; the next must succeed.
            misses.extend([] if note.exists() or note.exists() else [1])

    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in range(3):
            inphase.train(**sft)
    finally:
        done.set()
        watcher.join()
    assert not misses and note.read_text() == "mine"


def test_a_replacement_that_was_killed_between_two_renames_is_completed(sft):
    """That is how it goes on a file system that cannot swap two folders."""
    inphase.train(**sft)
    (sft["out"] / "model/README.md").write_text("mine")
    (sft["out"] / "model").rename(sft["out"] / ".inphase-displaced-model")
    inphase.train(**sft)
    assert (sft["out"] / "model/README.md").read_text() == "mine"
    assert not list(sft["out"].glob(".inphase-*"))


def test_a_finished_run_is_refused_other_settings(job, tmp_path, capsys):
    (code := tmp_path / "grade.py").write_text(
        "def reward(sample):\n    return sample.tokens[-1]\n"
    )
    job |= {"reward": f"{code}:reward"}
    steps = inphase.train(**job)
    before = snapshot(job["out"])
    for change in ({"lr": 0.5}, {"temperature": 0.7}, {"eval_data": job["data"]}):
        with pytest.raises(InputError, match=r"has finished its 2 steps with other settings: --"):
            inphase.train(**job | change)
    assert snapshot(job["out"]) == before
    assert inphase.train(**job, save_every=7, microbatch_tokens=100) == steps
    assert "had been trained before" in capsys.readouterr().err
    code.write_text("def reward(sample):\n    return 0\n")
    with pytest.raises(InputError, match="the content of --reward has changed"):
        inphase.train(**job)


@pytest.mark.parametrize("name", ["module", "lambda", "url", "hook_args", "teacher", "eval_data"])
def test_and_other_contents_under_the_same_settings(
    job, name, make_model, serve, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    server = serve(lambda request: (200, 1))

    def version(number):
        sys.modules.pop("versioned", None)
        Path("versioned.py").write_text(f"def reward(sample):\n    return {'1' * number}")
        write_rows(Path("held.jsonl"), [{"prompt": "a", "label": number}])
        if name == "teacher":
            shutil.copytree(make_model(seed=number), "teacher", dirs_exist_ok=True)
        own = {
            "module": {"reward": "versioned.reward"},
            "lambda": {"reward": eval(f"lambda sample: sample.tokens[-1] in {{'a', {number}}}")},
            "url": {"reward": f"{server}/judge/{number}"},
            "hook_args": {"hook_args": {"penalty": number}},
            "teacher": {"teacher": "teacher"},
            "eval_data": {"eval_data": "held.jsonl"},
        }
        return job | {"reward": parity, "steps": 1} | own[name]

    steps = inphase.train(**version(1))
    assert inphase.train(**version(1)) == steps
    with pytest.raises(
        InputError, match=r"other settings: the content of --[a-z-]+ has changed\. "
    ):
        inphase.train(**version(2))


def test_a_run_is_safe_from_a_new_commit_on_the_hub(sft, make_model, cli, tmp_path, monkeypatch):
    commits = [sft["model"]]

    def download(hub_id, revision, allow_patterns):
        number = len(commits) - 1 if revision is None else int(revision)
        return str(shutil.copytree(commits[number], tmp_path / str(number), dirs_exist_ok=True))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    inphase.train(**sft | {"model": "someone/tiny"})
    commits.append(make_model(seed=1))
    inphase.train(**sft | {"model": "someone/tiny", "steps": 3})
    assert cli("export", sft["out"], out=tmp_path / "export")[0] == 0
    inphase.train(**sft | {"steps": 3, "out": tmp_path / "unbroken"})
    expected = weights(tmp_path / "unbroken/model")
    assert weights(sft["out"] / "model") == weights(tmp_path / "export") == expected


@pytest.mark.parametrize("when", ["at import", "when called"])
def test_a_reward_that_changes_directory_moves_nothing(job, tmp_path, monkeypatch, when):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(job["model"], "base")
    leave = f"os.chdir({str(elsewhere)!r})"
    lines = ["import os", leave if when == "at import" else "", "def reward(sample):"]
    Path("grade.py").write_text("\n".join([*lines, f"    {leave}", "    return sample.tokens[-1]"]))
    relative = {"model": "base", "data": "sums.jsonl", "eval_data": "sums.jsonl", "out": "run"}
    inphase.train(**job | relative, reward="grade.py:reward", save_every=1)
    assert Path.cwd() == tmp_path and not list(elsewhere.iterdir())
    assert saved(Path("run")) == ["step-000001", "step-000002"]
    assert weights(Path("run/model")) and len(read_metrics(Path("run"))) == 2
    assert json.loads(_engine.latest_checkpoint("run").metadata)["data"] == str(job["data"])


def test_no_secret_of_a_url_is_in_a_checkpoint(job, serve):
    server = serve(lambda request: (200, 1.0)).replace("//", "//me:hunter2@")
    inphase.train(**job, reward=f"{server}/hooks/hunter3?key=hunter4", hook_args={"k": "hunter5"})
    assert "hunter" not in (job["out"] / "checkpoints/step-000002/state.json").read_text()
