"""Several sets in one run: their shares, their own rewards and episodes, and resuming."""

import re
import shutil
from collections import Counter

import inphase
import pytest
from edge_support import read_replies, weights, write_rows
from inphase import InputError

CODE = """
def small(sample):
    return sample.tokens[-1] % 2

def large(args, sample):
    assert sample.prompt.startswith("<|im_start|>") and sample.metadata["level"] == 7
    return 100 + sample.tokens[-1] % 2

class Twice:
    def __init__(self, sample):
        self.texts = []

    def step(self, message):
        self.texts.append(message["content"])
        return None if len(self.texts) == 2 else "Again."

    def reward(self):
        return -int("".join(self.texts))
"""


@pytest.fixture
def mix(job, tmp_path):
    (code := tmp_path / "code_of_sets.py").write_text(CODE)
    few = write_rows(tmp_path / "few.jsonl", [{"ask": f"f{n}", "label": n} for n in range(3)])
    sets = {
        "sums": {"data": str(job.pop("data")), "weight": 3, "reward": f"{code}:small"},
        "few": {"data": str(few), "weight": 1, "reward": f"{code}:large", "prompt_key": "ask"},
    }
    sets["few"]["metadata"] = {"level": 7}
    return job | {"data_sets": sets, "group_size": 2, "steps": 7}


def groups_of(job):
    return [x for step in range(1, job["steps"] + 1) for x in read_replies(job["out"], step)]


def test_each_set_has_its_share_its_order_and_its_reward(mix, capsys):
    history = inphase.train(**mix)
    assert "sums 75.0% (1.9 times its 10 rows), few 25.0% (2.1 times" in capsys.readouterr().err
    groups = groups_of(mix)
    sources = [group["source"] for group in groups]
    assert all(abs(sources[:n].count("few") - n / 4) <= 0.5 for n in range(len(sources)))
    for name, size, least in (("sums", 10, 0), ("few", 3, 100)):
        own = [group for group in groups if group["source"] == name]
        rows = [group["row"] for group in own]
        assert all(len(set(rows[n : n + size])) == len(rows[n : n + size]) for n in (0, size))
        assert {x["reward"] for group in own for x in group["replies"]} == {least, least + 1}
        assert least <= history[0][f"source/{name}/reward"] <= least + 1


@pytest.mark.parametrize("weights_given", [(1, 1, 1), (0.7, 0.2, 0.1), (1e-3, 5, 2.5), None])
def test_the_order_does_not_depend_on_the_batches(job, tmp_path, weights_given):
    """Each step finds its place in the order anew."""
    sets = {}
    for index, size in enumerate((2, 5, 23)):
        rows = [{"prompt": f"{index}", "label": f"{n}"} for n in range(size)]
        sets[f"s{index}"] = {"data": str(write_rows(tmp_path / f"{index}.jsonl", rows))}
        sets[f"s{index}"] |= {"weight": weights_given[index]} if weights_given else {}
    job |= {"data": None, "data_sets": sets, "steps": None, "epochs": 2, "max_new_tokens": 1}

    def order(batch_size):
        seen = {}

        def reward(sample):
            seen[sample.group_index] = sample.prompt, sample.label
            return 0

        out = tmp_path / str(batch_size)
        inphase.train(
            **job | {"out": out, "batch_size": batch_size, "group_size": 2}, reward=reward
        )
        return [seen[position] for position in range(60)]

    whole = order(30)
    assert order(7) == whole
    shares = weights_given or (2, 5, 23)
    counts = Counter(prompt for prompt, _ in whole)
    assert all(abs(counts[str(n)] - 60 * x / sum(shares)) < 1 for n, x in enumerate(shares))


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_resumed_run_ends_with_the_same_weights(mix, tmp_path, algorithm):
    mix |= {"algorithm": algorithm, "save_every": 3, "keep_checkpoints": 0}
    inphase.train(**mix)
    again = shutil.copytree(mix["out"], tmp_path / "again")
    for folder in ("model", "checkpoints/step-000006", "checkpoints/step-000007"):
        shutil.rmtree(again / folder)
    sets = mix["data_sets"]
    for change in ({"weight": 2}, {"system_prompt": "S"}):
        with pytest.raises(InputError, match=r"cannot resume.*or in their weights"):
            inphase.train(**mix | {"out": again, "data_sets": sets | {"few": sets["few"] | change}})
    inphase.train(**mix | {"out": again})
    assert weights(again / "model") == weights(mix["out"] / "model")


def test_one_set_may_have_episodes_and_each_its_own_structure(mix, tmp_path):
    sets = mix["data_sets"]
    sets["sums"]["regex"] = "[ab]"
    del sets["few"]["reward"]
    sets["few"] |= {"environment": f"{tmp_path}/code_of_sets.py:Twice", "regex": "[1-9]"}
    history = inphase.train(**mix | {"steps": 2, "exact": True})
    assert [step["train/train_rollout_logprob_abs_diff"] for step in history] == [0, 0]
    for group in groups_of(mix | {"steps": 2}):
        for reply in group["replies"]:
            is_episode = group["source"] == "few"
            assert re.fullmatch("[1-9]" if is_episode else "[ab]", reply["response"])
            assert reply["reward"] <= -11 if is_episode else reply["reward"] in (0, 1)


def test_a_recipe_finds_its_sets_beside_it_and_a_dry_run_tries_each_reward(mix, cli, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(
        "data_sets:\n"
        "  sums: {data: sums.jsonl, reward: exact}\n"
        "  few: {data: few.jsonl, prompt_key: ask, reward: 'code_of_sets.py:small'}\n"
    )
    status, shown, errors = cli("train", recipe, model=mix["model"], dry_run=True)
    assert status == 0, errors
    assert re.search(r"(?s)reward exact, for \S*sums.jsonl:1.*small, for \S*few.jsonl:1", shown)
    assert "sums 76.9% (1.0 times its 10 rows)" in errors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": 0}, "'few': weight must be at least"),
        ({"weight": None}, "give every set a weight, or none"),
        ({"reward": None}, "'few': GRPO needs --reward"),
        ({"temperature": 0.5}, "unknown key temperature"),
        ({"data": None}, 'an object with "data"'),
        ({"reward": "math", "label_key": "ask2"}, r"few\.jsonl"),
    ],
)
def test_a_bad_set_is_refused_by_name(mix, change, message):
    few = mix["data_sets"]["few"] | change
    mix["data_sets"]["few"] = {key: value for key, value in few.items() if value is not None}
    with pytest.raises(InputError, match=message):
        inphase.train(**mix)
    assert not mix["out"].exists()


def test_data_and_sets_exclude_each_other(mix, sums):
    with pytest.raises(InputError, match="--data or --data-sets, not both"):
        inphase.train(**mix, data=sums)
