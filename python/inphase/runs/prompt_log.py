"""prompts/ in a run's folder: a short line for every group that was rewarded.

Each rank that gives rewards writes a file of its own, so that nothing has to be gathered.
"""

import json
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from inphase import _engine
from inphase.data.dataset import Example
from inphase.rewards.outcome import Outcome
from inphase.rewards.tally import data_source_of

FOLDER = "prompts"
_EXCERPT = 120  # characters


def prompt_files(run: Path) -> list[Path]:
    return sorted((run / FOLDER).glob("rank-*.jsonl"))


def cut_prompt_logs(run: Path, last_step: int) -> None:
    """Later steps were never saved and will be run again. A crash may have left half a line."""
    for path in prompt_files(run):
        with path.open("rb+") as file:
            end = 0
            for line in file:
                entry = parsed_line(line)
                if not line.endswith(b"\n") or (entry and entry["step"] > last_step):
                    break
                end += len(line)
            file.truncate(end)


def parsed_line(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        counts = [entry[name] for name in ("step", "group", "replies", "correct")]
        texts = [entry[name] for name in ("row", "source", "prompt")]
        is_whole = all(type(x) is int for x in counts) and all(type(x) is str for x in texts)
        return entry if is_whole and abs(entry["reward"]) < float("inf") else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


class PromptLog:
    def __init__(self, run: Path) -> None:
        self._path = run / FOLDER / f"rank-{int(os.environ.get('RANK') or 0):05}.jsonl"
        self._waiting: list[dict[str, Any]] = []

    def note(
        self, group: _engine.Group, example: Example, episodes: list[Outcome], is_dropped: bool
    ) -> None:
        if episodes:
            entry = {"group": group.id, "row": example.place, "prompt": _excerpt(example)}
            self._waiting.append(
                entry
                | {
                    "source": data_source_of(example.metadata),
                    "reward": fmean(each.number for each in episodes),
                    "replies": len(episodes),
                    "correct": sum(each.is_right for each in episodes),
                    "dropped": is_dropped,
                }
            )

    def write(self, step: int) -> None:
        entries, self._waiting = sorted(self._waiting, key=lambda entry: entry["group"]), []
        if entries:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps({"step": step, **entry}) + "\n" for entry in entries)


def _excerpt(example: Example) -> str:
    """Of a chat's last message, since a system prompt is the same in all rows."""
    content = example.prompt
    if isinstance(content, list):
        content = content[-1].get("content") or "" if content else ""
    if isinstance(content, list):
        content = " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)[:_EXCERPT]
