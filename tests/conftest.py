"""One suite for both devices: `pytest --device cuda` runs it on the GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

# If these are installed, transformers runs their GPU kernels, even on the CPU. The oracle is its
# own plain PyTorch.
sys.modules["fla"] = sys.modules["causal_conv1d"] = None

pytest.register_assert_rewrite("engine_oracle", "engine_training_oracle", "parallel_checks")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--all-layouts", action="store_true", help="not just a covering subset")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs --device cuda")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") != "cuda":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs --device cuda"))


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def kernels_only(monkeypatch):
    """On a GPU, makes it an error to run the reference in place of a kernel."""
    monkeypatch.setenv("INPHASE_FORBID_FALLBACK", "1")


@pytest.fixture(scope="module")
def one_thread():
    """For models so small that a second thread only waits for the first."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def published():
    """A folder with public `sets/`, and the `configs/` and `tensors/` of published models."""
    if "INPHASE_TEST_DATA" not in os.environ:
        pytest.skip("INPHASE_TEST_DATA does not name a folder of public data")
    return Path(os.environ["INPHASE_TEST_DATA"])
