import functools

import pytest
import torch
import transformers
from image_support import Oracle, write_vision_model

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="module", autouse=True)
def one_thread(one_thread):
    """Every test in this folder has it."""


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each model's, by its name. Tests must not change them."""
    root = tmp_path_factory.mktemp("vision")
    written = functools.cache(lambda name: write_vision_model(root / name, name))
    return lambda name="dense": written(name)


@pytest.fixture(scope="session")
def oracles(folders):
    return functools.cache(lambda name="dense", dtype=torch.float32: Oracle(folders(name), dtype))
