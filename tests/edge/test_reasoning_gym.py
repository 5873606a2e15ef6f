"""reasoning-gym's tasks by name, against the package itself."""

import re
import shlex
import sys
from dataclasses import replace

import inphase
import pytest
from edge_support import ROOT, read_replies
from inphase import InputError, Sample
from inphase.cli import COMMANDS, main
from inphase.files import read_records
from inphase.rewards import graders

reasoning_gym = pytest.importorskip("reasoning_gym")


def rows(task, **more):
    return [record.fields for record in read_records(f"reasoning-gym:{task}", **more)]


def grade(row, response):
    return graders.grade("reasoning-gym", Sample(response=response, metadata=row["metadata"]))


def test_the_rows_are_the_package_s_and_held_out_ones_are_others():
    theirs = reasoning_gym.create_dataset("chain_sum", size=5, seed=3, min_digits=4)
    ours = rows("chain_sum?size=5&seed=3&min_digits=4&instruction=")
    assert [(x["prompt"], x["label"]) for x in ours] == [
        (x["question"], x["answer"]) for x in theirs
    ]
    held_out = rows("chain_sum?min_digits=4", held_out=True)
    trained = {row["prompt"] for row in rows("chain_sum?min_digits=4@[:1000]")}
    assert len(held_out) == 200 and trained.isdisjoint(row["prompt"] for row in held_out)


@pytest.mark.parametrize(
    "task",
    [
        *("chain_sum", "countdown", "n_queens", "simple_integration", "spiral_matrix"),
        *("knights_knaves", "mini_sudoku", "word_sorting", "polynomial_multiplication", "arc_agi"),
    ],
)
def test_the_task_s_own_grader_judges_the_final_answer(task):
    for row in rows(f"{task}?size=2"):
        tagged = f"<answer>{row['label']}</answer>"
        assert grade(row, f"<think>hm</think>So: {tagged}") == grade(row, row["label"]) == 1
        assert grade(row, f"<think>{tagged}") < 0.1
        assert grade(row, f"{tagged} or <answer>-77</answer>") < 0.1


@pytest.mark.parametrize("task", ["countdown", "spiral_matrix", "n_queens"])
def test_an_answer_is_never_run_as_code(task, tmp_path):
    (row,) = rows(f"{task}?size=1")
    assert grade(row, f"<answer>open({str(tmp_path / 'made')!r}, 'w')</answer>") == 0
    assert not (tmp_path / "made").exists()


def test_a_run_needs_neither_a_file_nor_a_reward(job):
    task = "reasoning-gym:chain_sum?max_terms=2&max_digits=1"
    options = {"data": f"{task}&size=8", "eval_data": f"{task}&size=4", "regex": "[0-9]"}
    history = inphase.train(**job | options | {"group_size": 16})
    assert "eval/chain_sum" in history[-1]
    pairs = [
        (x["label"], y) for n in (1, 2) for x in read_replies(job["out"], n) for y in x["replies"]
    ]
    assert all(reply["reward"] == (reply["response"] == label) for label, reply in pairs)
    assert any(reply["reward"] for _, reply in pairs)


def test_the_recipe_is_the_run_that_the_first_page_trains(monkeypatch):
    """`make test-packaging` checks that the page's run learns."""
    page = (ROOT / "docs/first-run.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search("^inphase (train .*)", page, re.MULTILINE)[1])
    runs = []
    monkeypatch.setitem(COMMANDS, "train", replace(COMMANDS["train"], run=runs.append))
    for command in (words, ["train", str(ROOT / "recipes/gym-smollm2.yaml")]):
        assert main([*command, "--out=same", "--device=cpu"]) == 0
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("reasoning-gym:chain_sun", "no such task.*chain_sum"),
        ("reasoning-gym:chain_sum?terms=2", "no setting terms, but min_terms"),
        ("reasoning-gym:chain_sum?min_terms=0", "min_terms must be positive"),
        ("reasoning-gym:chain_sum?size=many", "size must be a whole number"),
        ("reasoning-gym:chain_sum?size", "KEY=VALUE"),
        ("reasoning-gym:", "names no task"),
    ],
)
def test_a_bad_task_is_refused(job, data, message):
    with pytest.raises(InputError, match=message):
        inphase.train(**job | {"data": data})


def test_other_rows_cannot_take_its_reward(job):
    with pytest.raises(InputError, match=r"sums\.jsonl:1: the row is not one of reasoning-gym's"):
        inphase.train(**job, reward="reasoning-gym")


@pytest.mark.parametrize(
    ("data", "module"),
    [("verifiers:any", "verifiers.v1"), ("reasoning-gym:gcd?size=3", "reasoning_gym.factory")],
)
def test_a_missing_package_is_named_with_its_extra(job, data, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'inphase\[{data.partition(':')[0]}\]'"):
        inphase.train(**job | {"data": data})


def test_a_reward_that_no_set_would_use_is_refused(job):
    options = {"data": None, "data_sets": {"theirs": "reasoning-gym:chain_sum?size=4"}}
    with pytest.raises(inphase.InputError, match="no set would use --reward"):
        inphase.train(**job | options, reward=lambda sample: 5)


def test_in_a_mix_a_task_keeps_its_reward_and_no_other_set_gets_it(job):
    sums, task = str(job["data"]), "reasoning-gym:chain_sum?size=4"
    options = {"data": None, "data_sets": {"ours": sums, "theirs": task}, "eval_data": task}
    (metrics,) = inphase.train(**job | options | {"steps": 1}, reward=lambda sample: 5)
    assert metrics["source/ours/reward"] == 5
    assert metrics["source/theirs/reward"] < 1 and metrics["eval/chain_sum"] < 1

    options = {"data": task, "eval_data": sums, "out": job["out"].with_name("other")}
    assert "eval/sums-loss" in inphase.train(**job | options)[-1]
