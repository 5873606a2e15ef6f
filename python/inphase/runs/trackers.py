"""Copies of a run's metrics for TensorBoard and Weights & Biases. metrics.jsonl is the record."""

import importlib.util
import math
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.config.rl_options import TrackingOptions
from inphase.runtime.messages import first_line, say


def check_trackers(options: TrackingOptions) -> None:
    if options.wandb_project and importlib.util.find_spec("wandb") is None:
        raise InputError("--wandb-project needs the wandb package: pip install wandb")
    if options.wandb_name and not options.wandb_project:
        raise InputError("--wandb-name needs --wandb-project")


class Trackers:
    def __init__(self, options: TrackingOptions, run: Path, config: dict[str, Any]) -> None:
        self._options = options
        self._run = run
        self._board: Any = None
        self._wandb = self._join_wandb(config) if options.wandb_project else None

    def log(self, step: int, metrics: Mapping[str, float], amends: bool = False) -> None:
        """With `amends`, the step was logged before, and these are added to it."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if self._options.tensorboard:
            self._log_for_tensorboard(step, finite, first_new_step=step + amends)
        if self._wandb is not None:
            try:
                self._wandb.log({"step": step, **finite})
            except Exception as error:  # weeks of training must not end with a dashboard
                say(f"Weights & Biases failed, and gets no more steps: {first_line(error)}")
                self._wandb = None

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        if self._wandb is not None:
            self._wandb.finish()

    def _log_for_tensorboard(
        self, step: int, metrics: Mapping[str, float], first_new_step: int
    ) -> None:
        from tensorboardX import FileWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        if self._board is None:
            # Files are read in the order of their names, which begin with the second.
            self._board = FileWriter(str(self._run / "tensorboard"), filename_suffix=f".{step:09}")
            # This makes TensorBoard drop what a crashed run had logged from this step on.
            self._board.add_event(
                Event(session_log=SessionLog(status=SessionLog.START)), first_new_step
            )
        # The writer's own add_scalar would change names such as pass@1.
        values = [Summary.Value(tag=name, simple_value=x) for name, x in metrics.items()]
        self._board.add_summary(Summary(value=values), step)
        self._board.flush()

    def _join_wandb(self, config: dict[str, Any]) -> Any:
        import wandb

        # A resumed run keeps its id, and a new run in the same folder gets another.
        marker = self._run / "wandb-id"
        is_new = not marker.exists()
        id = secrets.token_hex(8) if is_new else marker.read_text().strip()
        name = self._options.wandb_name or os.environ.get("WANDB_NAME")
        try:
            run = wandb.init(
                project=self._options.wandb_project,
                name=name or self._run.resolve().name,
                id=id,
                resume="allow",
                dir=self._run,
                config=config,
                # It would store the command line and the terminal's text, and any key in them.
                settings=wandb.Settings(x_disable_meta=True, console="off"),
            )
        except Exception as error:  # the library's errors share no base
            raise InputError(f"cannot start Weights & Biases: {first_line(error)}") from error
        marker.write_text(id)
        run.define_metric("*", step_metric="step")
        return run
