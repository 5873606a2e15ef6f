"""Whole runs on preferences: the reference, resuming, held-out rows, and reward models in use."""

import itertools
import json
import math
import re
import shutil

import inphase
import peft
import pytest
import torch
import transformers
from edge_support import assistant, read_replies, user, write_rows
from engine_models import (
    CONFIGS,
    LONG_PREFIX,
    MULTIMODAL,
    random_sequences,
    random_tensors,
    read_tensors,
    with_prefix,
    write_folder,
)
from engine_oracle import assert_same_bits
from inphase.training import preference_steps

PAIRS = [
    {"prompt": f"Count to {n}.", "chosen": "aaaa"[: 1 + n % 4], "rejected": "zyxwv"[: 1 + n % 5]}
    for n in range(10)
]


@pytest.fixture
def prefer(job, tmp_path, device):
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    return job | {
        "data": pairs,
        "algorithm": "dpo",
        "steps": 5,
        "device": device,
        "dtype": "float32",
    }


def without_times(metrics):
    return [{k: x for k, x in each.items() if not k.startswith("perf/")} for each in metrics]


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "reward-model"])
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.mostly_slow(quick=2)
def test_a_resumed_run_keeps_its_reference(prefer, algorithm, lora_rank, tmp_path, monkeypatch):
    """In bfloat16, and with heads that a GPU's kernels take."""
    config = CONFIGS["wide-qwen3.5"]
    model = write_folder(tmp_path / "wide", config, random_tensors(config))
    prompts = random_sequences(range(20, 220, 20))
    rows = [
        {"prompt_ids": x, "chosen_ids": [1, 2, x[0]], "rejected_ids": [3] * 70} for x in prompts
    ]
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    options = prefer | {"algorithm": algorithm, "lora_rank": lora_rank, "exact": True}
    options |= {"model": model, "dtype": "bfloat16", "eval_data": data, "eval_every": 2}
    whole = inphase.train(**options | {"out": tmp_path / "whole"})
    monkeypatch.setattr(preference_steps, "STEPS_SCORED_AHEAD", 2)
    inphase.train(**options | {"steps": 2})
    assert without_times(inphase.train(**options)) == without_times(whole)
    assert_same_bits(*(read_tensors(tmp_path / each / "model") for each in ("run", "whole")))
    first = 0.5 if algorithm == "kto" else math.log(2)
    assert whole[0]["train/loss"] == pytest.approx(first, abs=1e-12)
    assert whole[0]["eval/before/pairs-loss"] == pytest.approx(first, abs=1e-12)
    assert whole[-1]["eval/pairs-loss"] < first - 0.001


def test_freezing_leaves_a_reward_models_head_to_learn(prefer):
    steps = inphase.train(**prefer | {"algorithm": "reward-model", "train_only": "layers.1"})
    assert steps[-1]["train/loss"] < steps[0]["train/loss"] - 0.01


def test_an_adapter_is_part_of_the_reference(prefer, sft, tmp_path):
    inphase.train(**sft | {"out": tmp_path / "sft", "lora_rank": 4, "lr": 0.05})
    metrics = inphase.train(**prefer | {"adapter": tmp_path / "sft/adapter"})
    assert metrics[0]["train/rewards/chosen"] == 0
    assert metrics[-1]["train/rewards/accuracies"] == 1


def test_the_starting_adapter_may_be_replaced_or_deleted(prefer, sft, tmp_path):
    sft |= {"out": tmp_path / "sft", "lora_rank": 4, "lr": 0.05}
    prefer |= {"adapter": tmp_path / "sft/adapter", "device": "cpu"}  # for equal bits
    inphase.train(**sft)
    whole = inphase.train(**prefer | {"out": tmp_path / "whole"})
    inphase.train(**prefer | {"steps": 2})
    inphase.train(**sft | {"steps": 4})
    assert without_times(inphase.train(**prefer | {"steps": 3})) == without_times(whole[:3])
    shutil.rmtree(tmp_path / "sft")
    assert without_times(inphase.train(**prefer)) == without_times(whole)
    assert_same_bits(*(read_tensors(tmp_path / each / "model") for each in ("run", "whole")))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_another_reference(prefer, make_model, lora_rank, tmp_path):
    other, options = make_model(seed=1), prefer | {"steps": 1, "lora_rank": lora_rank}
    (theirs,) = inphase.train(**options | {"model": other, "out": tmp_path / "other"})
    (ours,) = inphase.train(**options | {"reference": other})
    gap = ours["train/logps/chosen"] - theirs["train/logps/chosen"]
    assert ours["train/rewards/chosen"] == pytest.approx(0.1 * gap, abs=1e-5)
    assert abs(gap) > 0.01


