"""Reinforcement-learning post-training for language models, on one C++/CUDA model.

The names in `__all__` are the public interface. The other modules may change in any release.
"""

from inphase.runtime import startup

startup.exit_on_ctrl_c()

import torch  # loads the shared libraries that the engine links against

startup.require_matching_torch(torch.__version__, torch.version.cuda)

from inphase import ops
from inphase._engine import InputError
from inphase.model import Model, Reply, load
from inphase.rewards import user_code
from inphase.sample import Sample
from inphase.slime.modules import SlimeFinder
from inphase.training.job import train
from inphase.training.trainer import Trainer

user_code.import_finders.append(SlimeFinder())

__all__ = ["InputError", "Model", "Reply", "Sample", "Trainer", "load", "ops", "train"]
