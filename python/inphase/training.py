"""A training job: check everything, claim the folder, and hand over to the engine's loop."""

import gc
import math
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.data import Dataset, prompt_set, target_set
from inphase.dry_run import DryRun
from inphase.encoder import Encoder
from inphase.evaluation import evaluations_of
from inphase.files import read_records
from inphase.hooks import Hooks
from inphase.layouts import Layout, least_ranks
from inphase.messages import count, is_first_rank, say, show
from inphase.notes import Notes
from inphase.options import TrainOptions
from inphase.progress import Progress
from inphase.ranks import join, rank_count
from inphase.recipe import TrainCommandOptions, train_options
from inphase.rewards.reward import Reward
from inphase.rl_rules import unused_options
from inphase.rollouts import Rollouts, local_teacher
from inphase.run_folder import Metrics, MetricsLog, check_folder, claim_folder
from inphase.sampling import sampling_options
from inphase.saved_replies import SavedReplies
from inphase.schema import flag, parse_values
from inphase.slime.arguments import hook_arguments
from inphase.source import ModelSource
from inphase.stopping import StopRequest
from inphase.trackers import Trackers, check_trackers
from inphase.user_code import forget_files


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
            ranks = least_ranks(options)
        if options.out:
            check_folder(self._out)
        lacks_weights = self._is_dry and not any(Path(options.model).glob("*.safetensors"))
        self._source = ModelSource(options.model, options.random_weights or lacks_weights)
        self._layout = Layout.checked(options, ranks, self._source.folder, options.exact)
        self._sampling = sampling_options(options, self._source, options.group_size)
        self._encoder = encoder = Encoder(self._source, options)
        self._stop = StopRequest()
        self._teacher = local_teacher(options, self._source)
        check_trackers(options)
        forget_files()
        args = hook_arguments(options, self._source)
        self._rollouts: Rollouts | None = None
        self._data = self._read_data(encoder, args)
        self._evaluations = evaluations_of(options, self._source, args)
        steps_per_epoch = math.ceil(len(self._data.examples) / options.batch_size)
        self._steps = options.steps or (options.epochs or 1) * steps_per_epoch
        if not self._is_dry:
            self._source.fetch_weights()
            if self._teacher is not None:
                self._teacher.fetch_weights()
            self._notes = Notes.of_run(options, encoder, self._data)

    def run(self) -> list[Metrics]:
        if self._is_dry:
            self._introduce()
            if is_first_rank():
                show(DryRun(self._options, self._source, self._layout, self._data).report())
            return []
        stop = self._stop
        mesh = join(self._layout, self._options.device, self._options.collective_timeout)
        with ExitStack() as held:

            def claim() -> None:
                if is_first_rank():
                    held.enter_context(claim_folder(self._out))

            mesh.together(claim)
            run = self._open_run(mesh)
            log = MetricsLog(self._out, run.step, writes=is_first_rank())
            with stop.listening():
                finished = self._loop(run, mesh, log)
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

    def _read_data(self, encoder: Encoder, args: object) -> Dataset:
        """Also loads the user's code, which says what the rows must hold."""
        options, source = self._options, self._source
        reward = None
        if options.reward is not None:
            reward = Reward(options.reward, source, options, args, options.sample_ahead > 0)
        records = read_records(options.data, options.prompt_key)
        if options.algorithm == "sft":
            return target_set(options.data, records, encoder, on_demand=True)
        label_rule = reward.label_rule if reward else None
        data = prompt_set(
            options.data, records, encoder, options.max_new_tokens, label_rule, on_demand=True
        )
        self._rollouts = Rollouts(options, source, data, reward, args, self._stop)
        return data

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
            str(self._teacher.folder) if self._teacher else "",
        )
        self._introduce()
        if run.step:
            say("; ".join([f"resuming after step {run.step}", *changes]))
        return run

    def _introduce(self) -> None:
        options, layout = self._options, self._layout
        say(self._data.recognised)
        for evaluation in self._evaluations:
            say(evaluation.data.recognised)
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
        if layout.ranks > 1:
            say(f"{layout.ranks} ranks: DP {layout.dp} with {layout.flags}")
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
        is_idle = options.algorithm == "sft" and options.reward and not self._evaluations
        return [*unused_options(options), *(["reward"] if is_idle else [])]

    def _loop(self, run: _engine.Run, mesh: _engine.Mesh, log: MetricsLog) -> bool:
        with ExitStack() as held:
            if gc.get_freeze_count() == 0:  # or every few steps, a collection goes through torch
                gc.freeze()
                held.callback(gc.unfreeze)
            hooks = Hooks(
                model=run.model,
                mesh=mesh,
                data=self._data,
                rollouts=self._rollouts and held.enter_context(closing(self._rollouts)),
                evaluations=self._evaluations,
                eval_every=self._options.eval_every,
                steps=self._steps,
                log=log,
                progress=held.enter_context(Progress(run.step, self._steps)),
                stop=self._stop,
            )

            def start_tracking() -> None:
                if is_first_rank():
                    trackers = Trackers(self._options, self._out, self._notes.options)
                    hooks.trackers = held.enter_context(closing(trackers))
                    hooks.saved_replies = SavedReplies(self._out, run.step)

            try:
                mesh.together(start_tracking)
                mesh.together(lambda: hooks.before_run(run.step))
                return run.run(hooks.for_engine())
            except (_engine.Interrupted, KeyboardInterrupt):
                return False