@pytest.mark.parametrize(
    ("algorithm", "shown"),
    [("dpo", "⟦z<|im_end|>\n⟧"), ("kto", "desirable"), ("reward-model", "z<|im_end|>⟦\n⟧")],
)
def test_the_dry_run_and_the_plan(prefer, algorithm, shown, cli):
    status, report, _ = cli("train", **prefer | {"algorithm": algorithm}, dry_run=True)
    assert (status, shown in report, "peak, with all activations" in report) == (0, True, True)
    assert cli("plan", model=prefer["model"], algorithm=algorithm, gpus=2)[0] == 0


def test_held_out_metrics_are_those_of_training(prefer, monkeypatch):
    monkeypatch.setattr(preference_steps, "_EVALUATED_AT_ONCE", 3)
    options = {"eval_data": prefer["data"], "eval_every": 1, "batch_size": 10, "steps": 2}
    first, second = inphase.train(**prefer | options)
    for name in ("loss", "rewards/margins", "logps/rejected"):
        held_out = first[f"eval/pairs-{name.replace('/', '_')}"]
        assert held_out == pytest.approx(second[f"train/{name}"], rel=1e-4)


def test_a_starting_model_that_changes_stops_the_run(prefer, make_model, tmp_path, monkeypatch):
    model = shutil.copytree(prefer["model"], tmp_path / "start")
    monkeypatch.setattr(preference_steps, "STEPS_SCORED_AHEAD", 2)

    other, calls = make_model(seed=1), itertools.count()

    def replace_model(sample):
        if next(calls) == 1:  # the evaluation after the first step
            shutil.copy(other / "model.safetensors", model)
        return 0

    held_out = write_rows(tmp_path / "asked.jsonl", [{"prompt": "Hi"}])
    options = {"model": model, "eval_data": held_out, "eval_every": 1, "reward": replace_model}
    with pytest.raises(inphase.InputError, match="has changed since the run began"):
        inphase.train(**prefer | options)
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_hook": "a.py:b"}, "--loss-hook does not go with --algorithm dpo"),
        ({"dpo_loss": "ipo", "label_smoothing": 0.1}, "takes no --label-smoothing"),
        ({"algorithm": "kto", "batch_size": 1}, "--batch-size must be at least 2"),
        ({"algorithm": "reward-model", "reward": "math"}, "takes no --reward"),
    ],
)
def test_options_that_do_not_go_together(prefer, options, message):
    with pytest.raises(inphase.InputError, match=message):
        inphase.train(**prefer | options)


def test_an_option_of_another_method_is_mentioned(prefer, capsys):
    inphase.train(
        **prefer
        | {"steps": 1, "beta": 0.2, "desirable_weight": 2, "group_size": 3, "muon_momentum": 0}
    )
    assert (
        "without effect in this run: --group-size, --desirable-weight, --muon-momentum\n"
        in capsys.readouterr().err
    )


