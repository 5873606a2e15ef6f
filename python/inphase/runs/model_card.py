"""An export's README.md. It is meant to be published, so it holds no local path and no URL."""

import os
import re
import zlib
from pathlib import Path
from typing import Any

import yaml

from inphase.config.options import TrainOptions
from inphase.config.schema import Derived, options_of
from inphase.runs.metadata import SAME_RESULT, RunMetadata, as_stored
from inphase.runs.run_folder import replace_text
from inphase.runtime.messages import count

_ALWAYS_SHOWN = ("algorithm", "steps", "epochs", "dtype", "lr")


def write_model_card(
    folder: Path, metadata: RunMetadata, step: int | None, is_adapter: bool
) -> None:
    """An earlier export's card is replaced, unless the user has written or edited it."""
    path = folder / "README.md"
    if path.exists():
        earlier = path.read_bytes()
        body = earlier.rpartition(b"<!--")[0]
        if earlier != body + _seal(body).encode():
            return
    text = _card(metadata, step, is_adapter) + "\n"
    replace_text(path, text + _seal(text.encode()))


def _seal(body: bytes) -> str:
    return f"<!-- inphase renews this card until it is edited: {zlib.crc32(body):08x} -->\n"


def _card(metadata: RunMetadata, step: int | None, is_adapter: bool) -> str:
    base = metadata.model if metadata.model_revision else _last_part(metadata.model)
    algorithm = metadata.options.get("algorithm")
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "tags": ["inphase"],
    }
    if metadata.model_revision and not metadata.options.get("random_weights"):
        header["base_model"] = base
    recipe = {"model": base}
    if algorithm and not metadata.options.get(
        "data_sets"
    ):  # a local file's place is stored whole, so any other is on the hub
        is_on_hub = not (os.path.isabs(metadata.data) or "://" in metadata.data)
        recipe["data"] = metadata.data if is_on_hub else _last_part(metadata.data)
    recipe |= _changed_options(metadata.options)
    text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])

    if algorithm:
        rows = count(metadata.data_rows, "row")
        parts = [f"This model was trained with inphase, by `{algorithm}` on {rows}."]
        parts[0] += "" if step is None else f" It is the checkpoint of step {step}."
        lead_in = "The recipe for `inphase train`. Files and servers are given only by name."
    else:
        parts = ["This model was trained by a loop of its author's own, on `inphase.Trainer`."]
        lead_in = "The Trainer's options. Files are given only by name."
    parts += ["## Recipe", lead_in, f"{fence}yaml\n{text}{fence}"]
    if metadata.chat_template is not None:
        parts.append("It was trained with the template in `chat_template.jinja`.")
    if metadata.model_revision:
        parts.append(f"The starting model's commit is `{metadata.model_revision}`.")
    if metadata.data_fingerprint:
        parts.append(f"The rows' fingerprint is `{metadata.data_fingerprint}`.")
    return "\n\n".join([f"---\n{yaml.safe_dump(header)}---", *parts]) + "\n"


def _changed_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that bear on the result, and that a recipe would have to give."""
    shown = {}
    for name, declared in options_of(TrainOptions).items():
        value, default = options.get(name), declared.default
        if value is None or value == [] or (name in SAME_RESULT and name not in _ALWAYS_SHOWN):
            continue
        if isinstance(default, Derived):
            try:
                default = default.compute(options)
            except KeyError:  # an older run, or a Trainer, lacks what it follows from
                default = None
        if name in _ALWAYS_SHOWN or value != as_stored(default):
            is_place = declared.kind in ("path", "function", "functions", "mapping")
            is_text = name in ("chat_template_kwargs", "response_format")
            shown[name] = _without_places(value) if is_place and not is_text else value
    return shown


def _without_places(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_places(each) for key, each in value.items() if key != "metadata"}
    if isinstance(value, str) and "/" in value:
        return _last_part(value)
    return value


def _last_part(place: str) -> str:
    return "URL" if "://" in place else os.path.basename(place.rstrip("/"))
