"""Environments, and agents that know nothing but a URL."""

import asyncio
import gc
import json
import os
import shutil
import threading
from statistics import fmean

import inphase
import openai
import pytest
from edge_support import (
    NEVER,
    ROOT,
    AsyncLimits,
    assistant,
    flags,
    parity,
    read_replies,
    run_python,
    user,
    wait_until,
    write_rows,
)
from inphase import InputError
from inphase.runtime.http_client import post_json
from serving_support import SUM, tool
from tokenizers import Tokenizer

EXAMPLES = ROOT / "examples" / "agents"


@pytest.fixture
def tool_job(job, tool_user):
    return job | {"model": tool_user, "max_new_tokens": 12, "lr": 1e-3}


async def chat(url, messages, **more):
    answer = await post_json(f"{url}/chat/completions", {"messages": messages, **more})
    return answer["choices"][0]["message"]


def replies_of(job, step=1):
    return [reply for group in read_replies(job["out"], step) for reply in group["replies"]]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_that_is_left_open_cuts_off_no_later_one(job):
    async def ask_together(url):
        client = openai.AsyncOpenAI(api_key="unused", base_url=url, max_retries=0, timeout=10)
        await asyncio.gather(*(asyncio.ensure_future(client.models.list()) for _ in range(24)))
        return client

    async def agent(sample, url):
        for _ in range(2):
            await ask_together(url)
            asyncio.get_running_loop().call_soon(gc.collect)
        await (await ask_together(url)).close()
        await chat(url, [user("Q")])
        return 1.0

    options = {"batch_size": 1, "group_size": 2, "steps": 1, "max_reward_failures": 0}
    (step,) = inphase.train(**job | options, agent=agent)
    assert step["rollout/raw_reward"] == 1


@pytest.mark.parametrize("engines", [0, 1])
@pytest.mark.slow
def test_grpo_learns_a_two_turn_task_through_the_url(tool_job, tmp_path, engines):
    client = openai.AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1", max_retries=0)
    tokenizer = Tokenizer.from_file(str(tool_job["model"] / "tokenizer.json"))
    sampled, trained = {}, {}

    async def agent(sample, url):
        """The number is behind the door that the prompt names."""
        create = client.with_options(base_url=url).chat.completions.create
        messages, usual = [user(sample.prompt)], {"model": "any", "tools": [tool("open")]}
        (first,) = (await create(messages=messages, logprobs=True, **usual)).choices
        doors = [json.loads(call.function.arguments) for call in first.message.tool_calls or []]
        found = sample.label if doors == [{"door": sample.prompt}] else "x"
        messages += [first.message, {"role": "tool", "content": found}]
        (second,) = (await create(messages=messages, logprobs=True, **usual)).choices
        sampled[sample.index] = [
            (e.token, e.logprob) for turn in (first, second) for e in turn.logprobs.content
        ]
        return float(second.message.content == sample.label)

    def note(args, groups):
        for sample in (sample for group in groups for sample in group):
            ids = sample.tokens[-sample.response_length :]
            rows = zip(ids, sample.rollout_log_probs, sample.loss_mask, strict=True)
            trained.setdefault(sample.index, []).extend(
                (tokenizer.decode([id], skip_special_tokens=False), logprob)
                for id, logprob, is_target in rows
                if is_target
            )

    rows = [{"prompt": door, "label": number} for door in "LR" for number in "123"]
    options = {"data": write_rows(tmp_path / "doors.jsonl", rows), "batch_size": 6, "steps": 60}
    options["temperature"] = 1.2  # at which the model is often wrong to begin with
    options |= {"agent": agent, "sample_hook": note, "engines": engines, "lr": 2e-3}
    steps = inphase.train(**tool_job | options)
    rewards = [step["rollout/raw_reward"] for step in steps]
    assert (fmean(rewards[:3]) < 0.8, fmean(rewards[-5:]) > 0.9) == (True, True), rewards
    assert trained == sampled
    assert max(step["train/train_rollout_logprob_abs_diff"] for step in steps) < 1e-4


