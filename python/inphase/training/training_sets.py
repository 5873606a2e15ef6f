"""The one or more sets that a run trains on, each with its rows and its reward."""

import json
from collections.abc import Sequence
from dataclasses import replace

from inphase import _engine, libraries
from inphase._engine import InputError
from inphase.config.named_sets import MixedSet
from inphase.config.options import TrainOptions
from inphase.config.preference_options import PREFERENCE_METHODS
from inphase.data.dataset import Dataset, prompt_set, target_set
from inphase.data.encoder import Encoder
from inphase.data.mixture import mixed
from inphase.data.named_fields import with_metadata, with_usual_names
from inphase.data.preferences import preference_set
from inphase.files import read_records
from inphase.hf.source import ModelSource
from inphase.rewards.reward import Reward
from inphase.runs.metadata import FIXED, code_fingerprints
from inphase.runtime.messages import count
from inphase.slime.sample import hook_arguments


class TrainingSet:
    """Making one loads its reward, which says what the rows must hold. `read` then reads them."""

    data: Dataset

    def __init__(
        self, given: MixedSet, run: TrainOptions, source: ModelSource, args: object, is_dry: bool
    ) -> None:
        self.given = given
        self._options = options = given.within(run)
        self.args = hook_arguments(options, source) if given.name else args
        self.reward = None
        if options.reward is not None:
            own = replace(options, reward_retries=0) if is_dry else options
            self.reward = Reward(options.reward, source, own, self.args, options.sample_ahead > 0)

    def read(self, of_run: Encoder) -> None:
        options, name = self._options, self._options.data
        encoder = Encoder(of_run.source, options) if self.given.name else of_run
        records = with_usual_names(read_records(name, options.prompt_key), options, must_occur=True)
        records = with_metadata(records, self.given.metadata)
        if options.algorithm == "sft":
            self.data = target_set(name, records, encoder, on_demand=True)
        elif options.algorithm in PREFERENCE_METHODS:
            self.data = preference_set(name, records, encoder, options.algorithm, on_demand=True)
        else:
            rule, limit = self.reward.label_rule if self.reward else None, options.max_new_tokens
            self.data = prompt_set(name, records, encoder, limit, rule, on_demand=True)
        of_run.uses_template |= encoder.uses_template

    @property
    def weight(self) -> float:
        return self.given.weight or len(self.data.examples)

    def code_fingerprints(self, salt: str) -> dict[str, str]:
        found = code_fingerprints(self._options, salt)
        if self.reward is not None and self.reward.models:
            models = [model.source.fingerprint() for model in self.reward.models]
            found["reward"] = " ".join(filter(None, [found.get("reward"), *models]))
        return found


def as_one(sets: Sequence[TrainingSet]) -> Dataset:
    if not sets[0].given.name:
        return sets[0].data
    # A run cannot resume with other weights, or with rows that are read otherwise.
    choices = [
        [each.weight, sorted(x for x in (each.given.settings or {}).items() if x[0] in FIXED)]
        for each in sets
    ]
    return mixed({each.given.name: each.data for each in sets}, choices)


def require_same_rows(sets: Sequence[TrainingSet], mesh: _engine.Mesh) -> None:
    """Each rank generates a task's rows itself, and some tasks follow the order of a Python set."""
    for data in (each.data for each in sets if libraries.task_name(each.data.name)):
        if len(set(mesh.share(data.fingerprint.encode()))) > 1:
            raise InputError(
                f"{data.name} has given the ranks different rows; set PYTHONHASHSEED=0 on all"
            )


def contents_of(sets: Sequence[TrainingSet], salt: str) -> dict[str, str]:
    """Fingerprints of the users' code and reward models, by the option that names them."""
    found = [each.code_fingerprints(salt) for each in sets]
    return {"data_sets": json.dumps(found)} if sets[0].given.name else found[0]


def shares(sets: Sequence[TrainingSet], rows_taken: int) -> str:
    """A line for the user, who may not expect a small set to be repeated so often."""
    total, parts = sum(each.weight for each in sets), []
    for each in sets:
        share, rows = each.weight / total, len(each.data.examples)
        passes = f"{share * rows_taken / rows:,.1f} times its {count(rows, 'row')}"
        parts.append(f"{each.given.name} {share:.1%} ({passes})")
    return f"the mix: {', '.join(parts)}"
