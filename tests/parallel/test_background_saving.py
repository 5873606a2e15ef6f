"""A large checkpoint is written while training goes on, and holds its own step all the same."""

import json
import resource
import signal

import inphase
import pytest
import torch
from inphase import InputError, _engine
from inphase.training import hooks
from parallel_checks import read_whole
from parallel_ranks import train


@pytest.fixture
def options(jobs, tmp_path):
    """Its checkpoints take 150 MB."""
    config = {"model_type": "llama", "vocab_size": 272, "num_hidden_layers": 1}
    config |= {"hidden_size": 512, "intermediate_size": 8192, "num_attention_heads": 4}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    large = {"model": tmp_path / "model", "random_weights": True, "batch_size": 1, "exact": False}
    return jobs.options("wide") | large | {"eval_data": None, "device": "cpu", "lr": 1e-4}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_equals_the_last_checkpoint_of_a_shorter_run(options, tmp_path, ranks):
    options |= {"batch_size": ranks}
    train(ranks, options | {"out": tmp_path / "long", "steps": 3})
    train(ranks, options | {"out": tmp_path / "short", "steps": 1})
    assert len(_engine.checkpoint_folders(str(tmp_path / "long"))) == 3
    for stem in ("weights", "optimizer"):
        actual, expected = (read_whole(tmp_path / name, 1, stem) for name in ("long", "short"))
        assert all(torch.equal(actual[name], expected[name]) for name in expected)
    for later in _engine.checkpoint_folders(str(tmp_path / "long")):
        if not later.endswith("1"):
            (tmp_path / later).rename(tmp_path / later.rpartition("/")[2])
    assert len(train(ranks, options | {"out": tmp_path / "long", "steps": 2})) == 2


def test_the_next_step_begins_before_the_files_are_whole(options, tmp_path, monkeypatch):
    seen, read_rows = [], hooks.Hooks.rows

    def rows(self, indices):
        seen.append(len(_engine.checkpoint_folders(str(tmp_path / "run"))))
        return read_rows(self, indices)

    monkeypatch.setattr(hooks.Hooks, "rows", rows)
    inphase.train(**options | {"steps": 2}, out=tmp_path / "run")
    assert seen == [0, 0]
    assert len(_engine.checkpoint_folders(str(tmp_path / "run"))) == 2


def test_a_failed_write_stops_the_run_and_leaves_no_part(options, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, limits[1]))
    try:
        with pytest.raises(InputError, match="File too large"):
            inphase.train(**options | {"steps": 1000, "keep_checkpoints": 2}, out=tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list((tmp_path / "run" / "checkpoints").iterdir()) == []
