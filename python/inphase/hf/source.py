"""The files of the model that a command starts from, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import DecodingOptions, ModelOptions, TrainerOptions
from inphase.config.schema import with_defaults
from inphase.config.tuning_options import QuantizationOptions
from inphase.files import read_json_object
from inphase.files.locations import fetching
from inphase.hf.images import ImageProcessor
from inphase.hf.tokenizer import Tokenizer

MARKER = "inphase-run.json"  # a folder with this file is a run, and no model
_INDEX = "model.safetensors.index.json"

Options = TypeVar("Options", bound=TrainerOptions)


class ModelSource:
    """Opening one reads only small files, so that bad input is found before a long download."""

    def __init__(
        self,
        name: str,
        random_weights: bool = False,
        copy: str | None = None,
        revision: str | None = None,
        may_score: bool = False,
    ) -> None:
        """With `copy`, the files are read from that folder in place of the named one.

        A hub id is taken at `revision`, if the hub still has that. A reward model is refused
        unless `may_score`.
        """
        self.random_weights = random_weights
        self._on_hub = not copy and not os.path.exists(name) and could_be_hub_id(name)
        if self._on_hub:
            self.folder = _download_small_files(name, revision).absolute()
        else:
            self.folder = _model_folder(copy or name).absolute()
        # The name under which a later command, in any directory, finds this model again.
        self.name = name if self._on_hub else os.path.abspath(name)
        # A snapshot is named after its commit, which keeps weights and config together.
        self.revision = self.folder.name if self._on_hub else None
        self.info = _engine.inspect_model(str(self.folder), random_weights or self._on_hub)
        if self.info.is_reward_model and not may_score:
            raise InputError(
                f"{name} is a reward model, which writes no text; give it as --reward, "
                "or train it on with --algorithm reward-model"
            )
        has_tokenizer = (self.folder / "tokenizer.json").exists()
        self.tokenizer = Tokenizer(self.folder) if has_tokenizer else None

    @property
    def stop_tokens(self) -> list[int]:
        """Every end-of-sequence token, the tokenizer's first: Qwen3.5's config omits that one."""
        eos_id = self.tokenizer.eos_id if self.tokenizer else None
        own = [eos_id] if eos_id is not None and eos_id < self.info.vocab_size else []
        return list(dict.fromkeys([*own, *self.info.eos_ids]))

    @property
    def pad_id(self) -> int | None:
        """The token that transformers skips at the end of a row when this model scores it.

        A language model that becomes a reward model takes its tokenizer's, as in TRL.
        """
        config = read_json_object(self.folder / "config.json")
        found = [(config.get("text_config") or config).get("pad_token_id")]
        if self.tokenizer and not self.info.is_reward_model:
            found = [self.tokenizer.id_of("pad_token"), self.tokenizer.eos_id, *found]
        return next((each for each in found if isinstance(each, int)), None)

    def image_processor(
        self, least_pixels: int | None = None, most_pixels: int | None = None
    ) -> ImageProcessor | None:
        """None for a model that takes no images."""
        if not self.info.has_vision_tower:
            return None
        return ImageProcessor(self.folder, least_pixels, most_pixels)

    @property
    def why_no_images(self) -> str:
        return f"{self.name} has no vision tower that inphase runs; those of Qwen3.5 do"

    def completed(self, options: Options) -> Options:
        """With the defaults that the model's config gives."""
        if options.balance_loss_coef is not None:
            return options
        return replace(options, balance_loss_coef=self.info.balance_loss_coef)

    def check_dropout(self, options: TrainerOptions) -> None:
        asked = "the model's config sets attention_dropout" if self.info.has_dropout else ""
        adapter = Path(options.adapter or "", "adapter_config.json")
        if options.adapter and adapter.is_file() and read_json_object(adapter).get("lora_dropout"):
            asked = "the adapter's config sets lora_dropout"
        if asked and not options.disable_dropout:
            raise InputError(
                f"{asked}, but inphase has no dropout; pass --disable-dropout to train without it"
            )

    def fetch_weights(self) -> None:
        if self._on_hub and not self.random_weights:
            _download(self.name, self._weight_files(), self.revision)
            _engine.inspect_model(str(self.folder))

    def load(
        self, options: ModelOptions, mesh: _engine.Mesh | None = None, many_adapters: bool = False
    ) -> _engine.Model:
        _engine.check_device(options.device)
        self.fetch_weights()
        seed = options.seed if self.random_weights else None
        adapter = options.adapter or ""
        drafts = isinstance(options, DecodingOptions) and options.speculate == "mtp"
        rounding = (
            options
            if isinstance(options, QuantizationOptions)
            else with_defaults(QuantizationOptions, {})
        )
        tuning = _engine.Tuning(
            quantization=rounding.quantization,
            int4_group_size=rounding.int4_group_size,
            has_mtp_head=drafts,
            widens=options.widen_weights,
        )
        settings = options.device, options.dtype, seed, options.exact, adapter, tuning
        return _engine.Model(str(self.folder), *settings, mesh or _engine.Mesh(), many_adapters)

    def fingerprint(self) -> str:
        """Tells models apart wherever they lie, from the config and a sample of the weights."""
        config = read_json_object(self.folder / "config.json")
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        block, blocks = 4096, 256
        for name in [] if self.random_weights else self._weight_files():
            size = (self.folder / name).stat().st_size
            with open(self.folder / name, "rb") as file:
                for offset in range(0, size, max(block, size // blocks)):
                    file.seek(offset)
                    digest.update(file.read(block))
        return digest.hexdigest()

    def files(self) -> list[str]:
        """The names of all that loading and exporting read."""
        found = (path for each in _engine.COMPANION_PATTERNS for path in self.folder.glob(each))
        small = {str(path.relative_to(self.folder)) for path in found if path.is_file()}
        return [*sorted(small), *([] if self.random_weights else self._weight_files())]

    def _weight_files(self) -> list[str]:
        if not (self.folder / _INDEX).exists():
            return ["model.safetensors"]
        shards = read_json_object(self.folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise InputError(f'{self.folder / _INDEX} has no "weight_map" object')
        return sorted({str(name) for name in shards.values()})


def could_be_hub_id(name: str) -> bool:
    """`runs/typo` has the form of an id too, but it is a path if `runs` is a folder here."""
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
    return has_form and not os.path.isdir(os.path.dirname(name))


def _model_folder(name: str) -> Path:
    folder = Path(name)
    if not folder.exists():
        raise InputError(f"the model folder {name} does not exist")
    if not folder.is_dir():
        raise InputError(f"{name} is a file; a model is the folder that holds config.json")
    if (folder / MARKER).exists():
        raise InputError(
            f"{name} is a run, not a model; use {folder / 'model'} once the run has finished, "
            "or make a model of its checkpoint with `inphase export`"
        )
    if (folder.parent.parent / MARKER).exists() and folder.parent.name == "checkpoints":
        raise InputError(f"{name} is a checkpoint; make a model of it with `inphase export`")
    return folder


def _download_small_files(hub_id: str, revision: str | None) -> Path:
    if revision is not None:
        with suppress(InputError):
            return _download(hub_id, _engine.COMPANION_PATTERNS, revision)
    return _download(hub_id, _engine.COMPANION_PATTERNS)


def _download(hub_id: str, files: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    with fetching(hub_id, "folder"):
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=files))
