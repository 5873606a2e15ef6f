"""Users' code behaves as in plain Python, and its secrets and escape codes go nowhere."""

import asyncio
import linecache
import os
import random
import re
import select
import signal
import string
import sys
import threading
import time

import inphase
import pytest
import torch
from edge_support import NEVER, AsyncLimits, end_plain_limit, parity, read_replies
from inphase import InputError
from inphase.runtime.redaction import redacted, storable
from inphase.runtime.time_limits import Overdue, call_within


@pytest.fixture
def step(job):
    def run(reward, **options):
        usual = {"steps": 1, "shuffle": False, "batch_size": 2, "group_size": 2}
        usual |= {"reward_retries": 0, "max_reward_failures": 0.5}
        return inphase.train(**job | usual | options, reward=reward)[-1]

    return run


def swallows_once():
    try:
        time.sleep(600)
    except:  # noqa: E722
        return 0


def swallows_for_ever():
    while True:
        try:
            while True:
                try:  # noqa: SIM105
                    swallows_once()
                except BaseException:
                    pass
        except:  # noqa: E722
            continue


def holds_the_gil():
    return re.match("(a+)+$", "a" * 99 + "b")


def raises_another_error():
    try:
        time.sleep(600)
    except BaseException as error:
        raise ValueError from error


@pytest.mark.parametrize(
    "overrun", [swallows_once, swallows_for_ever, holds_the_gil, raises_another_error]
)
def test_nothing_hides_an_overrun(step, job, overrun):
    def reward(sample):
        if sample.index != 1:
            return 2
        end_plain_limit()
        return overrun()

    tracer = sys.gettrace()
    metrics = step(reward, reward_timeout=NEVER)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)
    assert "took over --reward-timeout" in read_replies(job["out"], 1)[0]["replies"][1]["failure"]
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("tries", [1, 3])
def test_nor_does_it_in_an_async_reward(step, tries, monkeypatch):
    limits = AsyncLimits(monkeypatch)

    async def reward(sample):
        if sample.index == 1:
            limits.end_own()
        for _ in range(tries * (sample.index == 1)):
            try:  # noqa: SIM105
                await asyncio.sleep(600)
            except BaseException:
                pass
        return 2 * (sample.index != 1)

    metrics = step(reward, reward_timeout=NEVER)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)


def test_a_shell_that_overruns_is_killed_with_all_that_it_started(step, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "runs.py").write_text(
        "from os import system\n"
        f"f = lambda s: system('(echo; sleep 600; true) >{pipe} | cat') if s.index == 1 else 2"
    )

    def end_once_started():
        assert select.select([reader], [], [], 120)[0] and reader.read(1) == b"\n"
        end_plain_limit(once=True)

    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        threading.Thread(target=end_once_started, daemon=True).start()
        metrics = step(f"{tmp_path}/runs.py:f", reward_timeout=NEVER)
        assert select.select([reader], [], [], 20)[0] and reader.read() == b""
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)


@pytest.mark.parametrize("command", ["true", "exit 3", "kill $$", b'test "$PWD" = "`pwd`"', "?"])
def test_a_shells_status_is_the_c_librarys(step, command):
    assert step(lambda sample: os.system(command))["rollout/raw_reward"] == os.system(command)
    assert os.system.__module__ == "posix"


def test_an_overrun_may_clean_up():
    steps = []

    def call():
        try:
            end_plain_limit(once=True)
            time.sleep(600)
        finally:
            steps.append("cleaned up")

    with pytest.raises(Overdue):
        call_within(NEVER, call)
    assert steps == ["cleaned up"]


def test_a_reward_may_set_its_own_alarm(step):
    def reward(sample):
        previous = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(600)
        except ZeroDivisionError:
            return 3
        finally:
            signal.signal(signal.SIGALRM, previous)

    assert step(reward)["rollout/raw_reward"] == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("1 / 0", 1), ("None", 0)])
def test_a_forked_child_ends_where_it_leaves_the_reward(step, workers, ending, status):
    def reward(sample):
        if (child := os.fork()) == 0:
            return eval(ending)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert step(reward, reward_workers=workers)["rollout/raw_reward"] == status


