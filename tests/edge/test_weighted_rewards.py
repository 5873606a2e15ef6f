"""Several rewards with weights, and the numbers that are logged of them."""

import json
from math import comb
from statistics import fmean

import inphase
import pytest
from edge_support import parity, read_metrics, read_replies, weights, write_rows
from inphase.rewards.outcome import as_metric_name

CODE = """
def short(sample):
    return {"score": -sample.response_length, "odd": sample.index % 2 == 1, "note": "text"}

def ranks(samples):
    return list(range(len(samples)))
"""


def is_right(sample):
    return sample.index % 4 < sample.group_index % 5


def first_token(sample):
    return sample.tokens[-sample.response_length] / 100


def pass_at(k, groups):
    return fmean(1 - comb(group.count(False), k) / comb(len(group), k) for group in groups)


@pytest.fixture
def mixed(job, tmp_path):
    rows = [{"prompt": f"{n}=", "label": n, "data_source": "a/b"} for n in range(3)]
    rows += [{"prompt": f"{n}=", "label": n, "metadata": {"data_source": "c"}} for n in (3, 4)]
    data = write_rows(tmp_path / "mixed.jsonl", [*rows, {"prompt": "5=", "label": 5}])
    return job | {"data": data, "batch_size": 6, "group_size": 4, "steps": 1, "shuffle": False}


def test_they_train_as_one_function_of_their_sum_does(job, tmp_path):
    several = {"even": parity, "first": {"reward": first_token, "weight": -0.5}}
    several["watched"] = {"reward": lambda sample: sample.index, "weight": 0}
    inphase.train(**job, reward=several)
    one = tmp_path / "one"
    inphase.train(**job | {"out": one}, reward=lambda x: parity(x) - 0.5 * first_token(x))
    assert weights(job["out"] / "model") == weights(one / "model")
    for step in read_metrics(job["out"]):
        total = step["reward/even"] - 0.5 * step["reward/first"]
        assert step["rollout/raw_reward"] == pytest.approx(total)
    assert read_metrics(job["out"])[0]["reward/watched"] == 15.5


def test_numbers_are_logged_in_all_and_by_data_source(mixed):
    def reward(sample):
        parts = {"label": sample.label, "nan": float("nan")}
        return {"score": is_right(sample) - 0.01, "correct": is_right(sample), "a b": parts}

    (step,) = inphase.train(**mixed, reward=reward, reward_key="score", eval_data=mixed["data"])
    groups = [[n < group % 5 for n in range(4)] for group in range(6)]
    expected = {
        "reward/correct": 10 / 24,
        "reward/score": 10 / 24 - 0.01,
        "reward/a_b-806c5cd3/label": 2.5,
    }
    assert {x: step[x] for x in step if x.startswith("reward/")} == pytest.approx(expected)
    for k in (1, 2, 4):
        assert step[f"passrate/pass@{k}"] == pytest.approx(pass_at(k, groups))
        assert step[f"source/a--b/pass@{k}"] == pytest.approx(pass_at(k, groups[:3]))
    assert (step["source/a--b/groups"], step["source/c/groups"]) == (3, 2)
    assert step["source/c/reward"] == pytest.approx(7 / 8 - 0.01)
    assert step["source/c/reward/a_b-806c5cd3/label"] == 3.5
    assert step["eval/mixed-reward/a_b-806c5cd3/label"] == 2.5
    assert step["eval/before/mixed-source/a--b/reward/a_b-806c5cd3/label"] == 1
    assert read_replies(mixed["out"], 1)[1]["replies"][0]["numbers"]["correct"] == 1


@pytest.mark.parametrize(
    "several",
    [
        {"right": is_right, "long": lambda sample: 1},
        {"long": lambda sample: 1, "accuracy": is_right},
        {"long": lambda x: 1, "a": {"reward": lambda x: {"r": 1, "acc": is_right(x)}}},
    ],
)
def test_pass_at_k_follows_correctness(mixed, several):
    held_out = {"eval_data": mixed["data"], "eval_samples": 4}
    (step,) = inphase.train(**mixed, **held_out, reward=several, reward_key="r")
    groups = [[n < group % 5 for n in range(4)] for group in range(6)]
    assert step["passrate/pass@2"] == step["eval/mixed-pass@2"] == pytest.approx(pass_at(2, groups))


