"""The folder that `inphase eval --out` writes."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from inphase._engine import InputError
from inphase.runs.run_folder import Metrics, replace_text
from inphase.runs.saved_replies import Described, write_groups

SCORES, REPLIES = "scores.json", "replies.jsonl"


def check_results_folder(folder: Path) -> None:
    """Before the work, which may take hours."""
    if folder.exists() and not (folder.is_dir() and not os.listdir(folder)):
        raise InputError(f"--out {folder} already exists; choose a new folder")
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write --out {folder}: {nearest} is no folder that can be written")


def write_results(folder: Path, scores: Metrics, replies: Sequence[Described]) -> None:
    """The scores come last, so a folder that has them is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    if replies:
        write_groups(folder / REPLIES, replies)
    replace_text(folder / SCORES, json.dumps(scores, indent=2) + "\n")
