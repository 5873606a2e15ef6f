"""Replies as text with their rewards: some of each step's groups, and all held-out ones."""

import base64
import io
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.hf.images import shortened
from inphase.rewards.sample_maker import Extras, SampleMaker
from inphase.rewards.tally import data_source_of

TRAINING, HELD_OUT = "replies", "held-out"
_THUMBNAIL_SIZE = 256, 256
_NAME = re.compile(r"step-(\d+)\.jsonl")

Described = dict[str, Any]


def reply_files(folder: Path) -> dict[int, Path]:
    names = (_NAME.fullmatch(path.name) for path in folder.glob("step-*.jsonl"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


class SavedReplies:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Steps after `last_step` were never saved and will be run again, so they are removed."""
        self._folder = folder
        for step, path in reply_files(folder).items():
            if step > last_step:
                path.unlink()

    def write(self, step: int, groups: list[Described]) -> None:
        if groups:
            self._folder.mkdir(exist_ok=True)
            write_groups(self._folder / f"step-{step:06}.jsonl", groups)


def write_groups(path: Path, groups: Sequence[Described]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(group, default=repr) + "\n" for group in groups)


def describe(
    maker: SampleMaker,
    group: _engine.Group,
    grades: list[_engine.Grade],
    advantages: list[float] | None = None,
) -> Described:
    """Held-out replies have no advantages."""
    samples = maker.samples_of(group)
    replies = []
    for segment, sample, grade, extras, advantage in zip(
        group.samples,
        samples,
        grades,
        maker.extras_of(group, grades),
        advantages or [math.nan] * len(samples),
        strict=True,
    ):
        ids = sample.tokens[len(sample.tokens) - sample.response_length :]
        runs = itertools.groupby(segment.versions)
        reply = {
            "response": sample.response if maker.tokenizer else _text(maker, ids),
            "reward": _finite(grade.reward),
            "correct": extras.get("is_right", False),
            "numbers": extras.get("numbers", {}),
            "advantage": _finite(advantage),
            "tokens": len(ids),
            "trained_tokens": sample.effective_response_length,
            "truncated": sample.truncated,
            "versions": [[version, len(list(run))] for version, run in runs],
            "failure": extras.get("failure"),
            "culprit": extras.get("culprit"),
        }
        if "turns" in extras:
            reply |= {"episode": segment.member, "transcript": _turns(maker, sample.tokens, extras)}
        shown = len(group.prompt) if group.images else 0  # with the group's prompt
        replies.append(reply | _thumbnails([x for x in segment.images if x.first_token >= shown]))
    return {
        "group": group.id,
        "row": maker.place_of(group),
        "source": data_source_of(maker.data.examples[group.row].metadata),
        "prompt": shortened(_text(maker, group.prompt)),
        **_thumbnails(group.images),
        "label": samples[0].label,
        "replies": replies,
    }


def _turns(maker: SampleMaker, tokens: list[int], extras: Extras) -> list[dict[str, Any]]:
    """From the ids that the model was given, and not from the messages that they stand for."""
    edges = itertools.pairwise([0, *itertools.accumulate(extras["turns"])])
    return [
        {"text": shortened(_text(maker, tokens[start:end])), "sampled": place % 2 == 1}
        for place, (start, end) in enumerate(edges)
    ]


def _thumbnails(images: list[_engine.Image]) -> dict[str, list[str]]:
    if not images:
        return {}
    from PIL import Image  # slow to import, and text does without it

    urls = []
    for image in images:
        small, file = Image.fromarray(image.pixels.numpy()), io.BytesIO()
        small.thumbnail(_THUMBNAIL_SIZE)
        small.save(file, "JPEG")
        urls.append("data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode())
    return {"images": urls}


def _text(maker: SampleMaker, ids: list[int]) -> str:
    return maker.tokenizer.decode(ids) if maker.tokenizer else " ".join(map(str, ids))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
