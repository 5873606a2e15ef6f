"""The saved replies that fit into a page: those of training, and each held-out set's."""

import json
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.runs.saved_replies import Described
from inphase.runtime.redaction import storable

Files = dict[int, Path]  # by step


def reply_sets(training: Files, held_out: Files, room: int) -> list[dict[str, Any]]:
    """Each kind has half of the room, and what the other does not need. Training's has no name."""
    needs = [sum(path.stat().st_size for path in x.values()) for x in (training, held_out)]
    sets: list[dict[str, Any]] = []
    for files, others in zip((training, held_out), reversed(needs), strict=True):
        own_room = max(room // 2, room - others)
        steps = _fitting_steps(files, own_room)
        by_name: dict[str | None, dict[int, list[Described]]] = {}
        for step in steps:
            for group in _read_groups(files[step], own_room):
                name = str(group.get("set")) if files is held_out else None
                by_name.setdefault(name, {}).setdefault(step, []).append(group)
        if files and not by_name:
            by_name["held-out" if files is held_out else None] = {}
        is_cut = any(files[step].stat().st_size > own_room for step in steps)
        sets += [
            {"name": name, "groups": groups, "saved": len(files), "isCut": is_cut}
            for name, groups in by_name.items()
        ]
    return sets


def _fitting_steps(files: Files, room: int) -> list[int]:
    """At least the last, of which a part may fit."""
    sizes = {step: path.stat().st_size for step, path in files.items()}
    steps = list(files)
    count = len(steps)
    while count > 1 and sum(sizes[step] for step in _spaced(steps, count)) > room:
        count = max(min(count - 1, count * 9 // 10), 1)
    return _spaced(steps, count)


def _spaced(steps: list[int], count: int) -> list[int]:
    """Evenly spaced steps, the last among them."""
    last = len(steps) - 1
    return [steps[last - last * n // max(count - 1, 1)] for n in reversed(range(count))]


def _read_groups(path: Path, room: int) -> list[Described]:
    with path.open("rb") as file:
        # What follows the last line feed is empty, is still being written, or has no room.
        *lines, _ = file.read(min(room, path.stat().st_size)).split(b"\n")
    groups = []
    for number, line in enumerate(lines, start=1):
        try:
            group = json.loads(line, parse_constant=str)
            is_whole = all(isinstance(reply, dict) for reply in group["replies"])
        except (ValueError, KeyError, TypeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise InputError(f"{path}:{number}: not a group of replies; remove the line")
        for reply in group["replies"]:  # older files hold an exception's whole line
            if reply.get("failure"):
                reply["failure"] = storable(str(reply["failure"]))
        groups.append(group)
    return groups
