"""The quantisation that an adapter was trained under, which is the default wherever it is used.

An adapter learns to fit the rounded weights. The record is a file beside peft's two, since peft
warns of any unknown key in its config.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.files import read_json_object

BASE_FILE = "base_quantization.json"
STARTING_ADAPTER = "starting-adapter"


def record_base(adapter: Path, options: Mapping[str, Any]) -> None:
    """`options` are those that the adapter was trained with."""
    if (name := options.get("quantization", "none")) != "none":
        group = {"int4_group_size": options["int4_group_size"]} if name.startswith("int4") else {}
        (adapter / BASE_FILE).write_text(json.dumps({"quantization": name, **group}) + "\n")


def base_records(options: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """For each adapter among a command's options, its record's path and contents, if any."""
    folders = list((options.get("adapters") or {}).values())
    if adapter := options.get("adapter"):
        out = options.get("out")
        folders.append((out and kept_adapter(Path(out))) or adapter)
    files = [Path(folder, BASE_FILE) for folder in folders if isinstance(folder, str)]
    return {file: read_json_object(file) if file.is_file() else {} for file in files}


def kept_adapter(run: Path) -> str | None:
    """The copy of its starting adapter, if the run has one and will resume."""
    copy = run / STARTING_ADAPTER
    return str(copy) if copy.is_dir() and _engine.checkpoint_folders(str(run)) else None