def test_the_log_has_the_tool_calls_and_their_results(tool_job, tmp_path):
    class Doors:
        def __init__(self, sample):
            self.tools, self.first_prompt = [tool("open")], "L"

        def step(self, message):
            return "2" if message.get("tool_calls") else None

        def reward(self):
            return 1

    rows = write_rows(tmp_path / "doors.jsonl", [{"prompt": "not shown"}])
    inphase.train(**tool_job | {"data": rows, "steps": 1}, environment=Doors, temperature=0.1)
    opening, call, result, answer = replies_of(tool_job)[0]["transcript"]
    assert "open" in opening["text"] and "not shown" not in opening["text"]
    assert "<tool_call>" in call["text"] and "2" in result["text"]
    assert [turn["sampled"] for turn in (opening, call, result, answer)] == [False, True] * 2


def test_ids_that_no_text_would_give_are_trained_as_sampled(job):
    """Random bytes do not survive decoding. Only kept ids give the sampler's log-probabilities."""

    async def agent(sample, url):
        messages = [user(sample.prompt)]
        for _ in range(3):
            messages += [await chat(url, messages, temperature=0), user("more")]
        return sample.index % 2

    steps = inphase.train(**job, agent=agent)
    assert max(step["train/train_rollout_logprob_abs_diff"] for step in steps) < 1e-4
    assert sum(reply["trained_tokens"] == 18 for reply in replies_of(job)) >= 6
    assert len({reply["response"] for reply in replies_of(job)}) > 6


def test_a_rewritten_history_splits_into_pieces_that_count_once(job):
    async def agent(sample, url):
        await chat(url, [user(sample.prompt)])
        for turn in range(sample.index % 4):
            await chat(url, [user(sample.prompt), assistant(f"summary {turn}"), user("on")])
        return float(sample.index % 4 == 3)

    (step,) = inphase.train(**job | {"steps": 1}, agent=agent, std_normalization=False)
    assert step["rollout/raw_reward"] == 0.25
    assert [reply["advantage"] for reply in replies_of(job)[:10]] == [-0.25] * 6 + [0.75] * 4
    assert step["train/pg_loss"] == pytest.approx(0, abs=1e-6)


def test_a_slow_tool_holds_up_no_other_episode_and_histories_stay_cached(job):
    ended = []

    class Slow:
        def __init__(self, sample):
            self.index = sample.index

        async def step(self, message):
            while self.index == 0 and len(ended) < 3:
                await asyncio.sleep(0.01)
            return "the tool has many words to say " * 2

        def reward(self):
            ended.append(self.index)
            return self.index % 2

    options = {"steps": 1, "batch_size": 1, "max_turns": 10, "max_length": 2000}
    (step,) = inphase.train(**job | options, environment=Slow)
    assert ended[3:] == [0]
    assert step["perf/prefix_cache_hit_rate"] > 0.6
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-4


def test_a_plain_agent_may_stream(job):
    def agent(sample, url):
        with openai.OpenAI(base_url=url, api_key="unused") as client:
            chunks = client.chat.completions.create(model="", messages=[user("a")], stream=True)
            sample.metadata["seen"] = "".join(c.choices[0].delta.content or "" for c in chunks)

    def reward(sample):
        return (
            sample.response == sample.metadata["seen"] == sample.metadata["messages"][1]["content"]
        )

    (step,) = inphase.train(**job | {"steps": 1, "batch_size": 1}, agent=agent, reward=reward)
    assert step["rollout/raw_reward"] == 1


def test_limits_cut_an_episode_off(job, monkeypatch):
    limits = AsyncLimits(monkeypatch)

    async def agent(sample, url):
        messages = [user(sample.prompt)]
        while True:
            messages += [await chat(url, messages), user("more")]
            if sample.index % 2:
                limits.end_own()
                await asyncio.sleep(600)

    options = {"max_turns": 2, "episode_timeout": NEVER, "reward": parity, "steps": 1}
    (step,) = inphase.train(**job | options, agent=agent)
    assert step["rollout/truncated_ratio"] == 1
    assert (step["rollout/response_len/max"], step["rollout/response_len/median"] < 12) == (
        12,
        True,
    )