def test_a_grader_tells_correctness_and_still_checks_the_labels(mixed, tmp_path):
    several = {"constant": lambda sample: 1, "answer": "dapo", "same": "exact"}
    (step,) = inphase.train(**mixed, reward=several)
    assert (step["passrate/pass@4"], step["reward/answer"], step["reward/answer/acc"]) == (0, -1, 0)
    rows = write_rows(tmp_path / "halves.jsonl", [{"prompt": "1/2=", "label": 0.5}])
    with pytest.raises(inphase.InputError, match="the integer that the dapo reward needs"):
        inphase.train(**mixed | {"data": rows, "out": tmp_path / "b"}, reward=several)


def test_dropped_groups_and_failed_samples_are_in_no_mean(mixed, capsys):
    def flaky(sample):
        return 1 / (sample.index != 6)

    options = {"batch_size": 2, "dynamic_filter": "nonzero-std", "max_reward_failures": 0.5}
    (step,) = inphase.train(**mixed | options, reward={"right": is_right, "flaky": flaky})
    assert step["rollout/dynamic_filter/drop_zero_std_1.0"] == 1
    assert step["reward/right"] == pytest.approx(3 / 7) == step["rollout/raw_reward"] - 1
    assert "the reward flaky raised ZeroDivisionError" in capsys.readouterr().err
    assert read_replies(mixed["out"], 1)[0]["replies"][2]["culprit"] == "flaky"


def test_each_sees_the_prompt_that_it_would_alone(mixed, serve):
    seen = {}

    def plain(sample):
        return seen.setdefault("plain", (sample.prompt, sample.reward)) and 0

    url = serve(lambda request: (200, seen.setdefault("server", request["prompt"]) and 1))
    inphase.train(**mixed | {"batch_size": 1}, reward={"judge": url + "/s3cr3t", "plain": plain})
    assert seen == {"plain": ("0=", None), "server": read_replies(mixed["out"], 1)[0]["prompt"]}
    files = [path for path in mixed["out"].rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []


def test_from_a_recipe_with_code_beside_it(cli, job, tmp_path):
    (code := tmp_path / "grade.py").write_text(CODE)
    short = {"reward": "grade.py:short", "reward_key": "score", "weight": "1e-1"}
    several = {"short": short, "ranks": {"reward": "grade.py:ranks", "group_reward": True}}
    recipe = write_rows(tmp_path / "recipe.yaml", [{"reward": several}])
    assert cli("train", recipe, **job)[0] == 0
    step = read_metrics(job["out"])[0]
    assert (step["reward/ranks"], step["reward/short/odd"]) == (3.5, 0.5)
    assert step["rollout/raw_reward"] == pytest.approx(3.5 - step["rollout/response_len/mean"] / 10)
    code.write_text(CODE + "\n# changed")
    assert "the content of --reward has changed" in cli("train", recipe, **job | {"steps": 3})[2]

    several = json.dumps({"ranks": several["ranks"] | {"reward": f"{code}:ranks"}})
    options = {"model": job["model"], "data": job["data"], "max_new_tokens": 2, "samples": 3}
    assert json.loads(cli("eval", **options, reward=several)[1])["reward/ranks"] == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("{}", "an object of them by name"),
        ('{"a": "exact"', "a JSON object"),
        ('{"exact": 0.5}', 'an object with "reward" and "weight"'),
        ('{"a": {"reward": "exact", "wieght": 1}}', "did you mean weight"),
        ('{"a": {"reward": "exact", "weight": "much"}}', "weight must be a number"),
        ('{"a": {"reward": "exact", "weight": 0}}', "every weight is 0"),
        ('{"grade.py:short": 1}', "each key is a name"),
        ('{"a": "exakt"}', "did you mean exact"),
    ],
)
def test_refusals(cli, job, reward, message):
    status, _, errors = cli("train", **job, reward=reward)
    assert (status, message in errors) == (2, True), errors


def test_different_names_are_logged_apart():
    texts = ["a/b", "a_b", "a b", "a--b", "a?b", "", "_", "x" * 64 + "1", "x" * 64 + "2"]
    assert len({as_metric_name(text) for text in texts}) == len(texts)
