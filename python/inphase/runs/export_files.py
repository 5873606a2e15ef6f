"""The small files in which an export differs from the model that its run started from."""

import json
from pathlib import Path
from typing import Any

from inphase.config.adapter_base import record_base
from inphase.config.schema import with_defaults
from inphase.config.text_options import TextOptions
from inphase.data.encoder import Encoder
from inphase.files import read_json_object
from inphase.hf.source import ModelSource
from inphase.runs.metadata import RunMetadata
from inphase.runs.model_card import write_model_card

Files = dict[str, str | None]  # texts by name; None leaves that file or folder out

_GENERATION = "generation_config.json"
_OF_CONFIG = ("bos_token_id", "eos_token_id", "pad_token_id")


def export_files(source: ModelSource, metadata: RunMetadata) -> Files:
    """A model must be asked in the format that it was trained in, and stop where it learnt to."""
    files = _with_template(metadata.chat_template, source.folder)
    if metadata.options.get("algorithm") == "reward-model":
        return files | _as_reward_model(source)
    stops = [*source.stop_tokens, *_further_stops(source, metadata)]
    return files | _stopping_at(stops, source.folder)


def describe_export(folder: Path, metadata: RunMetadata, step: int | None = None) -> None:
    """Adds what tells how a finished export was trained."""
    is_adapter = not (folder / "config.json").exists()
    if is_adapter:
        record_base(folder, metadata.options)
    write_model_card(folder, metadata, step, is_adapter)


def _as_reward_model(source: ModelSource) -> Files:
    """With the config of transformers' class for sequence classification."""
    if source.info.is_reward_model:
        return {}
    config = read_json_object(source.folder / "config.json")
    kind = config["model_type"]
    language_model = next(iter(config.get("architectures") or []), kind.title().replace("_", ""))
    family = "Qwen3_5Text" if kind == "qwen3_5_text" else language_model.partition("For")[0]
    config["architectures"] = [f"{family}ForSequenceClassification"]
    config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    (config.get("text_config") or config)["pad_token_id"] = source.pad_id
    return {"config.json": _as_text(config), _GENERATION: None}


def _further_stops(source: ModelSource, metadata: RunMetadata) -> list[int]:
    """Where a checkpoint does not list them, its template tells."""
    if metadata.stop_tokens is not None:
        return metadata.stop_tokens
    variables = {"chat_template_kwargs": metadata.options["chat_template_kwargs"]}
    encoder = Encoder(source, with_defaults(TextOptions, variables))
    encoder.own_template, encoder.uses_template = metadata.chat_template, True
    ending = encoder.unstopped_ending()
    return [*metadata.options["stop_token_ids"], *([] if ending is None else [ending])]


def _stopping_at(stops: list[int], folder: Path) -> Files:
    """transformers, vLLM and SGLang all stop at each `eos_token_id` of the generation config."""
    if (folder / _GENERATION).exists():
        settings = read_json_object(folder / _GENERATION)
    else:
        config = read_json_object(folder / "config.json")
        levels = config, config.get("text_config") or {}
        settings = {k: x[k] for x in levels for k in _OF_CONFIG if x.get(k) is not None}
    own = settings.get("eos_token_id")
    own = [] if own is None else own if isinstance(own, list) else [own]
    if set(stops) <= set(own):
        return {}
    # With this mark, transformers would take the file for a stale copy of config.json.
    settings.pop("_from_model_config", None)
    return {_GENERATION: _as_text(settings | {"eos_token_id": [*dict.fromkeys([*own, *stops])]})}


def _with_template(template: str | None, folder: Path) -> Files:
    """The model's own templates go, wherever they are stored, or some program would pick one."""
    if template is None:
        return {}
    files: Files = dict.fromkeys(["additional_chat_templates", "chat_template.json"])
    for name in ("tokenizer_config.json", "processor_config.json"):
        settings = read_json_object(folder / name) if (folder / name).exists() else {}
        if settings.pop("chat_template", None) is not None:
            files[name] = _as_text(settings)
    return files | {"chat_template.jinja": template}


def _as_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"