def test_a_failing_agent_is_counted_and_then_ends_the_run(job):
    async def agent(sample, url):
        await chat(url, [user("a")])
        return 1 / (sample.index != 3 and sample.index < 12)

    with pytest.raises(InputError, match=r"the episode raised ZeroDivisionError.*test_agents.py"):
        inphase.train(**job, agent=agent)
    assert [reply["reward"] for reply in replies_of(job)][2:5] == [1, None, 1]


def test_an_ended_episodes_url_is_dead(job):
    urls = []

    async def agent(sample, url):
        urls.append(url)
        await chat(url, [user("a")])
        if sample.index >= 12:
            with pytest.raises(InputError, match="status 404"):
                await chat(urls[0], [user("a")])
        return 1

    assert inphase.train(**job | {"steps": 2}, agent=agent)[-1]["rollout/reward_failures"] == 0
    assert len(set(urls)) == 24


@pytest.mark.slow
def test_the_example_environment(tool_job, tmp_path):
    rows = write_rows(tmp_path / "sum.jsonl", [{"prompt": SUM, "label": "It is 42"}])
    options = {"data": rows, "eval_data": rows, "reward": "exact", "temperature": 0.2, "steps": 1}
    environment = f"{EXAMPLES}/calculator_environment.py:Calculator"
    (step,) = inphase.train(**tool_job | options, environment=environment)
    assert (step["rollout/raw_reward"], step["eval/sum"]) == (1, 1)
    # A thought, a call and an answer are the model's. The tool's turn and the next header are not.
    assert {(r["trained_tokens"], r["tokens"]) for r in replies_of(tool_job)} == {(15, 22)}


@pytest.mark.slow
def test_an_environment_rewards_and_is_closed_even_when_cut_off(job, monkeypatch):
    closed, limits, run_is_over = [], AsyncLimits(monkeypatch), threading.Event()

    class Patient:
        def __init__(self, sample):
            self.index, self.turns = sample.index, 0

        def step(self, message):
            self.turns += 1
            if self.index == 0:
                wait_until(lambda: len(closed) == 11)
                limits.end_last()
                run_is_over.wait(600)
            return "again"

        async def reward(self):
            return self.turns

        def close(self):
            closed.append(self.index)

    inphase.train(**job | {"steps": 1}, environment=Patient, max_turns=2, episode_timeout=NEVER)
    run_is_over.set()
    rewards = [reply["reward"] for reply in replies_of(job)]
    assert (rewards[0], set(rewards[1:]), sorted(closed)) == (1, {2}, list(range(12)))


@pytest.mark.skipif(shutil.which("bwrap") is None, reason="bubblewrap is not installed")
@pytest.mark.slow
def test_mini_swe_agent_fixes_a_repository_in_its_sandbox(tool_job, tmp_path):
    fixable = json.loads((EXAMPLES / "repositories.jsonl").read_text().splitlines()[0])
    (outside := tmp_path / "outside").touch()
    seen = f'test -e {outside} -o -n "$HIDDEN" -o "$(readlink /proc/self/ns/net)" = '
    seen += f'"{os.readlink("/proc/self/ns/net")}"'
    leaky = fixable | {"metadata": fixable["metadata"] | {"test": seen}}
    options = {"data": write_rows(tmp_path / "repositories.jsonl", [fixable, leaky]), "steps": 1}
    options |= {"agent": f"{EXAMPLES}/fix_repository.py:agent", "group_size": 2, "temperature": 0.2}
    variables = {"MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path / "config"), "HIDDEN": "1"}
    words = [*flags(**tool_job | options), "--no-shuffle"]
    result = run_python("-m", "inphase", "train", *words, env=variables, timeout=300)
    assert result.returncode == 0, result.stderr
    assert [(r["reward"], r["trained_tokens"]) for r in replies_of(tool_job)] == [
        *[(1, 4)] * 2,
        *[(0, 4)] * 2,
    ]
