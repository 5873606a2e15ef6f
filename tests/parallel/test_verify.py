"""`inphase verify` passes the engine as it is, and finds the faults that other trainers shipped."""

import json
import os

import pytest
from engine_models import SPARSE, write_folder
from inphase import cli
from inphase.cli.bench import SHAPES

# Python runs this in every process that finds it on its path.
PLANT = """
import os

if "LOCAL_RANK" in os.environ:
    from inphase import _engine, _testing

    Mesh, Run = _engine.Mesh, _engine.Run

    def make_mesh(layout, rank, groups):
        mesh = Mesh(layout, rank, groups)
        if FAULT in ("slice", "leak"):
            _testing.break_cp(mesh, groups["cp"], FAULT)
        return mesh

    def make_run(*arguments):
        run = Run(*arguments)
        if FAULT == "unsummed":
            _testing.forget_tp_sum(run.model, "linear_attn.norm.weight")
        return run

    _engine.Mesh, _engine.Run = make_mesh, make_run
"""


@pytest.fixture
def large_model(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": SHAPES["qwen3.5-4b"]}
    return write_folder(tmp_path / "model", json.loads(json.dumps(config)))


@pytest.mark.slow
def test_a_large_model_is_shrunk_and_passes(large_model, capsys):
    layout = ["--tp=2", "--sp", "--cp=2", "--fsdp"]
    assert cli.main(["verify", "--model", large_model, *layout]) == 0
    assert "All 55 tensors agree within 0.0001." in capsys.readouterr().out


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.slow
def test_a_model_with_experts_is_shrunk_and_passes(jobs, name, capsys):
    assert cli.main(["verify", "--model", jobs.model(name), "--ep=2"]) == 0
    assert "agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "layout", "cause"),
    [
        ("deepseek-v4", "--tp=4", "2 groups of attention heads (o_groups)"),
        ("qwen3-moe", "--ep=3", "does not divide the model's 8 experts"),
        ("hybrid", "--ep=2", "--ep needs a model with experts"),
    ],
)
def test_an_axis_that_a_family_cannot_take_says_why(jobs, model, layout, cause, capsys):
    assert cli.main(["verify", "--model", jobs.model(model), layout]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_passes_as_it_is_with_an_adapter(jobs, capsys):
    flags = ["--no-shrink", "--pp=2", "--lora-rank=2"]
    assert cli.main(["verify", "--model", jobs.model("hybrid"), *flags]) == 0
    assert "agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "layout", "named"),
    [
        ("slice", "--cp=2", "step 1, gradient of "),
        ("unsummed", "--tp=2", "linear_attn.norm.weight: off by"),
        ("leak", "--cp=3", "step 1, gradient of "),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_is_found(large_model, fault, layout, named, tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(f"FAULT = {fault!r}\n{PLANT}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert cli.main(["verify", "--model", large_model, layout]) == 1
    out, err = capsys.readouterr()
    assert "the layout differs from one device" in err
    first = next(line for line in out.splitlines() if "times the norm" in line)
    assert named in first


def test_a_layout_that_the_large_model_cannot_take_is_refused(large_model, capsys):
    assert cli.main(["verify", "--model", large_model, "--tp=3"]) == 2
    assert "--tp 3 does not divide" in capsys.readouterr().err
