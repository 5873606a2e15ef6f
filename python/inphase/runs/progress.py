"""Shows how a run is going: a live bar on a terminal, and plain lines in a log."""

import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from inphase.runtime.messages import is_first_rank, say

_SECONDS_BETWEEN_LINES = 5.0
_STEPS_AVERAGED = 20


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._recent: deque[tuple[float, int]] = deque(maxlen=_STEPS_AVERAGED)
        self._last_line_at = -math.inf
        # Messages quote paths and replies, whose brackets and colons are not markup.
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._is_live = is_first_rank() and sys.stderr.isatty() and console.is_interactive
        self._bar = Bar(
            BarColumn(bar_width=16),
            TextColumn("{task.description}", markup=False),
            console=console,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(f"step {done}/{total}", total=total, completed=done)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._bar.stop()

    def step(self, step: int, metrics: Mapping[str, float], seconds: float, tokens: int) -> None:
        self._recent.append((seconds, tokens))
        recent_seconds = sum(seconds for seconds, _ in self._recent)
        rate = sum(tokens for _, tokens in self._recent) / recent_seconds
        left = (self._total - step) * recent_seconds / len(self._recent)
        if "train/opd_reverse_kl" in metrics and not metrics["rollout/raw_reward"]:
            score = f"KL to the teacher {metrics['train/opd_reverse_kl']:.4f}"
        elif "rollout/raw_reward" in metrics:
            score = f"reward {metrics['rollout/raw_reward']:.3f}"
        else:
            score = f"loss {metrics['train/loss']:.4f}"
            if "train/rewards/accuracies" in metrics:
                score += f"  accuracy {metrics['train/rewards/accuracies']:.2f}"
        line = (
            f"step {step}/{self._total}  {score}  {rate:,.0f} tokens/s  "
            f"{timedelta(seconds=round(left))} left"
        )
        if self._is_live:
            self._bar.update(self._task, completed=step, description=line)
        elif step == self._total or time.monotonic() >= self._last_line_at + _SECONDS_BETWEEN_LINES:
            self._last_line_at = time.monotonic()
            say(line)
