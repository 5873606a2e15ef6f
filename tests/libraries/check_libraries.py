"""Runs on the tasks of the real verifiers and OpenEnv: `make test-libraries`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from edge_support import (
    ROOT,
    flags,
    published_template,
    read_metrics,
    read_replies,
    run_python,
    start_python,
    write_model_files,
)
from serving_support import teach_tools

TASKS = Path(__file__).with_name("tasks")
GAP = "train/train_rollout_logprob_abs_diff"
SHORT = {"device": "cpu", "steps": 2, "batch_size": 2, "group_size": 2, "exact": True}


def with_library(name):
    path = os.pathsep.join(map(str, [ROOT / "python", ROOT / f"build-{name}", TASKS]))
    return {"PYTHONPATH": path, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture
def train(tmp_path):
    """Its process ends with the run, since the library replaces packages of this one."""
    files = write_model_files(tmp_path / "model")

    def run(data, **options):
        options = SHORT | {"model": files, "random_weights": True, "max_new_tokens": 6} | options
        words = flags(data=data, out=tmp_path / "run", **{k: v for k, v in options.items() if v})
        variables = with_library(data.partition(":")[0])
        return run_python("-m", "inphase", "train", *words, env=variables, timeout=600)

    return run


def replies(result, out):
    assert result.returncode == 0, result.stderr
    assert [(x[GAP], x["rollout/reward_failures"]) for x in read_metrics(out)] == [(0, 0)] * 2
    return [
        (group, reply)
        for n in (1, 2)
        for group in read_replies(out, n)
        for reply in group["replies"]
    ]


def last_segments(found):
    """An episode's last one shows all of it."""
    return [*{(group["group"], reply["episode"]): reply for group, reply in found}.values()]


def assert_paid_for_two_turns(found, first, second):
    """A point for each digit."""
    assert len(last_segments(found)) == 8
    for reply in last_segments(found):
        text = re.sub(r"<\|\w+\|>", "", "".join(turn["text"] for turn in reply["transcript"]))
        answer = r"\nassistant\n(\d+)"
        chat = re.fullmatch(rf"user\n{first}{answer}\nuser\n{second}{answer}", text)
        assert chat and reply["reward"] == len(chat[1] + chat[2]), text


def test_a_verifiers_taskset_gives_the_prompts_and_the_weighted_rewards(train, tmp_path):
    data = "verifiers:say-vowel?taskset.vowels=aeio"
    result = train(data, regex="[aeio]{1,3}", eval_data=f"{data}&size=1")
    found = replies(result, tmp_path / "run")
    assert len(found) == 8 and "eval/say-vowel" in read_metrics(tmp_path / "run")[-1]
    for group, reply in found:
        vowel = group["prompt"].partition("Say ")[2][0]
        assert reply["reward"] == len(reply["response"]) + 0.5 * (vowel in reply["response"])


def test_a_verifiers_environment_plays_its_turns(train, tmp_path):
    result = train("verifiers:two-questions?size=4", regex="[0-9]{1,3}")
    assert_paid_for_two_turns(replies(result, tmp_path / "run"), r"Question \d\?", r"Sure\?")


def test_a_verifiers_task_s_tool_is_called(train, tmp_path):
    model = write_model_files(tmp_path / "caller", published_template("qwen2_5"))
    forced = "agent.sampling.tool_choice=required&agent.sampling.parallel_tool_calls=false"
    data = f"verifiers:open-door?agent.max_turns=2&{forced}"
    found = replies(train(data, model=model, max_new_tokens=120), tmp_path / "run")
    for reply in last_segments(found):
        text = "".join(turn["text"] for turn in reply["transcript"])
        (result,) = re.findall(r"<tool_response>\n(gold|dust)", text)
        assert reply["reward"] == (result == "gold")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("verifiers:say-vowel?agent.harness.id=bash", "runs the model's code; say where"),
        ("verifiers:say-vowel?taskset.vowel=a", "taskset.vowel"),
        ("verifiers:no-such-tasks", "not found"),
    ],
)
def test_verifiers_refusals(train, tmp_path, data, message):
    result = train(data)
    assert result.returncode != 0 and message in result.stderr, result.stderr
    assert "Traceback" not in result.stderr and not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def openenv():
    script, variables = TASKS / "openenv_servers.py", with_library("openenv")
    with start_python(script, env=variables, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"openenv:{server.stdout.readline().strip()}"
        finally:
            server.kill()


def test_an_openenv_server_of_one_session_takes_replies_as_its_actions(train, openenv, tmp_path):
    result = train(f"{openenv}/echo?size=4&greeting=Hi", regex="[0-9]{1,3}")
    assert_paid_for_two_turns(replies(result, tmp_path / "run"), r"Hi \d", "More")


def test_openenv_s_typed_actions_are_constrained_and_learnt(train, openenv, tmp_path):
    options = {"steps": 8, "group_size": 6, "max_new_tokens": 20, "max_turns": 2, "lr": 1e-2}
    result = train(f"{openenv}/corridor?size=16", **options)
    assert result.returncode == 0, result.stderr
    first = [x for group in read_replies(tmp_path / "run", 1) for x in group["replies"]]
    assert {json.loads(reply["response"])["way"] for reply in first} == {"left", "right"}
    rewards = [step["rollout/raw_reward"] for step in read_metrics(tmp_path / "run")]
    assert rewards[0] < 1.5 < rewards[-1] <= 2


def test_openenv_s_tools_are_offered_and_called(train, openenv, tmp_path):
    (tmp_path / "taught").mkdir()
    options = {"model": teach_tools(tmp_path / "taught"), "random_weights": False, "group_size": 8}
    found = replies(train(f"{openenv}/doors?size=4", **options), tmp_path / "run")
    assert {reply["reward"] for _, reply in found} == {0, 1}


def test_what_is_no_openenv_server_is_refused(train, openenv):
    result = train(f"{openenv}/nothing")
    assert result.returncode != 0 and "cannot read an OpenEnv server's /schema" in result.stderr
