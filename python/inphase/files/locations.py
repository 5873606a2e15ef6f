"""The rows that `--data` means: of a file, glob, folder, hub id or task, or a slice of them."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from inphase import libraries
from inphase._engine import InputError
from inphase.files.formats import data_suffix, file_records
from inphase.files.record import Record
from inphase.runtime.messages import count, first_line, say

_SLICE = re.compile(r"(.+)@\[\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})?\s*\]", re.DOTALL)
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
# What other programs keep beside the rows.
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class Location:
    path: str
    start: int | None = None
    stop: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """slime's `path@[a:b]` is a slice as in Python. A file of just that name comes first."""
        if os.path.exists(text) or "@[" not in text:
            return cls(text)
        if sliced := _SLICE.fullmatch(text):
            start, stop = (None if end is None else int(end) for end in sliced.groups()[1:])
            return cls(sliced[1], start, stop)
        raise InputError(f"{text} does not exist, and a slice of rows is written PATH@[START:STOP]")

    @property
    def title(self) -> str:
        """A short name: `test`, for `data/test.jsonl.gz@[:10]` and for `data/test-*.parquet`."""
        if task := libraries.task_name(self.path):
            return task.library if "/" in task.name else task.name
        path = PurePath(self.path)
        stem = path.stem
        if suffix := data_suffix(path.name):
            stem = path.name[: path.name.lower().rindex(suffix)]
        if not os.path.exists(path):
            stem = re.split(r"[*?\[]", stem)[0].rstrip("-_.")
        return stem or "data"

    def files(self, held_out: bool) -> dict[str, str]:
        """The path of each file by its name. Of a folder, those of one split."""
        # "" stands for files that are named for no split.
        splits = ("test", "validation", "", "train") if held_out else ("train", "")
        if os.path.isdir(self.path):
            chosen = _chosen(self.path, _listing(self.path), splits)
            paths = [os.path.join(self.path, name) for name in chosen]
        elif os.path.exists(self.path):
            paths = [self.path]
        elif matches := list(filter(os.path.isfile, glob.glob(self.path, recursive=True))):
            paths = sorted(matches, key=_natural_order)
            say(f"{self.path}: reading {_some(paths)}")
        elif hub := _hub_id(self.path):
            return _fetch(hub[1], hub[2] or "", splits)
        elif glob.has_magic(self.path):
            raise InputError(f"no file matches {self.path}")
        else:
            paths = [self.path]  # opening it tells what is wrong
        return {path: path for path in paths}


def under(folder: str, text: str) -> str | None:
    """How to spell `text` taken from that folder, if it leads to anything there."""
    path = Location.parse(text).path
    if os.path.exists(os.path.join(folder, path)):
        return os.path.join(folder, text)
    if any(glob.iglob(os.path.join(glob.escape(folder), path), recursive=True)):
        return os.path.join(glob.escape(folder), text)
    return None


def _listing(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    names = []
    seen = set()
    for parent, children, files in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in seen:  # by way of a link
            children.clear()
            continue
        seen.add(os.path.realpath(parent))
        children.sort()
        names += [os.path.relpath(os.path.join(parent, file), folder) for file in files]
    return names


def _chosen(folder: str, names: list[str], splits: Sequence[str]) -> list[str]:
    """A folder's data files. If they are named for splits, those of just one."""
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        raise InputError(f"{folder} holds a model, not rows of data")
    visible = [name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)]
    visible.sort(key=_natural_order)
    found = [n for n in visible if data_suffix(n) and os.path.basename(n) not in _DESCRIPTIONS]
    # `datasets` also keeps Arrow files as caches, beside the files that they were made from.
    found = [name for name in found if data_suffix(name) != ".arrow"] or [
        name for name in found if not os.path.basename(name).startswith("cache-")
    ]
    if not found:
        raise InputError(f"{folder} holds no JSONL, JSON, Parquet, Arrow, CSV or TSV file")
    present = {_split(name) for name in found}
    split = next((each for each in splits if each in present), None)
    if split is None:
        raise InputError(
            f"{folder} has only held-out rows, in {_some(found)}; "
            "to train on them, name the file or give a glob"
        )
    chosen = [name for name in found if _split(name) == split]
    subsets = sorted({_subset(name) for name in chosen})
    if split and len(subsets) > 1:
        raise InputError(
            f"{folder} has a {split} split in each of {_some(subsets, 'folder')}; "
            f"choose one, as in {os.path.join(folder, subsets[0])}, or give a glob"
        )
    others = sorted(set(visible) - set(chosen), key=lambda name: (not data_suffix(name), name))
    say(f"{folder}: reading {_some(chosen)}" + (f", but not {_some(others)}" if others else ""))
    return chosen


