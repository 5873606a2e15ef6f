"""Between the engine's samples, which are ids, and the ones that users' code sees."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from inphase import _engine
from inphase.data.dataset import Dataset
from inphase.distributed.ranks import rank_count
from inphase.hf.tokenizer import Tokenizer
from inphase.rewards.graders.final_answer import opens_thought
from inphase.runtime.redaction import storable
from inphase.sample import Sample

Extras = dict[str, Any]

_PROMPT_END = 4096  # tokens in which an open thought is looked for


def response_text(tokenizer: Tokenizer | None, reply: _engine.Reply, stop: Sequence[str]) -> str:
    """Without a stop token, but with a stop string."""
    if tokenizer is None:
        return ""
    if stop and (whole := tokenizer.decode(reply.tokens)) and any(text in whole for text in stop):
        return whole
    has_stop_token = reply.ended and not reply.truncated
    return tokenizer.decode(reply.tokens[:-1] if has_stop_token else reply.tokens)


@dataclass(frozen=True)
class SampleMaker:
    """What users' code adds to a sample, its extras, stays here until the group has been trained.

    The engine carries them as JSON only where they must reach another rank or a checkpoint.
    """

    data: Dataset
    tokenizer: Tokenizer | None
    group_size: int
    renders_prompts: bool  # as slime does: the prompt is the text after the chat template
    kind: type[Sample] = Sample
    stop: tuple[str, ...] = ()  # the strings that end a reply
    _extras: dict[int, list[Extras]] = field(default_factory=dict)  # by group
    # Why episodes failed, in full, by their index. The extras may be saved, and so hold less.
    _causes: dict[int | None, str] = field(default_factory=dict)

    def set_cause_aside(self, sample: Sample) -> None:
        if sample.status == Sample.Status.ABORTED and "failure" in sample.metadata:
            cause = self._causes[sample.index] = str(sample.metadata["failure"])
            sample.metadata = sample.metadata | {"failure": storable(cause)}

    def cause_of_abort(self, sample: Sample) -> str:
        return self._causes.pop(sample.index, sample.metadata.get("failure", "was aborted"))

    def place_of(self, group: _engine.Group) -> str:
        return self.data.examples[group.row].place

    def blank(self, group: _engine.Group, member: int) -> Sample:
        example = self.data.examples[group.row]
        index = group.id * self.group_size + member
        return self.kind(
            # Copies, so that a function which alters its sample leaves the data set alone.
            prompt=copy.deepcopy(self._prompt_of(group)),
            label=copy.deepcopy(example.label),
            metadata=copy.deepcopy(example.metadata),
            index=index,
            group_index=group.id,
            rollout_id=index,
        )

    def samples_of(self, group: _engine.Group) -> list[Sample]:
        ending = self.tokenizer.decode(group.prompt[-_PROMPT_END:]) if self.tokenizer else ""
        starts_in_thought = opens_thought(ending)
        return [
            self._sample(group, each, extras, starts_in_thought)
            for each, extras in zip(group.samples, self.extras_of(group), strict=True)
        ]

    def extras_of(self, group: _engine.Group, grades: Sequence[_engine.Grade] = ()) -> list[Extras]:
        """`grades` are newer ones than the group's own."""
        return self._extras.get(group.id) or [
            json.loads(grade.extras or "{}") for grade in grades or [x.grade for x in group.samples]
        ]

    def extras_in(self, group: _engine.Group, sample: Sample, **more: Any) -> Extras:
        """What cannot be rebuilt from the data row and the token ids."""
        extras = {name: value for name, value in more.items() if value is not None}
        if sample.metadata is not None and not _equal(
            sample.metadata, self.data.examples[group.row].metadata
        ):
            extras["metadata"] = sample.metadata
        if isinstance(sample.reward, dict | int | float):
            extras["reward"] = sample.reward
        return extras

    def keep(self, group: _engine.Group, extras: list[Extras], may_be_saved: bool) -> list[str]:
        """Returns what the engine must carry for each sample, which may be nothing."""
        if rank_count() == 1:
            self._extras[group.id] = extras
            if not may_be_saved:
                return [""] * len(extras)
        try:
            return [json.dumps(each, default=_as_json, skipkeys=True) for each in extras]
        except (ValueError, RecursionError):
            raise _engine.InputError(
                f"{self.place_of(group)}: a sample's metadata or reward contains itself"
            ) from None

    def forget(self, group_id: int) -> None:
        self._extras.pop(group_id, None)

    def check_masks(self, group: _engine.Group, samples: list[Sample], whose: str) -> None:
        """Only a generate hook's mask reaches the engine, so another's change would be lost."""
        for source, sample in zip(group.samples, samples, strict=True):
            if sample.loss_mask is None and not source.loss_mask:
                continue
            whole = [1] * len(source.reply.tokens)
            now = whole if sample.loss_mask is None else sample.loss_mask
            if not _equal(now, source.loss_mask or whole):
                raise _engine.InputError(
                    f"{self.place_of(group)}: {whose} changed a sample's loss_mask, which only a "
                    "generate hook can set; to train nothing of a sample, set remove_sample"
                )

    def _prompt_of(self, group: _engine.Group) -> Any:
        if self.renders_prompts and self.tokenizer is not None:
            return self.tokenizer.decode(group.prompt)
        return self.data.examples[group.row].prompt

    def _sample(
        self, group: _engine.Group, source: _engine.Sample, extras: Extras, in_thought: bool
    ) -> Sample:
        reply, grade = source.reply, source.grade
        tokens = reply.tokens
        status = "aborted" if not reply.ended else "truncated" if reply.truncated else "completed"
        sample = self.blank(group, source.member)
        vars(sample).update(extras.get("attributes", {}))
        sample.prompt = extras.get("prompt", sample.prompt)
        sample.metadata = extras.get("metadata", sample.metadata)
        sample.response = (
            extras["response"]
            if "response" in extras
            else response_text(self.tokenizer, reply, self.stop)
        )
        sample.tokens = source.prompt + tokens
        sample.response_length = len(tokens)
        sample.truncated = reply.truncated
        sample.starts_in_thought = extras.get("starts_in_thought", in_thought)
        sample.ends_mid_turn = extras.get("ends_mid_turn")
        sample.status = Sample.Status(extras.get("status", status))
        sample.weight_versions = [str(version) for version in dict.fromkeys(source.versions)]
        sample.rollout_log_probs = reply.logprobs or None
        sample.teacher_log_probs = grade.teacher_logprobs or None
        sample.loss_mask = source.loss_mask or None
        sample.remove_sample = grade.removed
        sample.reward = None if math.isnan(grade.reward) else extras.get("reward")
        return sample


def _equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except (ValueError, RuntimeError, RecursionError):  # arrays have no single truth
        return False


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
