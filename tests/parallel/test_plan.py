"""What `inphase plan` predicts, against the ranks' own counters."""

import time

import pytest
from edge_support import write_rows
from engine_models import SPARSE, write_folder
from inphase import _engine, _testing, cli
from inphase.cli.bench import SHAPES
from inphase.config.options import LayoutOptions
from inphase.config.plan_options import plan_options
from inphase.distributed.layouts import Layout, least_ranks
from parallel_checks import parse_layout
from parallel_ranks import train

PREFIX = "perf/sent_bytes/"


def count_bytes(jobs, layout, rows, microbatches, folder, model="hybrid", recompute="none"):
    """Each microbatch is one sequence, with `rows` rows on each rank of CP."""
    ranks, flags = parse_layout(layout)
    cp = flags.get("cp", 1)
    dp = ranks // (flags.get("tp", 1) * cp * flags.get("pp", 1))
    data = [{"input_ids": [n % 101 for n in range(rows * cp + 1)]}] * (dp * microbatches)
    options = {
        "data": write_rows(folder / f"{rows}.jsonl", data),
        "out": folder / f"run-{rows}",
        "batch_size": len(data),
        "microbatch_tokens": rows,
        "recompute": recompute,
        "steps": 1,
    }
    (step,) = train(ranks, jobs.options(model) | flags | options)
    counted = {name.removeprefix(PREFIX): x for name, x in step.items() if name.startswith(PREFIX)}
    return counted, Layout(dp, **flags)


def predict_bytes(model, layout, rows, microbatches, recompute):
    """The most that any stage sends for each purpose."""
    options = plan_options(None, {"model": model, "gpus": layout.ranks, "device": "cpu"})
    stages = _engine.plan_stages(
        model, layout.for_engine(), options, "policy", False, rows, microbatches
    )
    sent = [each.sent_bytes if recompute == "none" else each.most_sent_bytes for each in stages]
    return {name: max(each.get(name, 0) for each in sent) for one in sent for name in one}


def test_the_delta_nets_traffic_does_not_grow_with_the_length(jobs, tmp_path):
    short, long = (count_bytes(jobs, "cp2", rows, 1, tmp_path)[0] for rows in (24, 240))
    assert long["cp_delta_net"] == short["cp_delta_net"] > 0
    assert long["cp_attention"] == 10 * short["cp_attention"]


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("layout", ["dp2", "dp2+fsdp", "tp4", "cp3+fsdp+pp2", "tp2+sp+cp2+pp3"])
@pytest.mark.mostly_slow(quick=1)
def test_predicted_bytes_are_the_counted_ones(jobs, layout, recompute, tmp_path):
    counted, parsed = count_bytes(jobs, layout, 41, 3, tmp_path, recompute=recompute)
    predicted = predict_bytes(jobs.model("hybrid"), parsed, 41, 3, recompute)
    assert predicted == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("deepseek-v3.2", "dp2+cp2+pp2+ep2"),
        ("deepseek-v4", "dp2+cp2+pp2+ep2"),
        ("qwen3-moe", "dp2+tp2+sp+ep4"),
        ("qwen4", "tp2+sp+cp2+ep4"),
        ("minimax-m2", "dp2+tp2+sp+ep4"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_predicted_bytes_with_experts(jobs, model, layout, recompute, tmp_path):
    counted, parsed = count_bytes(jobs, layout, 70, 2, tmp_path, model, recompute)
    predicted = predict_bytes(jobs.model(model), parsed, 70, 2, recompute)
    assert predicted.pop("ep") == pytest.approx(counted.pop("ep"), rel=0.25)  # routing is uneven
    assert predicted == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize(
    ("tp", "ep", "least", "holders"),
    [(4, 8, 8, 8), (2, 8, 8, 8), (1, 8, 8, 8), (2, 4, 4, 4), (4, 4, 4, 4), (4, 2, 4, 4)],
)
def test_experts_fold_over_the_ranks_of_tp(jobs, tp, ep, least, holders):
    switches = {"sp": False, "fsdp": False, "overlap_grad_reduce": False}
    options = LayoutOptions(
        tp=tp, ep=ep, cp=1, pp=1, sampler_tp=None, collective_timeout=1, **switches
    )
    model = jobs.model("qwen3-moe")
    assert least_ranks(options) == least
    layout = Layout.checked(options, 8, model).for_engine()
    shards = [_testing.written_shards(model, layout, rank) for rank in range(8)]
    groups = [layout.groups_of(rank) for rank in range(8)]
    assert {tp * len(each.get("ep", [0])) for each in groups} == {holders}

    config = SPARSE["qwen3-moe"]
    rows_each = config["num_experts"] * config["hidden_size"] // holders
    for rank, pieces in enumerate(shards):
        held = {row // rows_each for name, row, *_ in pieces if name.endswith("experts.down_proj")}
        assert held == {rank % holders}


@pytest.mark.slow
def test_a_large_model_on_many_gpus(tmp_path, capsys):
    """The sizes are those of Qwen3.5-397B-A17B."""
    sizes = {"num_hidden_layers": 60, "hidden_size": 4096, "num_attention_heads": 32}
    sizes |= {"linear_num_value_heads": 64, "num_experts": 512, "num_experts_per_tok": 10}
    sizes |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    folder = write_folder(tmp_path / "model", SHAPES["qwen3.5-35b-4-layers"] | sizes)
    assert _engine.inspect_model(folder, True).parameter_count == pytest.approx(397e9, rel=0.01)
    started = time.process_time()
    assert cli.main(["plan", "--model", folder, "--gpus=1024", "--step-tokens=8000000"]) == 0
    assert time.process_time() - started < 30
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.startswith("layout")
    assert any("--ep" in row for row in rows)
    assert all(float(row.split()[-5]) < 79 for row in rows)

    assert cli.main(["plan", "--model", folder, "--gpus=8"]) == 2
    assert "no layout fits 8 GPUs" in capsys.readouterr().err
