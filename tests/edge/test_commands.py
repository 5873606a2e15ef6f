import json
import os
import pty
import shutil
from contextlib import suppress

import inphase
import pytest
from edge_support import (
    CONFIG,
    ROOT,
    flags,
    needs_math_verify,
    read_metrics,
    snapshot,
    start_python,
    write_rows,
)
from inphase.cli import main
from safetensors import safe_open


def weights(folder):
    (path,) = folder.glob("*.safetensors")
    return path.read_bytes()


@pytest.mark.parametrize("command", ["train", "eval", "generate", "export", "report", "bench"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: inphase {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batchsize", "2"], "unknown option --batchsize; did you mean --batch-size?"),
        (["--tp", "2"], "--tp 2 needs 2 ranks"),
        (["--lr"], "expected one argument"),
        (["--lr", "fast"], "--lr must be a number, got 'fast'"),
        (["missing.yaml"], "cannot read missing.yaml: No such file"),
        (["--data", "missing.jsonl"], "cannot read missing.jsonl: No such file"),
        (["--data", "broken"], "broken holds a model, not rows of data"),
        (["--data", "*.csv"], "no file matches *.csv"),
        (["--data", "bad.jsonl@[1]"], "is written PATH@[START:STOP]"),
        (["--eval-data", "bad.jsonl"], 'bad.jsonl:1: "prompt" is missing'),
        (["--model", "./missing"], "./missing does not exist"),
        (["--model", "broken/missing"], "broken/missing does not exist"),
        (["--model", "."], "config.json"),
        (["--model", "broken"], "safetensors"),
        (["--model", "unknown"], "mamba"),
        (["--out", "bad.jsonl"], "is a file"),
        (["--out", "bad.jsonl/run"], "Not a directory"),
        (["--max-length", "5000"], "more than the model's 4096 positions"),
        (["--stop-token-ids", "1,999"], "--stop-token-ids has 999"),
        (["--system-prompt", "Hi", "--no-apply-chat-template"], "needs a chat template"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["--reward", "missing.py:f"], "cannot read missing.py"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    words, message, cli, job, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "bad.jsonl", [{"body": "a"}])
    (cut,) = shutil.copytree(job["model"], tmp_path / "broken").glob("*.safetensors")
    cut.write_bytes(cut.read_bytes()[:-100])
    (tmp_path / "unknown").mkdir()
    (tmp_path / "unknown/config.json").write_text(json.dumps(CONFIG | {"model_type": "mamba"}))
    before = snapshot(tmp_path)
    usual = flags(**job | {"out": "a/b/run"}, reward="exact")
    status, out, err = cli("train", *(x for x in usual if x.split("=")[0] not in words), *words)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert err.startswith("inphase: error: ")
    assert message in err
    assert snapshot(tmp_path) == before


def test_an_unknown_command_suggests_the_nearest(cli):
    assert cli("trian") == (2, "", "inphase: error: unknown command trian; did you mean train?\n")


def test_a_recipe_trains_and_eval_agrees_with_its_metrics(cli, job, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("algorithm: sft\ndata: sums.jsonl\neval_data: sums.jsonl\neval_every: 2")
    out = job["out"]
    status, _, err = cli("train", recipe, model=job["model"], out=out, steps=5, device="cpu")
    assert status == 0, err
    assert "step 5/5  loss " in err
    assert "tokens/s  0:00:00 left" in err
    assert "\x1b" not in err
    steps = read_metrics(out)
    assert [entry["step"] for entry in steps if "eval/sums-loss" in entry] == [2, 4, 5]
    expected = {job["model"]: steps[0]["eval/before/sums-loss"]}
    expected[out / "model"] = steps[-1]["eval/sums-loss"]
    assert expected[out / "model"] < expected[job["model"]]
    for model, loss in expected.items():
        printed = cli("eval", model=model, data=job["data"], device="cpu")[1]
        assert json.loads(printed) == {"rows": 10, "loss": pytest.approx(loss, rel=1e-6)}


def test_eval_scores_the_replies_that_generate_prints(cli, job, tmp_path):
    shared = {"model": job["model"], "device": "cpu", "max_new_tokens": 6, "temperature": 1}
    lines = cli("generate", data=job["data"], **shared)[1].splitlines()
    replies = [json.loads(line) for line in lines]
    assert [reply["prompt"] for reply in replies[:2]] == ["0+0=", "0+1="]
    assert cli("generate", prompt="0+0=", **shared)[1] == replies[0]["response"] + "\n"
    rows = [{"prompt": r["prompt"], "label": r["response"]} for r in replies]
    for row in rows[:3]:
        row["label"] = "something else"
    printed = cli("eval", data=write_rows(tmp_path / "own", rows), reward="exact", **shared)[1]
    assert json.loads(printed)["reward"] == pytest.approx(0.7)


def test_export_gives_the_model_of_a_run_or_a_checkpoint(cli, job, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template)
    job |= {"algorithm": "sft", "save_every": 1, "chat_template": tmp_path / "t.jinja"}
    inphase.train(**job)
    inphase.train(**job | {"steps": 1, "out": tmp_path / "short"})
    first = min((job["out"] / "checkpoints").iterdir())
    for source, run in [(job["out"], job["out"]), (first, tmp_path / "short")]:
        out = tmp_path / f"from-{source.name}"
        assert cli("export", source, out=out)[0] == 0
        assert weights(out) == weights(run / "model")
        for folder in (out, run / "model"):
            assert (folder / "chat_template.jinja").read_text() == template
    assert cli("export", first, out=tmp_path / "half", dtype="bfloat16")[0] == 0
    with safe_open(next((tmp_path / "half").glob("*.safetensors")), "pt") as file:
        assert file.get_slice(file.keys()[0]).get_dtype() == "BF16"


def test_export_refuses_what_would_go_wrong(cli, job, make_model, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "start")
    inphase.train(**job | {"model": model}, algorithm="sft")
    moved, new = model.rename(tmp_path / "moved"), tmp_path / "new"
    assert "already exists" in cli("export", job["out"], out=moved)[2]
    assert "--model says where" in cli("export", job["out"], out=new)[2]
    assert "differs" in cli("export", job["out"], out=new, model=make_model(seed=1))[2]
    assert cli("export", moved, out=new)[0] == 2
    assert "is a run, not a model" in cli("generate", model=job["out"], prompt="a")[2]
    assert not new.exists()
    assert cli("export", job["out"], out=new, model=moved)[0] == 0


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_text_is_not_markup(job, tmp_path):
    source = "def f(sample):\n    print('[/bold] :smile:')\n    return sample.tokens[-1]\n"
    (tmp_path / "r.py").write_text(source)
    reader, terminal = pty.openpty()
    command = ["-m", "inphase", "train", *flags(**job, reward=f"{tmp_path / 'r.py'}:f")]
    shown = b""
    with start_python(*command, stdout=terminal, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        with suppress(OSError):  # how a terminal reports that its program has ended
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0, shown
    for part in ("━", "step 2/2  reward ", "tokens/s", "[/bold] :smile:"):
        assert part in shown.decode()


@needs_math_verify
def test_the_gsm8k_recipe_runs_on_gsm8k(cli, public_sets, model_dir, tmp_path):
    held_out = tmp_path / "test.jsonl"
    held_out.write_text("\n".join((public_sets / "gsm8k_test.jsonl").read_text().split("\n")[:4]))
    files = {"data": public_sets / "gsm8k_train_2000.jsonl", "eval_data": held_out}
    small = {"steps": 1, "batch_size": 2, "max_new_tokens": 4, "device": "cpu"}
    recipe = ROOT / "recipes/gsm8k-qwen3.5.yaml"
    status, _, err = cli("train", recipe, model=model_dir, out=tmp_path / "run", **files, **small)
    assert status == 0, err
    assert "grpo on 2,000 rows" in err
    assert "eval/test" in read_metrics(tmp_path / "run")[0]


@pytest.mark.parametrize("name", ["dapo", "gspo", "ppo", "distill", "lora"])
def test_each_algorithms_recipe_trains(cli, name, job, model_dir):
    teacher = {"teacher": model_dir} if name == "distill" else {}
    reward = f"{ROOT}/tests/edge/edge_support.py:parity"
    status, _, errors = cli("train", ROOT / f"recipes/{name}.yaml", **job, **teacher, reward=reward)
    assert status == 0, errors
    assert "without effect" not in errors
    assert read_metrics(job["out"])[-1]["train/grad_norm"] > 0


def test_a_later_value_of_a_plain_flag_overrides_and_says_so(cli, job):
    status, _, errors = cli("train", "--steps=5", algorithm="sft", **job)
    assert status == 0 and "--steps is given twice" in errors and "for 2 steps" in errors
