import json
import re

import pytest
from edge_support import ROOT, run_python
from transformers import AutoModelForCausalLM, AutoTokenizer

DEMO = ROOT / "examples" / "demo.py"


def test_the_demo_learns_and_transformers_agrees(tmp_path):
    out = tmp_path / "demo"
    out.mkdir()
    for left_by_an_earlier_demo in (".demo", "grpo"):
        (out / left_by_an_earlier_demo).touch()
    result = run_python(DEMO, "--out", out, timeout=600)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"accuracy \w+ GRPO: +([\d.]+)%", result.stdout))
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


def test_the_demo_deletes_nothing_of_the_users(tmp_path):
    (tmp_path / "thesis.txt").touch()
    result = run_python(DEMO, "--out", tmp_path)
    assert (result.returncode, "choose another --out" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