POOL = """
import multiprocessing, time

def double(x):
    return 2 * x

def f(sample):
    if sample.index:
        return 6
    context = multiprocessing.get_context("{}")
    child = context.Process(target=time.sleep, args=[600])
    child.start()
    child.terminate()
    child.join(20)
    child.kill()
    assert child.exitcode == -15
    with context.Pool(1) as pool:
        return pool.apply(double, [3])
"""


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_reward_file_may_use_a_pool(step, tmp_path, method):
    (tmp_path / f"{method}_pool.py").write_text(POOL.format(method))
    metrics = step(f"{tmp_path}/{method}_pool.py:f", reward_timeout=60)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (0, 6)


def test_files_are_found_after_one_has_changed_the_folder(step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "wanders.py").write_text("import os\nos.chdir('elsewhere')\nf = lambda sample: 4")
    (tmp_path / "keeps.py").write_text("f = lambda args, samples: True")
    metrics = step("wanders.py:f", dynamic_filter="keeps.py:f", reward_workers=1)
    assert metrics["rollout/raw_reward"] == 4


def test_torchs_defaults_that_a_reward_sets_change_no_weight(job, tmp_path):
    def advantages(args, data):
        pairs = zip(data["rewards"], data["response_lengths"], strict=True)
        data["advantages"] = [[reward] * length for reward, length in pairs]

    def loss(args, batch, logits, reducer):
        return -reducer(torch.cat(logits.log_probs) * torch.cat(batch["advantages"])), {"x": 0.1}

    def loads_a_model(sample):
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.bfloat16)
        torch.set_default_device("meta")
        return parity(sample)

    job |= {"advantage_hook": advantages, "loss_hook": loss}
    inphase.train(**job | {"out": tmp_path / "plain"}, reward=parity)
    try:
        assert inphase.train(**job, reward=loads_a_model)[-1]["train/x"] == 0.1
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
    weights = [out / "model/model.safetensors" for out in (job["out"], tmp_path / "plain")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


class TimedOut(BaseException):
    """As func_timeout's and Math-Verify's are."""


def times_out(sample):
    if sample.index == 1:
        raise TimedOut
    return 2


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


def raises_what_has_no_text(sample):
    if sample.index == 1:
        raise Unprintable
    return 2


async def times_out_async(sample):
    return times_out(sample)


async def exits_in_a_task(sample):
    async def check():
        return sys.exit(3) if sample.index == 1 else 2

    return await asyncio.create_task(check())


@pytest.mark.parametrize(
    ("reward", "workers", "raised"),
    [
        (times_out, 0, "TimedOut"),
        (times_out, 2, "TimedOut"),
        (times_out_async, 0, "TimedOut"),
        (raises_what_has_no_text, 0, "Unprintable"),
        (exits_in_a_task, 0, "SystemExit"),
    ],
)
def test_what_is_no_exception_fails_only_its_own_sample(step, job, reward, workers, raised):
    metrics = step(reward, reward_workers=workers, reward_timeout=20)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)
    assert f"raised {raised}" in read_replies(job["out"], 1)[0]["replies"][1]["failure"]


def test_what_is_no_exception_fails_only_its_own_episode(step, job):
    class Environment:
        def __init__(self, sample):
            self.step, self.reward = lambda message: None, lambda: times_out(sample)

    metrics = step(None, environment=Environment, episode_timeout=20)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)
    assert "raised" in read_replies(job["out"], 1)[0]["replies"][1]["failure"]


LEAKS = [
    "401 Client Error: Unauthorized for url: https://judge.example/v1/score?api_key={}",
    "HTTPSConnectionPool(host='a', port=443): Max retries exceeded with url: /hook/{} (Caused by",
    "cannot reach postgres://me:{}@db.example/main",
    "https://hooks.example/services/{}",
    "sent {{'Authorization': 'Bearer {}'}}",
    "Invalid header value b'Bearer {}\\n'",
    "Incorrect API key provided: {}. You can find yours at",
    "x-api-key: {}",
    "password={} was refused",
    "judge --api-key {} failed",
]
UNMARKED = ["Command '['curl', '-u', 'me:{}']' failed", "sent X-Team: {}", "the token {} expired"]


def test_no_secret_survives_redaction():
    rng = random.Random(0)
    for _ in range(20):
        secret = "".join(rng.choices(string.ascii_letters + string.digits + "-_", k=12)) + "7"
        for leak in LEAKS:
            assert secret not in redacted(leak.format(secret)), leak
        for leak in LEAKS + UNMARKED:
            stored = storable(f"raised OSError: {leak.format(secret)} (at grade.py:3)")
            assert secret not in stored
            assert stored.startswith("raised OSError: ") and stored.endswith("(at grade.py:3)")


