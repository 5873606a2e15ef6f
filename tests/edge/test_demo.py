import json
import re
import runpy
import signal
import time

import pytest
from edge_support import ROOT, run_python, start_python, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

DEMO = "-m", "inphase", "demo"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("checkout") / "runs/demo"
    out.mkdir(parents=True)
    (out / ".demo").write_text("grpo\n")  # as an earlier demo left it
    (out / "grpo").touch()
    result = run_python(*DEMO, "--out", out, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith(f" {out / 'report.html'}\n") and (out / "report.html").exists()
    return out, *map(float, re.findall(r"accuracy \w+ GRPO: +([\d.]+)%", result.stdout))


def test_a_users_file_in_the_demos_folder_is_not_deleted(cli, tmp_path):
    (tmp_path / ".demo").write_text("grpo\n")
    for name in ("grpo", "mine"):
        (tmp_path / name).mkdir()
    status, _, errors = cli("demo", out=tmp_path)
    assert status == 2 and "holds mine" in errors
    assert (tmp_path / "grpo").exists() and (tmp_path / "mine").exists()


def interrupted(out, stage, *flags):
    """What the demo says if it is stopped soon after a new step of that stage."""
    log = out / stage / "metrics.jsonl"

    def size():
        return log.stat().st_size if log.exists() else 0

    before = size()
    with start_python(*DEMO, "--out", out, *flags) as process:
        while process.poll() is None and size() in (0, before):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130, errors
    return errors


@pytest.mark.slow
def test_an_interrupted_demo_resumes_to_the_same_model(demo, tmp_path):
    out, promise = tmp_path / "demo", r"step (\d+) is saved, and the same command resumes"
    interrupted(out, "sft", "--seed=1")
    first = interrupted(out, "sft")
    assert "resuming" not in first  # as the seed is another
    second = interrupted(out, "grpo")
    assert f"resuming after step {re.search(promise, first)[1]}\n" in second
    last = run_python(*DEMO, "--out", out, timeout=600)
    assert f"resuming after step {re.search(promise, second)[1]}\n" in last.stderr
    assert last.returncode == 0 and f"before GRPO: {demo[1]}%" in last.stdout
    assert weights(out / "grpo/model") == weights(demo[0] / "grpo/model")
    assert "had been trained before" not in interrupted(out, "sft")  # a finished one starts anew


@pytest.mark.slow
def test_its_model_takes_a_pattern_and_its_files_are_listed(demo, cli):
    out = demo[0]
    assert {"grpo", "report.html"} <= {*(out / ".demo").read_text().split()}
    status, printed, _ = cli("generate", model=out / "grpo/model", prompt="314159", regex="7[0-3]")
    assert status == 0 and re.search("7[0-3]", printed)


@pytest.mark.slow
def test_the_demo_learns_and_transformers_agrees(demo, tmp_path):
    out, before, after = demo
    assert after > max(before + 30, 80)

    model, report = AutoModelForCausalLM.from_pretrained(
        out / "grpo/model", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    tokenizer = AutoTokenizer.from_pretrained(out / "grpo/model")
    rows = [json.loads(line) for line in (out / "held_out.jsonl").read_text().splitlines()]
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    replies = tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], True)
    right = sum(reply == row["label"] for reply, row in zip(replies, rows, strict=True))
    assert 100 * right / len(rows) == pytest.approx(after, abs=0.5)

    plot = run_python(ROOT / "examples" / "plot_metrics.py", out / "grpo", tmp_path / "curve.svg")
    assert plot.returncode == 0, plot.stderr
    assert "held out" in (tmp_path / "curve.svg").read_text()


@pytest.mark.slow
def test_grpo_from_scratch_learns_its_task(demo, cli, tmp_path):
    out, before, _ = demo
    example = ROOT / "examples/grpo.py"
    assert len(example.read_text().splitlines()) < 60
    runpy.run_path(example)["main"](out / "sft/model", out / "practice.jsonl", tmp_path / "own")
    _, printed, _ = cli("eval", model=tmp_path / "own", data=out / "held_out.jsonl", reward="exact")
    assert 100 * json.loads(printed.splitlines()[-1])["reward"] > max(before + 30, 80)


@pytest.mark.slow
def test_so_does_the_notebook(demo, monkeypatch):
    (examples := demo[0].parents[1] / "examples").mkdir()
    monkeypatch.chdir(examples)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in json.loads((ROOT / "examples/grpo.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    (curve,) = names["plt"].gca().lines
    assert curve.get_ydata()[-5:].mean() > max(curve.get_ydata()[0] + 0.3, 0.7)


@pytest.mark.slow
def test_the_demo_deletes_nothing_of_the_users(tmp_path):
    (tmp_path / "thesis.txt").touch()
    result = run_python(*DEMO, "--out", tmp_path)
    assert (result.returncode, "choose another --out" in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
