"""Keeps hold of a starting model that another run, or its publisher, may replace.

Resuming and exporting need the very weights that a run began with, and RUN/model is rewritten
whenever that run is trained further.
"""

import os
import shutil
from pathlib import Path

from inphase import _engine
from inphase.hf.source import MARKER, ModelSource
from inphase.runs.metadata import RunMetadata
from inphase.runs.run_folder import STARTING_MODEL


def kept_copy(run: Path, model: str) -> str | None:
    """The run's copy, if it has one and `model` names the folder that it was taken from."""
    copy = run / STARTING_MODEL
    checkpoint = _engine.latest_checkpoint(str(run)) if copy.is_dir() else None
    if checkpoint is None:
        return None
    origin = RunMetadata.of_checkpoint(checkpoint).model
    return str(copy) if os.path.realpath(origin) == os.path.realpath(model) else None


def first_revision(run: Path, model: str) -> str | None:
    """The commit at which the run took this model from the hub, which may have moved on since."""
    checkpoint = None if os.path.exists(model) else _engine.latest_checkpoint(str(run))
    metadata = RunMetadata.of_checkpoint(checkpoint) if checkpoint else None
    return metadata.model_revision if metadata and metadata.model == model else None


def may_be_replaced(source: ModelSource) -> bool:
    """A link may lead to a run's model, and that may itself be a link to a larger disk."""
    places = source.folder, source.folder.resolve()
    return any(each.name == "model" and (each.parent / MARKER).exists() for each in places)


def update_copy(source: ModelSource, run: Path) -> None:
    """Hard links take no room until the other run replaces its files."""
    if not may_be_replaced(source):
        if not _engine.checkpoint_folders(str(run)):  # any copy is of an attempt that saved nothing
            shutil.rmtree(run / STARTING_MODEL, ignore_errors=True)
        return
    draft = run / f".inphase-partial-{STARTING_MODEL}"
    shutil.rmtree(draft, ignore_errors=True)
    for name in source.files():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        # Editors write small files in place, which would reach through a link.
        if not (name.endswith(".safetensors") and _link(source.folder / name, draft / name)):
            shutil.copyfile(source.folder / name, draft / name)
            with open(draft / name, "rb") as file:
                os.fsync(file.fileno())
    shutil.rmtree(run / STARTING_MODEL, ignore_errors=True)
    draft.rename(run / STARTING_MODEL)


def _link(file: Path, link: Path) -> bool:
    try:
        os.link(file.resolve(), link)
    except OSError:  # another file system, or one without links
        return False
    return True
