import json
import shutil

import huggingface_hub
import inphase
import numpy as np
import pytest
import torch
from edge_support import (
    END_OF_TEXT,
    END_OF_TURN,
    read_metrics,
    run_python,
    write_model_files,
    write_rows,
)
from huggingface_hub.utils import filter_repo_objects
from inphase import InputError
from transformers import AutoModelForCausalLM


@pytest.fixture(scope="module")
def model(model_dir):
    return inphase.load(model_dir)


def test_the_public_names():
    classes = ["InputError", "Model", "Reply", "Sample", "Trainer"]
    assert sorted(inphase.__all__) == [*classes, "load", "ops", "train"]
    assert all(hasattr(inphase, name) for name in inphase.__all__)


def test_logprobs_are_those_of_transformers(model, model_dir):
    ids = torch.tensor([5, 80, 200, 31, 7])
    logits = AutoModelForCausalLM.from_pretrained(model_dir)(ids[None]).logits[0, :-1]
    expected = (logits / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    for values in model.logprobs([ids, ids.numpy(), ids.tolist()], temperature=0.7):
        assert values == pytest.approx(expected.tolist(), rel=1e-4)


def test_replies_stop_at_any_end_token_and_are_scored_alike(model):
    prompts = [[20, 21]] * 24
    replies = model.generate(prompts, max_new_tokens=200, seed=3)
    assert {r.tokens[-1] for r in replies if not r.truncated} == {END_OF_TEXT, END_OF_TURN}
    assert not any({END_OF_TEXT, END_OF_TURN} & set(r.tokens[:-1]) for r in replies)
    (scored,) = model.logprobs([prompts[0] + replies[0].tokens])
    assert scored[1:] == pytest.approx(replies[0].logprobs, abs=1e-4)
    unstopped = model.generate(prompts, max_new_tokens=200, seed=3, stop_tokens=[])
    assert {len(reply.tokens) for reply in unstopped} == {200}


def test_the_seed_fixes_the_replies(model):
    assert model.generate([[20]], seed=1) == model.generate([[20]], seed=1)
    assert model.generate([[20]], seed=1) != model.generate([[20]], seed=2)
    assert model.generate([]) == model.logprobs([]) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(["hello"]), r"prompts\[0\] must be a list of token ids"),
        (lambda model: model.logprobs([1, 2]), r"sequences\[0\] must be a list of token ids"),
        (lambda model: model.logprobs([[1], [2**40]]), r"sequences\[1\] has the id"),
        (lambda model: model.generate([[1], []]), r"prompts\[1\] is empty"),
        (lambda model: model.generate([[1]], temperature=-1), "temperature must be at least 0"),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_load_refuses_what_it_cannot_do(model_dir):
    with pytest.raises(InputError, match="exact must be true or false"):
        inphase.load(model_dir, exact="maybe")
    with pytest.raises(InputError, match="dtype must be one of float32, bfloat16"):
        inphase.load(model_dir, dtype="float16")


def test_a_hub_id_fetches_only_needed_files_and_weights_last(job, tmp_path, monkeypatch):
    published = shutil.copytree(job["model"], tmp_path / "published")
    for name in ("pytorch_model.bin", "consolidated.safetensors"):
        (published / name).touch()
    cached = tmp_path / "0123abcd"
    cached.mkdir()

    def download(hub_id, revision, allow_patterns):
        if hub_id != "owner/name" or revision not in (None, cached.name):
            raise ConnectionError("404 Not Found\nRequest id: 1")
        names = [path.name for path in published.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(published / name, cached)
        return str(cached)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=r"owner/typo is not a folder here.*404 Not Found\)$"):
        inphase.load("owner/typo")
    with pytest.raises(InputError, match="is missing"):
        inphase.train(**job | {"model": "owner/name"}, algorithm="sft", prompt_key="absent")
    assert not list(cached.glob("*.safetensors"))
    assert len(inphase.train(**job | {"model": "owner/name"}, algorithm="sft")) == 2
    assert {path.name for path in cached.iterdir()} == {p.name for p in job["model"].iterdir()}


@pytest.mark.slow
def test_token_ids_need_no_tokenizer_weights_or_math_verify(tmp_path):
    rows = [{"input_ids": [9, 10, 11], "max_new_tokens": n, "label": n} for n in (2, 5)]
    options = {
        "model": str(write_model_files(tmp_path / "model", tokenizer=False)),
        "data": str(write_rows(tmp_path / "rows.jsonl", rows)),
        "out": str(tmp_path / "run"),
    }
    script = f"""
import sys
sys.modules["math_verify"] = sys.modules["transformers"] = None
import inphase

def reward(sample):
    assert sample.response == "" and sample.tokens[:3] == [9, 10, 11]
    assert sample.response_length == sample.label or not sample.truncated
    return sample.tokens[-1] % 2

inphase.train(**{options!r}, reward=reward, random_weights=True, device="cpu")
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    assert read_metrics(tmp_path / "run")[0]["train/grad_norm"] > 0
    assert len(inphase.load(tmp_path / "run/model").logprobs([[1, 2, 3]])[0]) == 2


def test_the_loss_mask_chooses_the_targets(model, job, tmp_path):
    rows = [
        {"input_ids": [9, 10, 11, 12], "loss_mask": [1, 0, 1, 1]},
        {"input_ids": [13, 14]},
        {"input_ids": [15, 16], "loss_mask": [0, 0]},
    ]
    data = write_rows(tmp_path / "ids.jsonl", rows)
    step = inphase.train(**job | {"data": data}, algorithm="sft")[0]
    first, second, _ = model.logprobs([row["input_ids"] for row in rows])
    assert step["train/loss"] == pytest.approx(-np.mean([*first[1:], *second]), rel=1e-5)


def test_steps_that_are_not_finite_are_reported_in_valid_json(job, capsys):
    factors = iter([1, 1, float("nan")])

    def loss(args, batch, logits, reducer):
        return sum(each.sum() for each in logits.log_probs) * next(factors), {}

    steps = inphase.train(**job | {"steps": 3}, reward="exact", loss_hook=loss)
    assert steps == read_metrics(job["out"]) == json.loads(json.dumps(steps))
    assert (steps[0]["train/skipped"], steps[-1]["train/skipped"]) == (0, 1)
    assert steps[-1]["train/grad_norm"] is None
    assert "step 3: the loss or gradient was not finite" in capsys.readouterr().err


def test_options_without_effect_are_pointed_out(job, capsys):
    inphase.train(**job, algorithm="sft", kl_loss_coef=0.1, reward="exact")
    assert "without effect in this run: --kl-loss-coef, --reward" in capsys.readouterr().err
