"""What every checkpoint remembers about its run, to resume and export it safely."""

import dataclasses
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, Self

from inphase._engine import CheckpointInfo, InputError
from inphase.config.options import LayoutOptions, TrainerOptions, TrainOptions
from inphase.config.rl_options import TrackingOptions, is_url, reward_choices
from inphase.config.schema import flag, options_of
from inphase.data.dataset import Dataset
from inphase.data.encoder import Encoder
from inphase.files import Location
from inphase.rewards.user_code import name_of
from inphase.runtime.messages import brief, count

# Changing one of these would alter what the saved tensors mean.
_OF_STATE = (
    *("random_weights", "lora_rank", "lora_alpha", "lora_targets", "lora_experts", "adapter"),
    *("indexer_loss_coef", "mtp_loss_coef", "optimizer", "freeze", "train_only"),
)
# A run that resumes must also keep its precision, and the rows that are still to come.
FIXED = (
    *_OF_STATE,
    "algorithm",
    "dtype",
    "moment_dtype",
    "seed",
    "shuffle",
    "batch_size",
    "prompt_key",
    "label_key",
    "metadata_key",
    "tool_key",
    "image_key",
    "ref_update_every",
    "system_prompt",
    "apply_chat_template",
    "chat_template_kwargs",
    "add_bos",
    "max_image_pixels",
    "min_image_pixels",
)
# These say how or where to compute, or what to record. The length is compared as a step count.
SAME_RESULT = (
    *options_of(LayoutOptions),
    *options_of(TrackingOptions),
    *("steps", "epochs", "save_every", "save_minutes", "keep_checkpoints", "device"),
    *("microbatch_tokens", "recompute", "optimizer_on_host", "share_prompts", "max_sequences"),
    *("cache_gib", "cuda_graphs", "speculate", "draft_tokens", "draft_batch", "reward_workers"),
    *("engines", "engine_gpus", "engine_urls", "weight_push", "engine_probe_timeout"),
    *("disable_dropout", "save_hf", "merge", "keep_best", "widen_weights", "host_shares"),
)
# Files can move, and are compared by their contents. The hooks' arguments may hold secrets.
_LEFT_OUT = ("model", "data", "out", "chat_template", "hook_args")


@dataclass(frozen=True)
class RunMetadata:
    model: str
    model_fingerprint: str
    data: str
    data_rows: int
    data_fingerprint: str
    chat_template: str | None  # the text of one that replaced the model's
    options: dict[str, Any]
    text_files: dict[str, str]  # fingerprints of the model's tokenizer and template
    # Fingerprints of what options refer to, such as a reward's code, by option.
    contents: dict[str, str] = dataclasses.field(default_factory=dict)
    stop_tokens: list[int] | None = None  # beside the model's own; format 1 does not have them
    model_revision: str | None = None  # the commit, if the model is on the hub
    sample_calls: int | None = None  # only a Trainer counts them, for its next draws

    @classmethod
    def of_trainer(cls, options: TrainerOptions, encoder: Encoder) -> Self:
        kind = TrainOptions if isinstance(options, TrainOptions) else TrainerOptions
        names = [name for name in options_of(kind) if name not in _LEFT_OUT]
        values = {name: as_stored(getattr(options, name)) for name in names}
        return cls(
            model=encoder.source.name,
            model_fingerprint=encoder.source.fingerprint(),
            data="",
            data_rows=0,
            data_fingerprint="",
            chat_template=encoder.own_template,
            options=json.loads(json.dumps(values)),  # as they will be when read back
            text_files=_text_files(encoder),
            model_revision=encoder.source.revision,
        )

    @classmethod
    def of_run(
        cls,
        options: TrainOptions,
        encoder: Encoder,
        data: Dataset,
        stop_tokens: Sequence[int],
        contents: dict[str, str],
    ) -> Self:
        is_local = os.path.exists(Location.parse(data.name).path)
        return dataclasses.replace(
            cls.of_trainer(options, encoder),
            data=os.path.abspath(data.name) if is_local else data.name,
            data_rows=len(data.examples),
            data_fingerprint=data.fingerprint,
            contents=contents,
            stop_tokens=list(stop_tokens),
        )

    @classmethod
    def of_checkpoint(cls, checkpoint: CheckpointInfo) -> Self:
        try:
            saved = json.loads(checkpoint.metadata)
            saved["options"] = as_stored(saved["options"])
            names = {field.name for field in dataclasses.fields(cls)} & saved.keys()
            return cls(**{name: saved[name] for name in names})
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{checkpoint.folder} was not saved by `inphase train` or a Trainer"
            ) from None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def spares_experts(self) -> bool:
        """Whether its adapter leaves routed experts alone, as all did before the option existed."""
        return bool(self.options.get("lora_rank")) and not self.options.get("lora_experts")

    def conflicts_of_state(self, saved: Self, fixed: Sequence[str] = _OF_STATE) -> list[str]:
        """The differences that forbid loading the saved tensors."""
        found = [self._difference(saved, name) for name in self._changed(saved) if name in fixed]
        if self.model_fingerprint != saved.model_fingerprint:
            found.append(
                f"the model {self.model} has changed"
                if self.model == saved.model
                else f"the model was {saved.model} and is now {self.model}, which differs"
            )
        return found

    def conflicts_with(self, saved: Self) -> list[str]:
        """The differences that forbid resuming the saved run."""
        found = self.conflicts_of_state(saved, FIXED)
        if self.data_fingerprint != saved.data_fingerprint:
            found.append(
                f"the data was {count(saved.data_rows, 'row')} of {saved.data} "
                f"and is now {count(self.data_rows, 'row')} of {self.data}, which differ "
                "in their fields or images"
                + ", or in their weights"
                * bool(self.options.get("data_sets"))
            )
        if self.chat_template != saved.chat_template:
            found.append("the chat template has changed")
        for name, fingerprint in self.text_files.items():
            if saved.text_files.get(name, fingerprint) != fingerprint:
                found.append(f"the {name} of {self.model} is not the one that the run began with")
        return found

    def changes_from(self, saved: Self) -> list[str]:
        return [*self._changes(saved).values()]

    def changes_to_result(self, saved: Self) -> list[str]:
        """Those that a finished run would have had to know of from its start."""
        return [text for name, text in self._changes(saved).items() if name not in SAME_RESULT]

    def _changes(self, saved: Self) -> dict[str, str]:
        found = {name: self._difference(saved, name) for name in self._changed(saved)}
        for name, now in self.contents.items():
            if saved.contents.get(name, now) != now:
                found.setdefault(name, f"the content of {flag(name)} has changed")
        return found

    def _changed(self, saved: Self) -> list[str]:
        return [
            name
            for name, now in self.options.items()
            if _meaning(name, saved.options.get(name, now)) != _meaning(name, now)
        ]

    def _difference(self, saved: Self, name: str) -> str:
        before, now = (brief(_meaning(name, each.options[name])) for each in (saved, self))
        return f"{flag(name)} was {before} and is now {now}"


