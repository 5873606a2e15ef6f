"""What a run keeps for a look at its rewards: held-out replies, the best step and a model card."""

import json
import shutil

import inphase
import pytest
import yaml
from edge_support import (
    parity,
    published_template,
    read_metrics,
    read_replies,
    saved,
    snapshot,
    weights,
    write_rows,
)
from huggingface_hub import ModelCard
from inphase.runs.report.prompt_history import PromptHistory


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Scripted:
    """Gives the held-out row these scores in turn."""

    def __init__(self, scores):
        self.scores = list(scores)

    def __call__(self, sample):
        if sample.label != "held":
            return {"r": parity(sample)}
        score = self.scores.pop(0)
        return {"r": score, "negated": -score}


@pytest.fixture
def chosen(job, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": "?", "label": "held"}])
    options = {"eval_data": held, "eval_every": 1, "keep_checkpoints": 1, "keep_best": "held"}
    return job | options | {"reward_key": "r"}


def best_of(run):
    return [path.name for path in (run / "best").iterdir()]


def test_every_held_out_reply_is_saved(job, sums):
    sets = {"again": {"data": str(sums), "samples": 2, "temperature": 1}}
    inphase.train(**job, reward=parity, eval_data=sums, eval_sets=sets, save_groups=1)
    first, last = read_metrics(job["out"])
    for step, metrics, prefix in ((0, first, "eval/before"), (2, last, "eval")):
        groups = lines_of(job["out"] / f"held-out/step-{step:06}.jsonl")
        for name, count in (("sums", 10), ("again", 20)):
            rewards = [x["reward"] for own in groups if own["set"] == name for x in own["replies"]]
            assert len(rewards) == count
            assert sum(rewards) / count == pytest.approx(metrics[f"{prefix}/{name}"])


def test_with_no_groups_to_save_no_text_is_kept(job, sums):
    inphase.train(**job, reward=parity, eval_data=sums, save_groups=0)
    assert not {"replies", "held-out", "prompts"} & {x.name for x in job["out"].iterdir()}


def test_eval_writes_its_scores_and_replies_to_a_new_folder(cli, job, tmp_path):
    options = {"model": job["model"], "data": job["data"], "max_new_tokens": 3}
    out = tmp_path / "new/scored"
    status, printed, _ = cli("eval", **options, reward="dapo", out=out)
    assert (status, json.loads(printed)) == (0, json.loads((out / "scores.json").read_text()))
    groups, generated = (
        lines_of(out / "replies.jsonl"),
        cli("generate", **options, temperature=0)[1],
    )
    responses = [json.loads(line)["response"] for line in generated.split("\n")[:-1]]
    assert [group["replies"][0]["response"] for group in groups] == responses
    assert groups[0]["replies"][0]["numbers"] == {"score": -1, "acc": 0}

    before = snapshot(out)
    assert "already exists" in cli("eval", **options, reward="exact", out=out)[2]
    assert "cannot write" in cli("eval", **options, reward="exact", out=job["data"] / "x")[2]
    assert snapshot(out) == before
    assert cli("eval", **options, out=tmp_path / "loss")[0] == 0
    assert "loss" in json.loads((tmp_path / "loss/scores.json").read_text())


def test_the_best_checkpoint_outlives_pruning_and_resuming(chosen, cli, tmp_path, capsys):
    run = chosen["out"]
    inphase.train(**chosen | {"steps": 4}, reward=Scripted([0.9, 0.2, 0.5, 0.5, 0.1]))
    assert (best_of(run), saved(run)) == (["step-000002"], ["step-000004"])
    assert "0.5000, is in" in (errors := capsys.readouterr().err)
    assert "the starting model's was better, at 0.9000" in errors

    assert cli("export", run / "best", out=tmp_path / "exported")[0] == 0
    short = chosen | {"out": tmp_path / "short", "keep_best": None}
    inphase.train(**short, reward=Scripted([0] * 3))
    assert weights(tmp_path / "exported") == weights(tmp_path / "short/model")
    assert "checkpoint of step 2" in (tmp_path / "exported/README.md").read_text()

    inphase.train(**chosen | {"steps": 5}, reward=Scripted([0.4]))
    assert best_of(run) == ["step-000002"]
    inphase.train(**chosen | {"steps": 6}, reward=Scripted([0.6]))
    assert best_of(run) == ["step-000006"]

    shutil.rmtree(run / "best")  # as after a crash between the saving and the keeping
    inphase.train(**chosen | {"steps": 7}, reward=Scripted([0.3]))
    assert best_of(run) == ["step-000006"]
    other = {"steps": 8, "keep_best": "eval/held-reward/negated"}
    inphase.train(**chosen | other, reward=Scripted([0.8]))
    assert best_of(run) == ["step-000007"]
    assert (run / "best-earlier-1/step-000006/weights.safetensors").exists()


def test_the_best_loss_is_the_lowest(sft, sums):
    steps = inphase.train(**sft | {"steps": 3}, eval_data=sums, eval_every=1, keep_best="sums")
    losses = [step["eval/sums-loss"] for step in steps]
    assert best_of(sft["out"]) == [f"step-{losses.index(min(losses)) + 1:06}"] != ["step-000001"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keep_best": "other"}, "names no held-out set; there are: held"),
        ({"keep_best": "held-reward/negatd"}, "did you mean eval/held-reward/negated"),
        ({"eval_every": 0}, "needs --eval-every"),
    ],
)
def test_a_score_that_there_is_not_is_refused_before_training(chosen, change, message):
    with pytest.raises(inphase.InputError, match=message):
        inphase.train(**chosen | change, reward=Scripted([0]))
    assert not (chosen["out"] / "metrics.jsonl").exists()


