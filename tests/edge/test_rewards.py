"""Users' reward functions: what they see, where they run, and what becomes of their failures."""

import asyncio
import math
import os
import threading
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import inphase
import numpy as np
import pytest
import torch
from edge_support import (
    NEVER,
    AsyncLimits,
    byte_tokenizer,
    end_plain_limit,
    needs_math_verify,
    parity,
    read_metrics,
    read_replies,
    wait_until,
    write_rows,
)
from inphase import InputError, _engine
from inphase.runtime import background
from inphase.runtime.background import Pulse


@pytest.fixture
def step(job):
    """One step of 32 samples, whose rows are the file's first four."""

    def run(reward, **options):
        (metrics,) = inphase.train(**job | {"steps": 1, "shuffle": False} | options, reward=reward)
        return metrics

    return run


@pytest.fixture
def reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source):
        (tmp_path / "grade.py").write_text(source)
        return "grade.py:f"

    return write


def test_a_sample_holds_its_row_and_its_reply(step, tmp_path):
    rows = [{"prompt": "why", "label": [1], "metadata": {"level": 3}}]
    samples = []
    step(lambda sample: samples.append(sample) or 0, data=write_rows(tmp_path / "rows", rows))
    assert [(sample.index, sample.group_index) for sample in samples] == [(n, 0) for n in range(8)]
    for sample in samples:
        assert (sample.prompt, sample.label, sample.metadata) == ("why", [1], {"level": 3})
        prompt = byte_tokenizer().decode(sample.tokens[: -sample.response_length], False)
        assert prompt == "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"
        assert (len(sample.rollout_log_probs), sample.weight_versions) == (
            sample.response_length,
            ["0"],
        )
        assert sample.status.value == ("truncated" if sample.truncated else "completed")


def test_training_uses_the_sampled_ids(job):
    """Random bytes do not survive decoding, so ids from text would score differently."""
    samples = []
    reward = lambda sample: samples.append(sample) or sample.tokens[-1] % 2  # noqa: E731
    (step,) = inphase.train(**job | {"steps": 1, "max_new_tokens": 8}, reward=reward)
    replies = [sample.tokens[-sample.response_length :] for sample in samples]
    encoded = [byte_tokenizer().encode(sample.response).ids for sample in samples]
    assert sum(a[:7] != b[:7] for a, b in zip(replies, encoded, strict=True)) > len(samples) / 2
    assert step["rollout/response_len/mean"] == pytest.approx(np.mean([len(r) for r in replies]))
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-5


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True), torch.tensor(1.0)])
def test_any_kind_of_number_is_a_reward(step, value):
    assert step(lambda sample: value)["rollout/raw_reward"] == 1


@pytest.mark.parametrize("value", [None, "1", math.nan, math.inf, [1], {"score": 1}, np.ones(2)])
def test_anything_else_is_refused(step, value):
    with pytest.raises(InputError, match="jsonl:1: the reward <lambda> must return a finite num"):
        step(lambda sample: value)


@pytest.mark.parametrize(
    ("source", "choice", "message"),
    [
        ("", "maths", "did you mean math?"),
        ("", "grade.py", "FILE.py:FUNCTION"),
        ("", "missing.py:f", "cannot read missing.py"),
        ("", "absent_module.f", "No module named 'absent_module'"),
        ("", "http://", "is not a URL"),
        ("def reward(s): ...", "grade.py:rewards", "no function rewards; did you mean reward?"),
        ("def f(:", "grade.py:f", "SyntaxError"),
        ("\nimport absent_module", "grade.py:f", "'absent_module' (at grade.py:2)"),
        ("def f(a, b, c): ...", "grade.py:f", "must take (sample), or as in slime (args, sample)"),
        ("def f(s):\n  return 1 / 0", "grade.py:f", "division by zero (at grade.py:2)"),
        ("async def f(s):\n  return 1 / 0", "grade.py:f", "division by zero (at grade.py:2)"),
        ("def f(s):\n  raise SystemExit", "grade.py:f", ":1: the reward grade.py:f raised"),
    ],
)
def test_a_broken_reward_is_explained(step, reward_file, source, choice, message):
    reward_file(source)
    with pytest.raises(InputError) as caught:
        step(choice)
    assert message in str(caught.value)


