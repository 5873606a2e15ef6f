"""A large checkpoint is written while training goes on, and holds its own step all the same."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import inphase
import pytest
import torch
from inphase import InputError, _engine
from inphase.training import hooks
from parallel_checks import read_whole
from parallel_ranks import train


@pytest.fixture
def options(jobs, tmp_path, device):
    """Its checkpoints take 150 MB."""
    config = {"model_type": "llama", "vocab_size": 272, "num_hidden_layers": 1}
    config |= {"hidden_size": 512, "intermediate_size": 8192, "num_attention_heads": 4}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    large = {"model": tmp_path / "model", "random_weights": True, "batch_size": 1, "exact": False}
    if device == "cuda":  # where only `exact` makes two runs give the same bits
        large |= {"dtype": "bfloat16", "moment_dtype": "float32", "exact": True}
    return jobs.options("wide") | large | {"eval_data": None, "lr": 1e-4}


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (1, {}),
        pytest.param(1, {"optimizer": 1, "gradients": 1}, marks=pytest.mark.slow),
        pytest.param(2, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_equals_the_last_checkpoint_of_a_shorter_run(options, tmp_path, ranks, shares):
    options |= {"batch_size": ranks, "host_shares": shares, "adam_beta1": 0.9}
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


COUNT_CHECKPOINTS_AT_EACH_STEP = """
import json, sys
import inphase
from inphase.training.hooks import Hooks

options, read_rows = json.loads(sys.argv[1]), Hooks.rows

def rows(self, indices):
    print(len(inphase._engine.checkpoint_folders(options["out"])))
    return read_rows(self, indices)

Hooks.rows = rows
inphase.train(**options)
"""


@pytest.mark.slow
def test_a_host_without_room_for_a_copy_streams_the_same_checkpoint(options, tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("cannot make a mount namespace here")
    options |= {"steps": 2, "exact": True}
    (meminfo := tmp_path / "meminfo").write_text("MemAvailable: 200000 kB\n")
    on_a_full_host = ["sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', meminfo]
    given = json.dumps(options | {"out": tmp_path / "streamed"}, default=str)
    job = [sys.executable, "-c", COUNT_CHECKPOINTS_AT_EACH_STEP, given]
    result = subprocess.run([*isolated, *on_a_full_host, *job], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["0", "1"]  # the second step waited for the first one's files
    inphase.train(**options, out=tmp_path / "copied")
    for stem in ("weights", "optimizer"):
        actual, expected = (read_whole(tmp_path / name, 1, stem) for name in ("streamed", "copied"))
        assert all(torch.equal(actual[name], expected[name]) for name in expected)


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
