"""One suite for both devices: `pytest --device cuda` runs it on the GPU."""

import math
import os
import sys
from collections import defaultdict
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
    config.addinivalue_line("markers", "nccl: with --device cuda, runs several ranks over NCCL")
    config.addinivalue_line("markers", "slow: left to `make test-all`")
    config.addinivalue_line("markers", "mostly_slow(quick): slow, but for so many spread cases")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("mostly_slow"):
            cases[item.function, marker.kwargs["quick"]].append(item)
    for (_, quick), own in cases.items():
        for index, item in enumerate(own):
            if index % math.ceil(len(own) / quick):
                item.add_marker(pytest.mark.slow)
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