def test_a_reward_file_may_import_its_neighbours(step, tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("VALUE = 0.25")
    (tmp_path / "math.py").write_text("import math, reward_neighbour as n\nf = lambda s: n.VALUE")
    assert step(f"{tmp_path / 'math.py'}:f")["rollout/raw_reward"] == 0.25


@needs_math_verify
def test_labels_are_checked_before_training(job, tmp_path):
    rows = [{"prompt": "a", "label": 1}, {"prompt": "b", "label": "so ####"}]
    with pytest.raises(InputError, match='rows:2: "label" holds no answer'):
        inphase.train(**job | {"data": write_rows(tmp_path / "rows", rows)}, reward="math")
    assert not job["out"].exists()


@pytest.mark.parametrize("name", ["deepscaler", "gpqa", "boxed_f1"])
@pytest.mark.parametrize("label", [{}, {"label": None}, {"label": " "}, {"label": []}], ids=str)
def test_a_missing_label_is_no_zero(step, tmp_path, name, label):
    rows = [{"prompt": "a", "label": "A"}, {"prompt": "b"} | label]
    with pytest.raises(InputError, match=r'rows:2: "label" (is missing|must be some text)'):
        step(name, data=write_rows(tmp_path / "rows", rows))


@pytest.mark.parametrize(
    ("name", "row", "reward"),
    [
        ("deepscaler", {"label": ["1", 2]}, 0),
        ("gpqa", {"metadata": {"correct_answer": "a long answer"}}, 0),
        ("dapo", {"label": "no integer", "metadata": {"rm_type": "f1"}}, 0),
        ("f1", {"label": 7, "metadata": {"rm_type": "dapo"}}, -1),
    ],
)
def test_the_rows_own_grader_says_what_it_needs(step, tmp_path, name, row, reward):
    data = write_rows(tmp_path / "rows", [{"prompt": "a"} | row])
    assert step(name, data=data, max_new_tokens=1)["rollout/raw_reward"] == reward


def test_an_unknown_grader_in_a_row_is_found_before_training(step, job, tmp_path):
    rows = [{"prompt": "a", "label": 1, "metadata": {"rm_type": "nope"}}]
    with pytest.raises(InputError, match=r"rows:1: the row's metadata\.rm_type is 'nope'"):
        step("f1", data=write_rows(tmp_path / "rows", rows))
    assert not job["out"].exists()


def test_a_failing_reward_stops_the_run_with_its_last_step_saved(job):
    def fragile(sample):
        return 1 / (sample.prompt != "2+1=")

    with pytest.raises(InputError, match=r"sums\.jsonl:6: the reward fragile raised") as caught:
        inphase.train(**job, reward=fragile, shuffle=False)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert _engine.latest_checkpoint(str(job["out"])).step == 1
    assert [entry["step"] for entry in read_metrics(job["out"])] == [1]
    assert len(inphase.train(**job, reward="exact", shuffle=False)) == 2


def test_a_reward_may_be_an_entry_of_an_object(step):
    metrics = step(lambda sample: {"score": 0.5, "why": "so"}, reward_key="score")
    assert metrics["rollout/raw_reward"] == 0.5


@pytest.mark.parametrize("is_async", [False, True])
def test_a_group_reward_sees_a_whole_group(step, job, is_async):
    def rank(samples):
        assert len({sample.group_index for sample in samples}) == 1
        return np.arange(len(samples))

    async def rank_later(args, samples):
        return rank(samples)

    step(rank_later if is_async else rank, group_reward=True)
    rewards = [[r["reward"] for r in group["replies"]] for group in read_replies(job["out"], 1)]
    assert rewards == [list(range(8))] * 4


def test_a_group_reward_must_answer_for_everyone(step):
    with pytest.raises(InputError, match=r"must return a list of 8 rewards, but returned \[1\]"):
        step(lambda samples: [1], group_reward=True)


def test_async_rewards_all_run_at_once(step):
    everyone = asyncio.Barrier(32)

    async def wait_for_the_rest(sample):
        await everyone.wait()
        return 1

    assert step(wait_for_the_rest, reward_timeout=20)["rollout/reward_failures"] == 0


def test_a_passing_failure_is_retried(step):
    calls = Counter()

    def flaky(sample):
        calls[sample.index] += 1
        return 1 / (sample.index % 4 > 0 or calls[sample.index] > 2)

    metrics = step(flaky, reward_retries=2)
    assert (metrics["rollout/reward_retries"], metrics["rollout/reward_failures"]) == (16, 0)
    assert metrics["rollout/raw_reward"] == 1


FAILURES = {
    "raise ValueError('no')": "raised ValueError: no",
    "return float('nan')": "must return a finite number",
    "while True: time.sleep(0.01)": "took over --reward-timeout",
}


@pytest.mark.parametrize(
    ("start", "failure", "workers"),
    [
        *(("def", failure, workers) for failure in FAILURES for workers in (0, 1)),
        ("async def", "await asyncio.sleep(600)", 0),
        ("def", "os._exit(3)", 1),
    ],
)
@pytest.mark.slow
def test_a_lasting_failure_is_left_out_and_counted(
    step, job, reward_file, start, failure, workers, capsys, monkeypatch, tmp_path
):
    source = (
        f"import asyncio, os, time\n{start} f(s):\n  if s.index == 9:\n"
        f"    os.mkdir('begun')\n    {failure}\n  return 2"
    )
    limits = AsyncLimits(monkeypatch)

    def end_the_overrun():
        wait_until((tmp_path / "begun").exists)
        if (start, workers) == ("def", 0):
            end_plain_limit()
        else:
            limits.end_last()

    if "sleep" in failure:
        threading.Thread(target=end_the_overrun, daemon=True).start()
    options = {"reward_workers": workers, "reward_timeout": NEVER, "reward_retries": 0}
    metrics = step(reward_file(source), **options)
    assert (metrics["rollout/reward_failures"], metrics["rollout/raw_reward"]) == (1, 2)
    assert metrics["train/grad_norm"] == 0  # as a zero, it would have stood out from its group
    reply = read_replies(job["out"], 1)[1]["replies"][1]
    assert (reply["reward"], reply["trained_tokens"]) == (None, 0)
    other = "ended its process with status 3" if "_exit" in failure else "took over"
    assert FAILURES.get(failure, other) in reply["failure"]
    assert "sums.jsonl:2: the reward grade.py:f" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "sleep"), [("def", "time"), ("async def", "await asyncio")])
