"""A run's copies of the model and adapter that it starts from, whose originals may be replaced."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from inphase import _engine
from inphase.config.adapter_base import BASE_FILE, STARTING_ADAPTER
from inphase.hf.source import MARKER, ModelSource
from inphase.runs.metadata import RunMetadata

STARTING_MODEL = "starting-model"
COPIES = (STARTING_MODEL, STARTING_ADAPTER)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def kept_copy(run: Path, model: str) -> str | None:
    """The run's copy, if it has one and `model` names the folder that it was taken from."""
    copy = run / STARTING_MODEL
    checkpoint = _engine.latest_checkpoint(str(run)) if copy.is_dir() else None
    if checkpoint is None:
        return None
    origin = RunMetadata.of_checkpoint(checkpoint).model
    return str(copy) if os.path.realpath(origin) == os.path.realpath(model) else None


def may_be_replaced(source: ModelSource) -> bool:
    """A link may lead to a run's model, and that may itself be a link to a larger disk."""
    places = source.folder, source.folder.resolve()
    return any(each.name == "model" and (each.parent / MARKER).exists() for each in places)


def update_copy(source: ModelSource, run: Path) -> None:
    """Keeps a starting model that is another run's output, which further training would replace.

    Resuming and exporting need those very weights. Hard links take no room until they are replaced.
    """
    if may_be_replaced(source):
        _replace(run / STARTING_MODEL, source.folder, source.files(), links_weights=True)
    elif not _engine.checkpoint_folders(str(run)):  # any copy is of an attempt that saved nothing
        shutil.rmtree(run / STARTING_MODEL, ignore_errors=True)


def keep_adapter(adapter: str | None, run: Path) -> None:
    """Copies the adapter that a new run starts from. Resuming needs it, as DPO's reference too.

    Links would not do, since peft may save over its files in place.
    """
    if adapter and all(Path(adapter, name).is_file() for name in _ADAPTER_FILES):
        names = [name for name in (*_ADAPTER_FILES, BASE_FILE) if Path(adapter, name).is_file()]
        _replace(run / STARTING_ADAPTER, Path(adapter), names, links_weights=False)
    else:  # if a file is missing, the engine says so
        shutil.rmtree(run / STARTING_ADAPTER, ignore_errors=True)


def _replace(copy: Path, original: Path, names: Iterable[str], links_weights: bool) -> None:
    draft = copy.with_name(f".inphase-partial-{copy.name}")
    shutil.rmtree(draft, ignore_errors=True)
    for name in names:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        # Editors write small files in place, which would reach through a link.
        take = link_or_copy if links_weights and name.endswith(".safetensors") else _copy
        take(original / name, draft / name)
    shutil.rmtree(copy, ignore_errors=True)
    draft.rename(copy)


def link_or_copy(file: Path, link: Path) -> None:
    try:
        os.link(file.resolve(), link)
    except OSError:  # another file system, or one without links
        _copy(file, link)


def _copy(file: Path, copy: Path) -> None:
    shutil.copyfile(file, copy)
    with open(copy, "rb") as written:
        os.fsync(written.fileno())
