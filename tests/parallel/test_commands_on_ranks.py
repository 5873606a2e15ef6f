"""`eval` and `generate` print on several ranks what they print on one, and `bench` scales."""

import json

import pytest
from edge_support import write_rows
from inphase import cli
from parallel_checks import TOLERANCE, parse_layout
from parallel_tasks import command

REWARD = """
def parity(sample):
    return sum(sample.tokens[-sample.response_length :]) % 7 / 2
"""
SAMPLING = ["--temperature=0.9", "--max-new-tokens=6", "--stop-token-ids=0,9,18,27,36"]


def on_ranks(crews, layout, words):
    """What the first rank prints. The others must be silent."""
    ranks, flags = parse_layout(layout)
    words = [*words, *(f"--{name}" if x is True else f"--{name}={x}" for name, x in flags.items())]
    (status, out), *others = crews[ranks].run(command, words=words)
    assert (status, others) == (0, [(0, "")] * (ranks - 1))
    return out


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        ("tp2", "hybrid lora"),
        pytest.param(
            "dp2+fsdp", "hybrid", marks=[pytest.mark.nccl, pytest.mark.xdist_group("commands")]
        ),
        ("cp2", "hybrid"),
        ("dp2+ep2", "qwen3.5-moe"),
        ("tp2+sp+pp2", "hybrid-untied"),
        ("dp4", "hybrid"),  # one rank has no prompt
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_eval_and_generate_print_what_one_rank_does(jobs, crews, layout, model, tmp_path):
    (tmp_path / "grade.py").write_text(REWARD)
    rows = [{"input_ids": [n % 97 for n in range(length)]} for length in (3, 70, 20)]
    options = jobs.options(model)
    shared = [f"--{name}={options[name]}" for name in ("model", "device", "dtype")]
    shared += [f"--adapter={options['adapter']}"] if "adapter" in options else []
    shared += ["--data", write_rows(tmp_path / "rows.jsonl", rows)]

    reward = [*SAMPLING, "--samples=3", f"--reward={tmp_path}/grade.py:parity"]
    for words in (["eval", *shared], ["eval", *shared, *reward]):
        expected = json.loads(command(words)[1])
        assert json.loads(on_ranks(crews, layout, words)) == pytest.approx(expected, rel=TOLERANCE)
    words = ["generate", *shared, *SAMPLING]
    replies = on_ranks(crews, layout, words)
    assert replies == command(words)[1]
    assert len(replies.splitlines()) == 3


def test_a_layout_without_its_ranks_is_refused(jobs, capsys):
    assert (
        cli.main(["eval", f"--model={jobs.model('hybrid')}", f"--data={jobs.data}", "--tp=2"]) == 2
    )
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "words", "tokens", "used"),
    [
        pytest.param(
            *("dp2+fsdp", ["train", "--length=30"], 4 * 30, "replicas/reduce-scatter"),
            marks=[pytest.mark.nccl, pytest.mark.xdist_group("commands")],
        ),
        pytest.param(
            *("pp2", ["rl", "--length=3", "--shortest=3", "--prompt-length=5"], 4 * 24, "pp/send"),
            marks=[pytest.mark.nccl, pytest.mark.xdist_group("commands")],
        ),
        ("cp2", ["decode", "--length=80"], 4, "cp/all-to-all"),
        ("tp2", ["decode", "--length=90"], 4, "tp/all-reduce"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_bench_compares_with_one_rank_and_times_collectives(
    jobs, crews, layout, words, tokens, used
):
    sizes = ["--batch-size=4", "--steps=1", "--message-mib=1", f"--device={jobs.device}"]
    out = on_ranks(crews, layout, ["bench", *words, f"--model={jobs.model('wide')}", *sizes])
    print(out)
    figures = json.loads(out)
    seconds = figures.get("step_time") or figures["step_ms"] / 1000
    assert figures["tokens_per_s"] * seconds == pytest.approx(tokens, rel=0.01)
    ideal = 2 * figures["one_rank_tokens_per_s"]
    assert figures["scaling"] == pytest.approx(figures["tokens_per_s"] / ideal, rel=0.01)
    assert figures[f"bus_gb_per_s/{used}"] > 0
    assert figures["ranks"].startswith("2 ranks on ")
