"""The `args` that hooks with slime's signatures are given."""

from types import SimpleNamespace
from typing import Any

from inphase.config.options import EvalOptions, TrainOptions
from inphase.hf.source import ModelSource
from inphase.rewards import graders
from inphase.rollout.episodes.hook_runner import HOST, PORT
from inphase.slime.flags import FLAGS, Renamed


def hook_arguments(options: TrainOptions | EvalOptions, source: ModelSource) -> SimpleNamespace:
    """Every option under our name and under slime's, and then `--hook-args`."""
    ours = {name: value for name, value in vars(options).items() if not callable(value)}
    values: dict[str, Any] = {"partial_rollout": False, "rm_type": None, "rm_url": None}
    for name, rule in FLAGS.items():
        if isinstance(rule, Renamed) and rule.option in ours:
            values[name.replace("-", "_")] = ours[rule.option]
    values |= ours
    grader = graders.find_grader(options.reward) if isinstance(options.reward, str) else None
    values |= {
        "hf_checkpoint": str(source.folder),
        "reward_key": options.reward_key or (grader.key if grader else None),
        "sglang_router_ip": HOST,
        "sglang_router_port": PORT,
    }
    return SimpleNamespace(**values | (options.hook_args or {}))
