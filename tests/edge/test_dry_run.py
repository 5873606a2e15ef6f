import io
import json
import sys

import inphase
import pytest
from edge_support import (
    CONFIG,
    assistant,
    flags,
    snapshot,
    user,
    write_model_files,
    write_rows,
)
from inphase import _engine
from inphase.cli import main
from inphase.data import dataset as data
from inphase.training import dry_run, workload


@pytest.fixture
def dry(tmp_path, capsys, monkeypatch):
    """Runs on a folder without weights, and checks that nothing is loaded or written."""
    monkeypatch.delattr(_engine, "Run")
    monkeypatch.delattr(_engine, "Model")
    monkeypatch.chdir(tmp_path)
    write_model_files(tmp_path / "model")

    def run(rows, *words):
        write_rows(tmp_path / "rows", rows)
        before = snapshot(tmp_path)
        status = main(["train", "--dry-run", "--model=model", "--data=rows", *words])
        out, err = capsys.readouterr()
        assert (status, snapshot(tmp_path)) == (0, before), err
        return out, err

    return run


def figures(out, name):
    (line,) = (line for line in out.splitlines() if line.startswith(name))
    return [float(word.replace(",", "")) for word in line.removeprefix(name).split()]


def test_sft_marks_the_trained_tokens(dry):
    chat = [user("[/b] \x1b[2J"), assistant("é1"), user("Q"), assistant("A")]
    out, err = dry([{"messages": chat}], "--algorithm=sft", "--out=run", "--device=cuda")
    assert (
        "<|im_start|>user\n[/b] \\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦é1<|im_end|>⟧\n"
        "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧\n"
    ) in out
    assert figures(out, "trained") == [6] * 5
    assert "1 row of OpenAI messages" in err
    assert "bfloat16 on cuda" in err


def test_grpo_shows_the_prompt_and_the_label(dry):
    out, _ = dry([{"question": "Q", "answer": 7}], "--reward=exact", "--max-new-tokens=9")
    assert "<|im_start|>assistant\n⟦a sampled reply of up to 9 tokens⟧\n\nLabel: 7\n" in out


def test_lengths_are_those_of_the_rows_that_are_kept(dry):
    rows = [{"input_ids": [9] * length} for length in range(2, 110)]
    out, err = dry(rows, "--algorithm=sft", "--max-length=101")
    assert "left out 8 of 108 rows" in err
    assert "over all 100 rows" in out
    assert figures(out, "row ") == [2, 51, 51.5, 96, 101]


def test_a_large_set_is_sampled_and_says_so(dry, monkeypatch):
    for module in (data, workload):
        monkeypatch.setattr(module, "MOST_ENCODED_AT_ONCE", 20)
    monkeypatch.setattr(dry_run, "_SAMPLED_ROWS", 10)
    out, _ = dry([{"input_ids": [9] * length} for length in range(2, 102)], "--algorithm=sft")
    assert "over 10 evenly spaced rows of the 100" in out
    assert figures(out, "row ") == [2, 42, 47, 92, 92]


def test_the_memory_follows_the_model_and_the_options(dry, tmp_path):
    wide = {"hidden_size": 4096, "intermediate_size": 16384, "num_key_value_heads": 2}
    config = CONFIG | wide | {"linear_num_key_heads": 2}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    parameters = _engine.inspect_model("model", True).parameter_count

    def state(*words):
        out, _ = dry([{"prompt": "Q", "label": 1}], "--reward=exact", *words)
        (held,) = figures(out, "weights, gradients and AdamW's state")
        held += figures(out, "the KL's reference")[0] if "the KL's reference" in out else 0
        (least,) = figures(out, "peak, with every block recomputed")
        assert held < least <= figures(out, "peak, with all activations kept")[0]
        return held * 2**30 / parameters

    # A float32 weight, its gradient and two moments; then a frozen copy, a split, an adapter.
    assert state("--dtype=float32") == pytest.approx(16, rel=0.01)
    assert state("--dtype=float32", "--kl-loss-coef=0.1") == pytest.approx(20, rel=0.01)
    assert state("--dtype=float32", "--algorithm=rloo", "--kl-coef=0.1") == pytest.approx(20, 0.01)
    assert state("--dtype=float32", "--device=cuda", "--optimizer-on-host") == pytest.approx(
        8, 0.01
    )
    assert state("--dtype=float32", "--tp=2") == pytest.approx(8, rel=0.01)
    adapter = 8 * (6 * (4096 + 16384) + 9 * 4096) / parameters  # the MLPs' and the mixers' linears
    assert state("--dtype=float32", "--lora-rank=8") == pytest.approx(4 + 16 * adapter, rel=0.01)


def test_it_plans_for_the_ranks_that_experts_need_and_counts_the_critic(dry, tmp_path):
    experts = {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
    experts |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG | experts))
    out, err = dry([{"prompt": "Q", "label": 1}], "--reward=exact", "--ep=4", "--algorithm=ppo")
    assert "4 ranks: DP 4 with --ep 4" in err
    assert "the critic, between its updates" in out


def test_it_is_a_keyword_and_a_recipe_key_and_survives_an_ascii_locale(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    (tmp_path / "r.yaml").write_text("dry_run: true\nalgorithm: sft")
    assert inphase.train(**job, algorithm="sft", dry_run=True) == []
    assert main(["train", str(tmp_path / "r.yaml"), *flags(**job)]) == 0
    assert sys.stdout.buffer.getvalue().count(rb"\u27e60<|im_end|>\u27e7") == 2
    assert not job["out"].exists()


def test_the_reward_is_tried_on_the_label_and_on_an_empty_reply(dry):
    rows = [{"prompt": "2+2?", "label": 4}]
    out, _ = dry(rows, '--reward={"same": "exact", "said": {"reward": "dapo", "weight": 0.25}}')
    assert "  the label as the reply, '4': 0.75 (same 1, said -1, said/score -1, said/acc 0)" in out
    assert "  an empty reply: -0.25 (same 0," in out and "no more than nothing" not in out
    assert "The label earns no more than nothing" in dry(rows, "--reward=deepscaler")[0]
    out, _ = dry(rows, "--algorithm=sft", "--eval-data=rows", "--reward=exact")
    assert "The reward exact, for rows:1:\n  the label as the reply, '4': 1\n" in out


def test_a_reward_that_fails_in_the_trial_is_shown_with_its_line(dry, tmp_path):
    (tmp_path / "grade.py").write_text("def last(sample):\n    return int(sample.response[-1])\n")
    out, _ = dry([{"prompt": "2+2?", "label": 4}], "--reward=grade.py:last")
    assert "'4': 4\n  an empty reply: none, as it raised IndexError" in out
    assert "(at grade.py:2)" in out


def test_a_rewards_server_is_asked_once_for_each_reply(dry, serve):
    asked = []
    url = serve(lambda request: asked.append(request["response"]) or (503, b""))
    out, _ = dry([{"prompt": "2+2?"}], f"--reward={url}")
    assert asked == [""] and "an empty reply: none" in out