def classifier_scores(model, folder, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    with torch.no_grad():
        return model(**batch).logits[:, 0].tolist()


def open_classifier(folder):
    classes = transformers.AutoModelForSequenceClassification
    model, report = classes.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert [type(model).__name__] == json.loads((folder / "config.json").read_text())[
        "architectures"
    ]
    return model


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_transformers_scores_as_the_run_did(prefer, lora_rank, tmp_path, cli):
    options = {"algorithm": "reward-model", "lora_rank": lora_rank, "eval_data": prefer["data"]}
    last = inphase.train(**prefer | options)[-1]
    folder = tmp_path / "run/model"
    models = [open_classifier(folder)]
    if lora_rank:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            prefer["model"], num_labels=1, pad_token_id=models[0].config.pad_token_id
        )
        models.append(peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter"))
    chats = [[user(row["prompt"]), assistant(row["chosen"])] for row in PAIRS]
    for model in models:
        mean = sum(classifier_scores(model, folder, chats)) / len(chats)
        assert mean == pytest.approx(last["eval/pairs-rewards_chosen"], rel=1e-4)

    assert cli("export", tmp_path / "run", out=tmp_path / "again")[0] == 0
    assert_same_bits(read_tensors(tmp_path / "again"), read_tensors(folder))
    # Training goes on from the export, and from the adapter.
    starts = [{"model": folder}, {"adapter": tmp_path / "run/adapter"}][: len(models)]
    for index, start in enumerate(starts):
        more = options | start | {"lora_rank": 0, "steps": 1, "out": tmp_path / f"more {index}"}
        first = inphase.train(**prefer | more)[0]
        assert first["eval/before/pairs-loss"] == pytest.approx(last["eval/pairs-loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "multimodal"])
@pytest.mark.slow
def test_other_folders_become_classifiers(prefer, name, tmp_path):
    config = CONFIGS.get(name, MULTIMODAL)
    tensors = random_tensors(config.get("text_config", config))
    stored = with_prefix(tensors, LONG_PREFIX) if name == "multimodal" else tensors
    model = write_folder(tmp_path / "start", config, stored, shards=2)
    rows = [{"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9], "rejected_ids": [10]}]
    data = write_rows(tmp_path / "ids.jsonl", rows)
    options = {"algorithm": "reward-model", "model": model, "data": data, "eval_data": data}
    last = inphase.train(**prefer | options)[-1]
    classes = transformers.AutoModelForSequenceClassification
    oracle, report = classes.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all(".visual." in key for key in report["missing_keys"])
    score = oracle(torch.tensor([[5, 6, 7, 8, 9]])).logits.item()
    assert score == pytest.approx(last["eval/ids-rewards_chosen"], rel=1e-4)


@pytest.fixture
def reward_model(prefer, tmp_path):
    inphase.train(**prefer | {"algorithm": "reward-model", "out": tmp_path / "scorer"})
    return tmp_path / "scorer/model"


def test_a_reward_model_rewards_a_run(job, reward_model, device, tmp_path):
    options = {"reward": str(reward_model), "device": device, "dtype": "float32"}
    inphase.train(**job | options | {"eval_data": job["data"]})
    groups = read_replies(tmp_path / "run", 1)
    replies = [
        each | {"asked": re.search(r"\d\+\d=", g["prompt"])[0]}
        for g in groups
        for each in g["replies"]
    ]
    chats = [[user(each["asked"]), assistant(each["response"])] for each in replies]
    expected = classifier_scores(open_classifier(reward_model), reward_model, chats)
    assert [each["reward"] for each in replies] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert len(set(expected)) > len(expected) / 2


def test_a_reward_model_among_several_rewards(job, reward_model, cli, tmp_path):
    (alone,) = inphase.train(**job | {"steps": 1, "out": tmp_path / "a"}, reward=str(reward_model))
    several = {"right": "exact", "liked": {"reward": str(reward_model), "weight": 2}}
    (step,) = inphase.train(**job | {"steps": 1}, reward=several)
    assert step["reward/liked"] == pytest.approx(alone["rollout/raw_reward"])
    assert "is not tried" in cli("train", **job, reward=reward_model, dry_run=True)[1]


def test_each_kind_of_model_is_refused_in_the_others_place(job, reward_model, cli):
    status, _, errors = cli("generate", model=reward_model, prompt="Hi")
    assert (status, "is a reward model, which writes no text" in errors) == (2, True)
    with pytest.raises(inphase.InputError, match="is a language model"):
        inphase.train(**job | {"reward": str(job["model"])})
