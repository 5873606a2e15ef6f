"""A reward model's folder as a reward: each reply is put to it in its own chat format."""

import os
import weakref
from dataclasses import replace
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import ModelOptions
from inphase.config.schema import options_of, with_defaults
from inphase.config.text_options import TextOptions
from inphase.data.encoder import Encoder, FarTooLong
from inphase.data.preferences import scored_length
from inphase.files import Record
from inphase.hf.source import MARKER, ModelSource, could_be_hub_id
from inphase.rewards.graders import find_grader
from inphase.sample import Sample

# Training and each held-out set have a reward of their own, and share the weights.
_loaded: weakref.WeakValueDictionary[tuple[str, str, str], _engine.Model] = (
    weakref.WeakValueDictionary()
)


def names_a_model(choice: object) -> bool:
    """A function's file has a colon after it, and a module's path no slash."""
    if not isinstance(choice, str) or find_grader(choice):
        return False
    return (
        any(os.path.isfile(os.path.join(choice, name)) for name in ("config.json", MARKER))
        or ("/" in choice and os.path.isdir(choice))
        or (could_be_hub_id(choice) and not os.path.exists(choice) and not choice.endswith(".py"))
    )


class RewardModel:
    def __init__(self, name: str, policy: ModelSource, options: Any) -> None:
        """`options` are the job's."""
        try:
            self.source = ModelSource(name, may_score=True)
        except InputError as error:
            raise InputError(f"--reward: {error}") from None
        if not self.source.info.is_reward_model:
            raise InputError(
                f"--reward {name} is a language model; a reward model's config.json names a class "
                "for sequence classification, as those of --algorithm reward-model do"
            )
        if policy.tokenizer is None or self.source.tokenizer is None:
            self._require_same_ids(policy)
        self._reads_ids = policy.tokenizer is None or self.source.tokenizer is None
        shared = {name: getattr(options, name) for name in options_of(ModelOptions)}
        self._options = replace(ModelOptions(**shared), adapter=None, random_weights=False)
        asked = {"system_prompt", "apply_chat_template"}
        text = with_defaults(TextOptions, {name: getattr(options, name) for name in asked})
        self._encoder = Encoder(self.source, text)
        self._pad_id = self.source.pad_id
        self._model: _engine.Model | None = None

    def load(self) -> _engine.Model:
        if self._model is None:
            key = self.source.fingerprint(), self._options.device, self._options.dtype
            self._model = _loaded[key] = _loaded.get(key) or self.source.load(self._options)
        return self._model

    def score(self, samples: list[Sample]) -> list[float]:
        """The replies to one prompt go together, so that it is read once."""
        rows = [_engine.Row(self._tokens(sample)) for sample in samples]
        scores: list[float] = self.load().scores(rows, self._options.pass_tokens).tolist()
        return scores

    def _tokens(self, sample: Sample) -> list[int]:
        limit = self.source.info.max_positions
        try:
            tokens = sample.tokens if self._reads_ids else self._encode(sample, limit)
        except FarTooLong:
            tokens = [0] * (limit + 1)
        if len(tokens) > limit:
            raise InputError(f"the prompt and reply outgrow the reward model's {limit:,} positions")
        return tokens[: scored_length(tokens, self._pad_id)]

    def _encode(self, sample: Sample, limit: int) -> list[int]:
        row = Record("the sample", {"prompt": sample.prompt, "completion": "-"})
        reply = "<think>\n" * bool(sample.starts_in_thought) + sample.response
        content = self._encoder.with_answer(self._encoder.target_reader.read(row), reply)
        return self._encoder.encode_targets(content, limit)[0]

    def _require_same_ids(self, policy: ModelSource) -> None:
        if self.source.info.vocab_size != policy.info.vocab_size:
            raise InputError(
                f"--reward {self.source.name} has another vocabulary than {policy.name}, "
                "so both need a tokenizer.json"
            )
