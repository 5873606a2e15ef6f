import functools

import pytest
import torch
import transformers
from engine_models import CONFIGS, random_tensors, write_folder
from engine_oracle import load_oracle
from inphase import _engine

transformers.logging.disable_progress_bar()


class Zoo:
    """The models of `CONFIGS` by name, each built once. Tests must not change them."""

    def __init__(self, root, device):
        self.root = root
        self.device = device
        self.folder = functools.cache(self.folder)
        self.oracle = functools.cache(self.oracle)

    def folder(self, name):
        return write_folder(self.root / name, CONFIGS[name], random_tensors(CONFIGS[name]))

    def oracle(self, name, dtype=torch.float32):
        return load_oracle(self.folder(name), dtype)

    def load(self, name, dtype="float32"):
        return _engine.Model(self.folder(name), self.device, dtype)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, device):
    return Zoo(tmp_path_factory.mktemp("models"), device)