def _meaning(option: str, value: Any) -> Any:
    """The order of an adapter's targets changes nothing, nor does naming the default."""
    return sorted(set(value or ["all-linear"])) if option == "lora_targets" else value


def _text_files(encoder: Encoder) -> dict[str, str]:
    tokenizer = encoder.source.tokenizer
    if tokenizer is None:
        return {}
    found = {"tokenizer": tokenizer.fingerprint()}
    if encoder.own_template is None:
        template = json.dumps(tokenizer.chat_template())
        found["chat template"] = hashlib.sha256(template.encode()).hexdigest()
        if (for_tools := json.dumps(tokenizer.chat_template(has_tools=True))) != template:
            found["chat template for tools"] = hashlib.sha256(for_tools.encode()).hexdigest()
    return found


def as_stored(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_stored(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [as_stored(each) for each in value]
    return name_of(value) if callable(value) or is_url(value) else value


def code_fingerprints(options: TrainOptions, salt: str) -> dict[str, str]:
    """A hash of each reward's and hook's code and of their arguments, by option.

    These can change while the option's value stays the same. They must have been loaded.
    """
    found = {}
    for name, declared in options_of(TrainOptions).items():
        value = getattr(options, name)
        if is_url(value) and name in ("reward", "teacher"):
            found[name] = _of_secret(value, salt)
        elif declared.kind == "functions" and isinstance(value, dict):
            parts = reward_choices(value)
            codes = [_of_secret(x, salt).encode() if is_url(x) else _code_of(x) for x in parts]
            found[name] = hashlib.sha256(b"\0".join(codes)).hexdigest()
        elif declared.kind in ("function", "functions") and (code := _code_of(value)):
            found[name] = hashlib.sha256(code).hexdigest()
    arguments = json.dumps(options.hook_args, default=lambda x: type(x).__name__, skipkeys=True)
    return found | {"hook_args": _of_secret(arguments, salt) if options.hook_args else ""}


def _of_secret(text: str, salt: str) -> str:
    """Slow, salted and short, so that it does not give a password away."""
    secret = text.encode(errors="backslashreplace")
    return hashlib.scrypt(secret, salt=salt.encode(), n=2**14, r=8, p=1, dklen=3).hex()


def _code_of(choice: object) -> bytes:
    if isinstance(choice, str):
        module = sys.modules.get(choice.rpartition(".")[0])
        file = choice.rpartition(":")[0] or getattr(module, "__file__", None) or ""
        if not os.path.isfile(file):
            return b""
        with open(file, "rb") as source:
            return source.read()
    function: Any = choice.func if isinstance(choice, partial) else choice
    code = getattr(inspect.unwrap(function), "__code__", None)
    return ascii(_without_places(code)).encode() if isinstance(code, CodeType) else b""


def _without_places(part: object) -> object:
    """A notebook's function has no file, and another line number in each session."""
    if isinstance(part, CodeType):
        return part.co_code, part.co_names, [*map(_without_places, part.co_consts)]
    return sorted(map(ascii, part)) if isinstance(part, frozenset) else part
