"""replies/ in a run's folder: some of each step's groups, as text with their rewards."""

import base64
import io
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.hf.images import shortened
from inphase.rewards.sample_maker import SampleMaker

FOLDER = "replies"
_THUMBNAIL_SIZE = 256, 256
_NAME = re.compile(r"step-(\d+)\.jsonl")


def reply_files(run: Path) -> dict[int, Path]:
    names = (_NAME.fullmatch(path.name) for path in (run / FOLDER).glob("step-*.jsonl"))
    return dict(sorted((int(name[1]), run / FOLDER / name[0]) for name in names if name))


class SavedReplies:
    def __init__(self, run: Path, last_step: int) -> None:
        """Steps after `last_step` were never saved and will be run again, so they are removed."""
        self._folder = run / FOLDER
        for step, path in reply_files(run).items():
            if step > last_step:
                path.unlink()

    def write(self, step: int, groups: list[dict[str, Any]]) -> None:
        if groups:
            self._folder.mkdir(exist_ok=True)
            lines = (json.dumps(group, default=repr) + "\n" for group in groups)
            (self._folder / f"step-{step:06}.jsonl").write_text("".join(lines), encoding="utf-8")


def describe(maker: SampleMaker, group: _engine.Group, advantages: list[float]) -> dict[str, Any]:
    samples = maker.samples_of(group)
    replies = []
    for segment, sample, extras, advantage in zip(
        group.samples, samples, maker.extras_of(group), advantages, strict=True
    ):
        ids = sample.tokens[len(sample.tokens) - sample.response_length :]
        runs = itertools.groupby(segment.versions)
        replies.append(
            {
                "response": sample.response if maker.tokenizer else _spelt(ids),
                "reward": _finite(segment.grade.reward),
                "advantage": _finite(advantage),
                "tokens": len(ids),
                "trained_tokens": sample.effective_response_length,
                "truncated": sample.truncated,
                "versions": [[version, len(list(run))] for version, run in runs],
                "failure": extras.get("failure"),
                "culprit": extras.get("culprit"),
                "numbers": extras.get("numbers", {}),
                **_thumbnails([x for x in segment.images if x.first_token >= len(group.prompt)]),
            }
        )
    tokenizer = maker.tokenizer
    return {
        "group": group.id,
        "row": maker.place_of(group),
        "prompt": shortened(tokenizer.decode(group.prompt)) if tokenizer else _spelt(group.prompt),
        **_thumbnails(group.images),
        "label": samples[0].label,
        "replies": replies,
    }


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


def _spelt(ids: list[int]) -> str:
    return " ".join(map(str, ids))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
