"""Reinforcement-learning post-training for language models, on one C++/CUDA model.

The names in `__all__` are the public interface. The other modules may change in any release.
"""

from inphase import startup

startup.exit_on_ctrl_c()

import torch  # noqa: F401  (loads the shared libraries that the engine links against)

from inphase import ops
from inphase._engine import InputError
from inphase.model import Model, load
from inphase.sample import Sample
from inphase.training import train

__all__ = ["InputError", "Model", "Sample", "load", "ops", "train"]