def test_the_time_limit_passes_by_itself(step, reward_file, start, sleep, monkeypatch):
    monkeypatch.setattr(Pulse, "seconds_blocked", lambda self: 0)  # a pause looks like a block
    reward = reward_file(f"import asyncio, time\n{start} f(s):\n  {sleep}.sleep(600)")
    with pytest.raises(InputError, match=r"took over --reward-timeout 0\.05 s"):
        step(reward, reward_timeout=0.05, reward_retries=0, batch_size=1, group_size=2)


def test_the_share_of_failures_is_bounded(step, tmp_path):
    def every_eighth(sample):
        return 1 / (sample.index % 8)

    assert step(every_eighth, max_reward_failures=0.13)["rollout/reward_failures"] == 4
    with pytest.raises(InputError, match=r"ZeroDivisionError.*4 failed .* --max-reward-failures"):
        step(every_eighth, out=tmp_path / "strict")


def test_a_paused_process_is_not_taken_for_a_blocked_loop(monkeypatch):
    moments = iter([100, 100.5, 5000])
    monkeypatch.setattr(background, "time", SimpleNamespace(monotonic=lambda: next(moments)))
    monkeypatch.setattr(background, "start", lambda work: work.close() or Future())
    pulse = Pulse()
    assert [pulse.seconds_blocked() for _ in range(3)] == [0, 0.5, 1.5]


def test_an_async_reward_that_never_awaits_is_named(step):
    named = threading.Event()

    async def blocks(sample):
        named.wait(600)
        return 1

    try:
        with pytest.raises(InputError, match="without awaiting"):
            step(blocks, reward_timeout=0.5)
    finally:
        named.set()


@pytest.mark.slow
def test_workers_are_processes_that_end_with_the_run(step, job, reward_file):
    source = "import os\ndef f(s):\n print('noise')\n return os.getpid()"
    step(reward_file(source), reward_workers=2)
    ids = {int(r["reward"]) for group in read_replies(job["out"], 1) for r in group["replies"]}
    assert len(ids - {os.getpid()}) == 2
    assert not any(os.path.exists(f"/proc/{id}") for id in ids)


def test_sampling_ahead_computes_rewards_while_the_model_trains(job):
    """Each update waits for a reward of the next step to begin, and that waits for the update."""
    steps = 5
    begun, updated = ([threading.Event() for _ in range(steps)] for _ in range(2))

    async def reward(sample):
        step = sample.group_index // job["batch_size"]
        if 0 < step < steps:
            begun[step].set()
            while not updated[step - 1].is_set():
                await asyncio.sleep(0.001)
        return parity(sample)

    def loss(args, batch, logits, reducer):
        step = sum(each.is_set() for each in updated)
        assert step + 1 == steps or begun[step + 1].wait(60)
        updated[step].set()
        return -reducer(torch.cat(logits.log_probs) * torch.cat(batch["advantages"]))

    job |= {"steps": steps, "batch_size": 2, "reward_timeout": 60, "reward_retries": 0}
    metrics = inphase.train(**job, reward=reward, loss_hook=loss, sample_ahead=2)
    assert max(each["rollout/staleness/max"] for each in metrics) == 2
    assert not any(each["rollout/reward_failures"] for each in metrics)


def test_a_server_gets_slimes_request(step, serve):
    requests = []
    url = serve(lambda request: requests.append(request) or (200, {"score": request["label"]}))
    assert step(f"{url}/reward", reward_key="score")["rollout/raw_reward"] == 1
    assert {tuple(request) for request in requests} == {("prompt", "response", "label")}
    assert all(request["prompt"].endswith("<|im_start|>assistant\n") for request in requests)


def test_a_busy_server_is_asked_again(step, serve):
    answers = iter([(503, b"busy")])
    metrics = step(serve(lambda request: next(answers, (200, 0.5))))
    assert (metrics["rollout/reward_retries"], metrics["rollout/raw_reward"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("answer", "message"),
    [((500, b"broken"), "status 500"), ((200, b"<html>"), "not JSON"), ((200, b"NaN"), "finite")],
)
def test_a_broken_server_is_explained_without_its_key(step, job, serve, answer, message):
    with pytest.raises(InputError, match=message) as caught:
        step(f"{serve(lambda request: answer)}/r?key=hidden", reward_retries=0)
    assert "hidden" not in str(caught.value)


def test_a_run_does_not_store_a_servers_key(step, job, serve):
    step(f"{serve(lambda request: (200, 1))}/r?key=hidden")
    files = [path for path in job["out"].rglob("*") if path.is_file()]
    assert [path for path in files if b"key=hidden" in path.read_bytes()] == []
