import os
from pathlib import Path

import pytest
import torch
from edge_support import write_model_files, write_rows
from inphase import _engine


@pytest.fixture(autouse=True)
def one_thread():
    """The models here are so small that a second thread only waits for the first."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def make(seed=0, **files):
        folder = tmp_path_factory.mktemp("model")
        write_model_files(folder / "files", **files)
        _engine.Model(str(folder / "files"), "cpu", "float32", seed).export(str(folder / "model"))
        return folder / "model"

    return make


@pytest.fixture(scope="session")
def model_dir(make_model):
    return make_model()


@pytest.fixture
def sums(tmp_path):
    rows = [{"prompt": f"{a}+{b}=", "label": a + b} for a in range(5) for b in range(2)]
    return write_rows(tmp_path / "sums.jsonl", rows)


@pytest.fixture
def job(model_dir, sums, tmp_path):
    """The keywords of a short run; a test adds the algorithm or the reward."""
    paths = {"model": model_dir, "data": sums, "out": tmp_path / "run"}
    return {**paths, "device": "cpu", "steps": 2, "batch_size": 4, "max_new_tokens": 4, "lr": 1e-3}


@pytest.fixture
def public_sets():
    if "INPHASE_TEST_DATA" not in os.environ:
        pytest.skip("INPHASE_TEST_DATA does not name a folder of public data")
    return Path(os.environ["INPHASE_TEST_DATA"]) / "sets"
