"""Lets a hook file import the usual names of slime and Miles, with neither installed."""

import importlib
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGES = ("slime", "miles")
_STOCK, _FILTERS = "inphase.slime.stock", "inphase.rewards.filters"
# For each of their modules: ours, and the names that it gives.
_MODULES = {
    "utils.types": ("inphase.slime.sample", ["Sample"]),
    "utils.http_utils": (_STOCK, ["post"]),
    "utils.misc": (_STOCK, ["load_function", "SingletonMeta"]),
    "utils.processing_utils": (_STOCK, ["load_tokenizer"]),
    "rollout.sglang_rollout": (_STOCK, ["GenerateState", "generate"]),
    "rollout.rm_hub": (_STOCK, ["async_rm", "batched_async_rm"]),
    "rollout.rm_hub.deepscaler": (_STOCK, ["get_deepscaler_rule_based_reward"]),
    "rollout.rm_hub.math_utils": (_STOCK, ["extract_answer", "grade_answer_verl"]),
    "rollout.rm_hub.math_dapo_utils": (_STOCK, ["compute_score"]),
    "rollout.data_source": (_STOCK, ["pop_first"]),
    "rollout.filter_hub.base_types": (_FILTERS, ["DynamicFilterOutput"]),
    "rollout.filter_hub.dynamic_sampling_filters": (_FILTERS, ["check_reward_nonzero_std"]),
    "backends.megatron_utils.loss": (_STOCK, ["get_log_probs_and_entropy"]),
}


class SlimeFinder(MetaPathFinder, Loader):
    """It must come before an installed slime, whose Sample and sampler are not the run's."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        leads_to_ours = any(f"{module}.".startswith(f"{rest}.") for module in _MODULES)
        if package in _PACKAGES and (not rest or leads_to_ours):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours, names = _MODULES.get(module.__name__.partition(".")[2], ("", []))
        for name in names:
            setattr(module, name, getattr(importlib.import_module(ours), name))