def _split(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")


def _subset(name: str) -> str:
    """The folders above the split's own file or folder."""
    parts = PurePath(name).parts
    depth = next((index for index, part in enumerate(parts) if _split(part)), 0)
    return "/".join(parts[:depth]) or "."


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _some(names: Sequence[str], noun: str = "file") -> str:
    if len(names) == 1:
        return names[0]
    return f"{count(len(names), noun)} ({', '.join(names[:3])}{', ...' if names[3:] else ''})"


def _hub_id(path: str) -> re.Match[str] | None:
    """`data/typo` and `typo/train.jsonl` have the form of an id too, but are paths."""
    found = _HUB_ID.fullmatch(path)
    if found is None or os.path.exists(path.partition("/")[0]) or data_suffix(found[1]):
        return None
    return found


@contextmanager
def fetching(hub_id: str, local_kind: str) -> Iterator[None]:
    """Explains a failure of the hub's client, whose errors share no base class."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{hub_id} is not a {local_kind} here, and fetching it from the Hugging Face hub "
            f"failed ({first_line(error)})"
        ) from error


def _fetch(hub_id: str, inside: str, splits: Sequence[str]) -> dict[str, str]:
    """`inside` is a folder, a file or a glob in the data set's repository, or nothing."""
    from huggingface_hub import snapshot_download  # slow to import, and files do without it

    with fetching(hub_id, "file or folder"):
        chosen = _chosen_inside(hub_id, inside, _hub_listing(hub_id), splits)
        patterns = [glob.escape(name) for name in chosen]
        folder = snapshot_download(hub_id, repo_type="dataset", allow_patterns=patterns)
    return {f"{hub_id}/{name}": os.path.join(folder, name) for name in chosen}


def _hub_listing(hub_id: str) -> list[str]:
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        return list_repo_files(hub_id, repo_type="dataset")
    except Exception as unreachable:
        try:
            # No file is required of the cache, which has only those that were asked for before.
            cached = snapshot_download(
                hub_id, repo_type="dataset", local_files_only=True, allow_patterns=[]
            )
        except Exception:
            raise unreachable from None
        say(f"{hub_id}: using only the files fetched earlier ({first_line(unreachable)})")
        return _listing(cached)


def _chosen_inside(hub_id: str, inside: str, names: list[str], splits: Sequence[str]) -> list[str]:
    if matches := fnmatch.filter(names, inside):
        return sorted(matches, key=_natural_order)
    folder = os.path.join(inside, "")
    within = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    shown = f"{hub_id}/{inside}".rstrip("/")
    return [folder + name for name in _chosen(shown, within, splits)]


def read_records(path: str, prompt_key: str = "prompt", held_out: bool = False) -> Iterator[Record]:
    """`prompt_key` helps to find a table's header, and `held_out` picks a folder's split."""
    location = Location.parse(path)
    if task := libraries.task_name(location.path):
        rows = enumerate(libraries.rows_of(task, held_out), 1)
        records: Iterator[Record] = (Record(f"{location.title}:{n}", row) for n, row in rows)
    else:
        records = _records_of(location.files(held_out), prompt_key)
    if location.start is None and location.stop is None:
        return records
    return _sliced(path, records, location.start or 0, location.stop)


def _records_of(files: dict[str, str], prompt_key: str) -> Iterator[Record]:
    for name, path in files.items():
        folder = os.path.dirname(os.path.abspath(path))
        for record in file_records(name, path, prompt_key):
            record.folder = folder
            yield record


def _sliced(name: str, records: Iterator[Record], start: int, stop: int | None) -> Iterator[Record]:
    """As a list is sliced, but in one pass, which holds back only the rows counted from the end."""
    from more_itertools import countable, islice_extended  # only slices pay for the import

    counted = countable(records)
    yield from islice_extended(counted, start, stop)
    if stop != 0 and (total := counted.items_seen) < max(abs(start), stop or 0):
        say(f"{name}: the slice reaches past the {count(total, 'row')} that there are")
