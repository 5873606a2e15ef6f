"""One suite for both devices: `pytest --device cuda` runs it on the GPU."""

import sys

import pytest

# If these are installed, transformers runs their GPU kernels, even on the CPU. The oracle is its
# own plain PyTorch.
sys.modules["fla"] = sys.modules["causal_conv1d"] = None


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