@pytest.mark.parametrize("leak", ["judge --api-key {} failed", "login denied: {}"])
def test_a_password_that_is_a_plain_word_is_not_stored(leak):
    assert "swordfish" not in storable(f"raised OSError: {leak.format('swordfish')}")


@pytest.mark.parametrize("workers", [0, 1])
def test_only_words_that_the_code_spells_out_are_stored(step, job, cli, tmp_path, workers):
    (tmp_path / "logs_in.py").write_text(
        "def f(sample, word='swordfish'):\n"
        "    if sample.index == 0:\n"
        "        raise OSError(f'the judge rejected {word} today')\n"
        "    return {}[word] if sample.index == 2 else 1\n"
    )
    step(f"{tmp_path}/logs_in.py:f", reward_workers=workers)
    first, second = (group["replies"][0]["failure"] for group in read_replies(job["out"], 1))
    assert first.startswith("raised OSError: the judge rejected ... (at ")
    assert second.startswith("raised KeyError: ... (at ")
    cli()  # the terminal has the whole line
    assert_nowhere("swordfish", job, cli)


def test_a_key_in_the_environment_is_known(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "opensesame")
    assert "opensesame" not in redacted("opensesame is invalid") + storable("opensesame is invalid")


def assert_nowhere(secret, job, cli, *said):
    status, _, errors = cli("report", job["out"], out=job["out"] / "report.html")
    assert status == 0
    files = [path for path in job["out"].rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
    assert secret not in "".join([errors, *said])


@pytest.mark.parametrize("source", ["reward", "value", "environment"])
def test_a_secret_in_a_failure_is_neither_stored_nor_said(step, job, cli, source):
    def fails(sample):
        if sample.index % 2:
            return 1
        if source == "value":
            return {"error": "?key=s3cr3t"}
        raise OSError("refused https://judge.example/v1?api_key=s3cr3t")

    class Environment:
        def __init__(self, sample):
            self.step, self.reward = lambda message: None, lambda: fails(sample)

    options = {"environment": Environment} if source == "environment" else {}
    ahead = {"sample_ahead": 1, "steps": 3, "save_every": 1, "keep_checkpoints": 0}
    step(None if options else fails, **options, **ahead, max_reward_failures=0.99)
    failure = read_replies(job["out"], 1)[0]["replies"][0]["failure"]
    assert ("must return" if source == "value" else "raised OSError: refused") in failure
    assert_nowhere("s3cr3t", job, cli)


@pytest.mark.parametrize("form", ["{}/hooks/t0k3n-42/score", "{}/?t0k3n-42", "{}/#t0k3n-42"])
def test_no_part_of_a_rewards_url_is_stored(step, job, cli, serve, form):
    answers = iter([(404, b"no route" + (b"" if "#" in form else b" for t0k3n-42"))])
    step(form.format(serve(lambda request: next(answers, (200, 1)))))
    assert_nowhere("t0k3n-42", job, cli)


def test_escape_codes_in_an_exception_stay_text(cli, job, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import inphase\ndef f(s):\n"
        "  raise (inphase.InputError, OSError)[s.index % 2]('\\x1b[2J\\x9b\\x07 a\\nb')"
    )
    status, _, errors = cli("train", **job, reward=f"{tmp_path}/loud.py:f")
    assert status == 2 and r"\x1b[2J\x9b\x07 a" in errors
    assert errors.replace("\n", "").isprintable() and "\nb" not in errors


def test_escape_codes_in_a_fields_name_stay_text(cli, job):
    job["data"].write_text('{"\\u001b]0;title\\u0007\\nb": 1}\n')
    status, _, errors = cli("train", **job, reward="exact")
    assert status == 2 and errors.removesuffix("\n").isprintable()


def test_a_hooks_error_has_no_secret(job):
    def hook(args, groups):
        raise OSError("Authorization: Bearer s3cr3t")

    with pytest.raises(InputError, match="OSError: Authorization") as caught:
        inphase.train(**job, reward=parity, sample_hook=hook)
    assert "s3cr3t" not in str(caught.value)


def test_a_stored_message_is_checked_against_the_file_in_this_folder(tmp_path, monkeypatch):
    for name, source in {"other": "pass", "own": "raise ValueError('no')"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "judge.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "other")
    monkeypatch.chdir(tmp_path)
    assert linecache.getline("judge.py", 1) == "pass\n"  # as a late traceback looks it up
    monkeypatch.chdir("own")
    failure = "raised ValueError: no (at judge.py:1)"
    assert storable(failure) == failure
