"""A training job: check everything, claim the folder, and hand over to the engine's loop."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.data import Dataset, prompt_set, target_set
from inphase.dry_run import DryRun
from inphase.encoder import Encoder
from inphase.evaluation import Evaluation
from inphase.files import read_records
from inphase.hooks import Hooks
from inphase.layouts import Layout
from inphase.messages import count, is_first_rank, say, show
from inphase.notes import Notes
from inphase.options import GrpoOptions, TrainOptions
from inphase.progress import Progress
from inphase.ranks import join, rank_count
from inphase.recipe import TrainCommandOptions, train_options
from inphase.rewards import Reward
from inphase.run_folder import Metrics, MetricsLog, check_folder, claim_folder
from inphase.sampling import sampling_options
from inphase.schema import flag, options_of, parse_values, with_defaults
from inphase.source import ModelSource
from inphase.stopping import StopRequest


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> list[dict[str, Any]]:
    """Train as `inphase train` does, with its flags as keywords. `reward` may be a function.

    Returns the metrics of every step. Bad input raises InputError. On Ctrl-C the run is saved
    and KeyboardInterrupt is raised; the same call then resumes it. A dry run has no steps.
    """
    path = None if recipe is None else os.fspath(recipe)
    return Job(train_options(path, parse_values(TrainCommandOptions, options))).run()


class Job:
    """Making one checks all of its input, and writes nothing."""

    def __init__(self, options: TrainOptions) -> None:
        self._options = options
        self._is_dry = isinstance(options, TrainCommandOptions) and options.dry_run
        self._out = Path(options.out)
        ranks = rank_count()
        if not self._is_dry:
            _engine.check_device(options.device)
        elif ranks == 1:  # a dry run plans for the GPUs and the ranks of another machine
            ranks = options.tp * options.cp * options.pp
        if options.out:
            check_folder(self._out)
        lacks_weights = self._is_dry and not any(Path(options.model).glob("*.safetensors"))
        self._source = ModelSource(options.model, options.random_weights or lacks_weights)
        self._layout = Layout.checked(options, ranks, self._source.folder, options.exact)
        self._sampling = sampling_options(options, self._source, options.group_size)
        self._encoder = encoder = Encoder(self._source, options)
        reward = None if options.reward is None else Reward(options.reward, self._source)
        self._reward = reward if options.algorithm == "grpo" else None
        self._data = self._read_data(encoder)
        self._evaluation = None
        if options.eval_data is not None:
            self._evaluation = Evaluation(
                options.eval_data, encoder, reward, options, options.eval_temperature
            )
        steps_per_epoch = math.ceil(len(self._data.examples) / options.batch_size)
        self._steps = options.steps or (options.epochs or 1) * steps_per_epoch
        if not self._is_dry:
            self._source.fetch_weights()
            self._notes = Notes.of_run(options, encoder, self._data)

    def run(self) -> list[Metrics]:
        if self._is_dry:
            self._introduce()
            if is_first_rank():
                show(DryRun(self._options, self._source, self._layout, self._data).report())
            return []
        stop = StopRequest()
        mesh = join(self._layout, self._options.device, self._options.collective_timeout)
        with ExitStack() as held:

            def claim() -> None:
                if is_first_rank():
                    held.enter_context(claim_folder(self._out))

            mesh.together(claim)
            run = self._open_run(mesh)
            log = MetricsLog(self._out, run.step, writes=is_first_rank())
            with stop.listening():
                finished = self._loop(run, mesh, log, stop)
            if not finished:
                saved = f"step {run.step} is saved, and the same command resumes from it"
                say(f"stopped: {saved if run.step else 'no step was finished'}")
                stop.pass_on()
            if is_first_rank():
                self._notes.add_template_to(self._out / "model")
        if skipped := sum(bool(entry.get("train/skipped")) for entry in log.steps):
            say(f"{skipped} of {count(self._steps, 'step')} skipped an update that was not finite")
        say(f"the trained model is in {self._out / 'model'}")
        if self._options.lora_rank or self._options.adapter:
            say(f"its adapter alone is in {self._out / 'adapter'}")
        if stop.is_set():
            stop.pass_on()
        return log.steps

    def _read_data(self, encoder: Encoder) -> Dataset:
        options = self._options
        records = read_records(options.data, options.prompt_key)
        if self._reward is None:
            return target_set(options.data, records, encoder, on_demand=True)
        check_label = self._reward.check_label
        return prompt_set(
            options.data, records, encoder, options.max_new_tokens, check_label, on_demand=True
        )

    def _open_run(self, mesh: _engine.Mesh) -> _engine.Run:
        options = self._options
        checkpoint = _engine.latest_checkpoint(options.out)
        if checkpoint is None and (self._out / "model").exists():
            raise InputError(
                f"{self._out} holds a trained model but no checkpoint to resume from, "
                "and a new run would replace that model; use a new --out"
            )
        changes = [] if checkpoint is None else self._check_resume(checkpoint)
        rows = len(self._data.examples)
        folder, notes = str(self._source.folder), self._notes.to_json()
        run = _engine.Run(
            folder,
            options.out,
            options,
            self._sampling,
            self._steps,
            rows,
            notes,
            self._source.name,
            mesh,
        )
        self._introduce()
        if run.step:
            say("; ".join([f"resuming after step {run.step}", *changes]))
        return run

    def _introduce(self) -> None:
        options, layout = self._options, self._layout
        say(self._data.recognised)
        if self._evaluation is not None:
            say(self._evaluation.data.recognised)
        ending = self._encoder.unstopped_ending()
        if ending is not None and ending not in options.stop_token_ids:
            say(
                f"the chat template ends a reply with the token {ending}, at which this model "
                f"does not stop; to sample from it, pass --stop-token-ids {ending}"
            )
        rows = len(self._data.examples)
        say(
            f"{options.algorithm} on {count(rows, 'row')} for {count(self._steps, 'step')}: "
            f"{self._source.info.model_type} with {self._source.info.parameter_count:,} "
            f"parameters, {options.dtype} on {options.device}"
        )
        if (ranks := layout.dp * layout.tp * layout.cp * layout.pp) > 1:
            say(f"{ranks} ranks: DP {layout.dp} with {layout.flags}")
        if unused := self._unused_options():
            say(f"without effect in this run: {', '.join(map(flag, unused))}")

    def _check_resume(self, checkpoint: _engine.CheckpointInfo) -> list[str]:
        """Refuse what cannot carry on from the checkpoint, and return the other changes."""
        saved = Notes.of_checkpoint(checkpoint)
        if conflicts := self._notes.conflicts_with(saved):
            raise InputError(
                f"cannot resume {self._out}: {'; '.join(conflicts)}. Use a new --out to start anew"
            )
        if checkpoint.step > self._steps:
            raise InputError(
                f"{self._out} is already at step {checkpoint.step}, "
                f"past the {count(self._steps, 'step')} asked for"
            )
        return self._notes.changes_from(saved)

    def _unused_options(self) -> list[str]:
        options = self._options
        if options.algorithm == "grpo":
            return []
        defaults = with_defaults(GrpoOptions, {"eps_clip": options.eps_clip})
        names = [n for n in options_of(GrpoOptions) if getattr(options, n) != getattr(defaults, n)]
        return [*names, "reward"] if options.reward and self._evaluation is None else names

    def _loop(
        self, run: _engine.Run, mesh: _engine.Mesh, log: MetricsLog, stop: StopRequest
    ) -> bool:
        with Progress(run.step, self._steps) as progress:
            hooks = Hooks(
                model=run.model,
                data=self._data,
                reward=self._reward,
                evaluation=self._evaluation,
                group_size=self._options.group_size,
                eval_every=self._options.eval_every,
                steps=self._steps,
                log=log,
                progress=progress,
                stop=stop,
            )
            try:
                mesh.together(lambda: hooks.before_run(run.step))
                return run.run(hooks)
            except (_engine.Interrupted, KeyboardInterrupt):
                return False
