"""Runs that earlier releases stored open, export and resume to the weights that those reached.

stored_runs/make_run.py wrote each folder, with the release that had that format.
"""

import runpy
import shutil
from pathlib import Path

import inphase
import pytest
import torch
from edge_support import read_metrics
from inphase import _engine
from safetensors.torch import load_file


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("stored_runs") / "version_1", tmp_path / "v1")
    monkeypatch.chdir(folder)
    return folder


def assert_reaches(folder, step, tolerance):
    actual, expected = (
        load_file(f"{folder}/model.safetensors"),
        load_file(f"step-{step}.safetensors"),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_version_1_exports(stored, cli):
    assert cli("export", "run", model="model", out="exported")[0] == 0
    assert_reaches("exported", 2, tolerance=0)


def test_version_1_resumes_with_its_critic_and_waiting_groups(stored):
    old = stored / "run/checkpoints/step-000002"
    assert {"buffer.bin", "critic.json"} <= {path.name for path in old.iterdir()}
    reward = runpy.run_path("reward.py")["reward"]  # as a file, it would start a worker process
    steps = inphase.train("recipe.yaml", out="run", reward=reward, save_every=1, keep_checkpoints=1)
    assert [entry["step"] for entry in read_metrics(stored / "run")] == [1, 2, 3, 4]
    # A step moves a weight by about 1e-2. Another processor rounds otherwise.
    assert_reaches("run/model", 4, tolerance=2e-5)
    assert old.exists()  # it does not tell the engine how many were to be kept
    assert inphase.train("recipe.yaml", out="run", reward=reward) == steps


def test_a_cut_checkpoint_of_version_1_is_found(stored):
    weights = stored / "run/checkpoints/step-000002/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(inphase.InputError, match="is cut short"):
        inphase.train("recipe.yaml", out="run")
    assert _engine.latest_checkpoint("run").step == 2