def test_the_log_of_prompts_has_dropped_groups_and_forgets_steps_that_are_run_again(job):
    job |= {"reward": lambda x: x.label > 1 and x.index % 2, "dynamic_filter": "nonzero-std"}
    job |= {"save_every": 1, "keep_checkpoints": 0, "save_groups": 1}
    steps = inphase.train(**job | {"steps": 3})
    log, history = job["out"] / "prompts/rank-00000.jsonl", PromptHistory(job["out"])
    whole = lines_of(log)
    dropped = sum(step.get("rollout/dynamic_filter/drop_zero_std_0.0", 0) for step in steps)
    assert 0 < dropped <= sum(line["dropped"] for line in whole)
    assert {kind: x["count"] for kind, x in history.read().items()} == {
        "never": 3,
        "sometimes": 7,
        "always": 0,
    }
    for name in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(job["out"] / name)
    inphase.train(**job)
    assert lines_of(log) == [line for line in whole if line["step"] <= 2]
    assert history.read() == PromptHistory(job["out"]).read()


class Asking:
    def __init__(self, sample):
        self.sample, self.turns = sample, 0
        self.tools = [{"type": "function", "function": {"name": "lookup", "parameters": {}}}]

    async def first_prompt(self):
        return [{"role": "user", "content": f"Guess {self.sample.index}."}]

    def step(self, message):
        self.turns += 1
        return "Again." if self.turns < 3 else None

    def reward(self):
        return float("nan") if self.sample.index == 1 else self.sample.index % 2


def test_an_episodes_log_is_what_the_model_saw(job, sums, make_model):
    job["model"], seen = make_model(template=published_template("qwen2_5")), []
    options = {"steps": 1, "group_size": 2, "batch_size": 1, "max_reward_failures": 0.9}
    options |= {"environment": Asking, "sample_hook": lambda args, groups: seen.extend(groups[0])}
    inphase.train(**job | options, eval_data=sums)
    decode = inphase.Trainer(job["model"], device="cpu").tokenizer.decode
    replies = read_replies(job["out"], 1)[0]["replies"]
    assert replies[-1]["trained_tokens"] == 0  # its reward has failed
    for reply, sample in zip(replies, seen, strict=True):
        turns = reply["transcript"]
        assert f"Guess {reply['episode']}." in turns[0]["text"] and "lookup" in turns[0]["text"]
        assert sample.prompt[0]["content"] == f"Guess {reply['episode']}."
        assert "".join(turn["text"] for turn in turns) == decode(sample.tokens)
    for episode in (0, 1):
        own = [turn for x in replies if x["episode"] == episode for turn in x["transcript"]]
        assert sum(turn["sampled"] for turn in own) == 3
    held_out = lines_of(job["out"] / "held-out/step-000001.jsonl")
    assert "Again." in json.dumps(held_out[0]["replies"][-1]["transcript"])


@pytest.mark.parametrize("own", ["", 3, [], ["text"]])
def test_a_first_prompt_must_be_text_or_messages(job, own):
    environment = type("Odd", (Asking,), {"first_prompt": own})
    with pytest.raises(inphase.InputError, match="`first_prompt` must give a text or messages"):
        inphase.train(**job, environment=environment)


def test_the_model_cards_recipe_trains_the_same_model(cli, job, serve, tmp_path, monkeypatch):
    (tmp_path / "grade.py").write_text("def even(sample): return sample.tokens[-1] % 2")
    reward = {"even": {"reward": f"{tmp_path}/grade.py:even", "weight": 2}}
    options = {"system_prompt": "```\n# Not a heading", "kl_loss_coef": 0.1, "seed": 3}
    options |= {"eval_sets": {"s": {"data": str(job["data"]), "metadata": {"key": "s3cr3t"}}}}
    inphase.train(**job | options, reward=reward, hook_args={"key": "s3cr3t"})
    card = ModelCard.load(job["out"] / "model/README.md")
    assert (card.data.tags, card.data.library_name) == (["inphase"], "transformers")
    assert "s3cr3t" not in card.content and str(tmp_path.parent) not in card.content
    recipe = card.text.split("````")[1].removeprefix("yaml")
    assert "top_p" not in yaml.safe_load(recipe)

    monkeypatch.chdir(tmp_path)
    shutil.copytree(job["model"], "model")
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert cli("train", "recipe.yaml", out="again", device="cpu")[0] == 0
    assert weights(tmp_path / "again/model") == weights(job["out"] / "model")

    url = serve(lambda request: (200, 1))
    inphase.train(**job | {"out": "served"}, reward=url)
    assert "reward: URL\n" in (tmp_path / "served/model/README.md").read_text()


def test_each_export_gets_a_card_and_an_edited_one_is_left_alone(sft, tmp_path):
    sft |= {"lora_rank": 2, "save_every": 1, "save_hf": str(tmp_path / "hf/{rollout_id}")}
    inphase.train(**sft)
    model, adapter = (sft["out"] / name / "README.md" for name in ("model", "adapter"))
    assert ModelCard.load(adapter).data.library_name == "peft"
    assert "of step 1." in (tmp_path / "hf/0/README.md").read_text()
    adapter.write_text(edited := adapter.read_text().replace("## Recipe", "## My recipe"))
    inphase.train(**sft | {"steps": 3})
    assert ("of step 3." in model.read_text(), adapter.read_text()) == (True, edited)

    inphase.Trainer(sft["model"], device="cpu", lr=0.5).export(tmp_path / "own")
    assert "lr: 0.5" in (tmp_path / "own/README.md").read_text()
