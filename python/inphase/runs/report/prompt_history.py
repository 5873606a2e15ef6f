"""How each of a run's prompts has fared, from the log that has a line for every group."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from inphase._engine import InputError
from inphase.runs.prompt_log import parsed_line, prompt_files

_LISTED = 200  # prompts of each kind
_MOST_POINTS = 100  # of one prompt's rewards over time


class _Visit(NamedTuple):
    step: int
    reward: float
    correct: int
    replies: int


@dataclass
class _Prompt:
    text: str
    source: str
    visits: dict[int, _Visit] = field(default_factory=dict)  # by group, which may be logged again


class PromptHistory:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._prompts: dict[str, _Prompt] = {}
        self._read_to: dict[Path, tuple[int, bytes]] = {}  # the offset, and the line before it

    def read(self) -> dict[str, Any] | None:
        """How many prompts are always, sometimes and never solved, and the most tried of each."""
        self._catch_up()
        kinds: dict[str, list[dict[str, Any]]] = {"never": [], "sometimes": [], "always": []}
        for row, prompt in self._prompts.items():
            correct = sum(visit.correct for visit in prompt.visits.values())
            replies = sum(visit.replies for visit in prompt.visits.values())
            kind = "never" if correct == 0 else "always" if correct == replies else "sometimes"
            kinds[kind].append({"row": row, "correct": correct, "replies": replies})
        if not self._prompts:
            return None
        return {kind: {"count": len(own), "rows": self._listed(own)} for kind, own in kinds.items()}

    def _listed(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        listed = []
        for row in sorted(rows, key=lambda row: -row["replies"])[:_LISTED]:
            prompt = self._prompts[row["row"]]
            visits = sorted(prompt.visits.values())
            spaced = visits[:: -(len(visits) // _MOST_POINTS + 1)][::-1]
            points = [[visit.step, float(f"{visit.reward:.6g}")] for visit in spaced]
            listed.append(row | {"prompt": prompt.text, "source": prompt.source, "points": points})
        return listed

    def _catch_up(self) -> None:
        """Reads only what is new, unless a run that resumed has cut its log."""
        if not all(_has_line_before(path, *place) for path, place in self._read_to.items()):
            self._prompts, self._read_to = {}, {}
        for path in prompt_files(self._run):
            offset, _ = self._read_to.get(path, (0, b""))
            with path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):  # it is still being written
                        break
                    self._add(line, f"{path}, at byte {offset}")
                    offset += len(line)
                    self._read_to[path] = offset, line

    def _add(self, line: bytes, place: str) -> None:
        entry = parsed_line(line)
        if entry is None:
            raise InputError(f"{place}: not a prompt's rewards; remove the line")
        prompt = self._prompts.setdefault(entry["row"], _Prompt(entry["prompt"], entry["source"]))
        prompt.visits[entry["group"]] = _Visit(*(entry[name] for name in _Visit._fields))


def _has_line_before(path: Path, offset: int, line: bytes) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(offset - len(line))
        return file.read(len(line)) == line
