import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_on_the_kernels(kernels_only):
    torch.manual_seed(0)


@pytest.fixture(params=["tuned", "portable"])
def kernel_set(request, device, monkeypatch):
    """Runs a test on Hopper's own kernels, and on those that every other card uses."""
    if request.param == "portable":
        if device == "cpu":
            pytest.skip("the CPU has one path")
        monkeypatch.setenv("INPHASE_PORTABLE_KERNELS", "1")
