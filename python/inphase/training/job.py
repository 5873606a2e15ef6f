"""A training job: check everything, claim the folder, and hand over to the loop."""

import gc
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, chdir, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.adapter_base import kept_adapter
from inphase.config.named_sets import mixed_sets
from inphase.config.options import EvalOptions, TrainOptions
from inphase.config.plan_options import GPU_GIB
from inphase.config.preference_options import PREFERENCE_METHODS
from inphase.config.recipe import TrainCommandOptions, train_options
from inphase.config.rl_options import ALGORITHMS, is_url
from inphase.config.rl_rules import unused_options
from inphase.config.schema import flag, parse_values
from inphase.data.encoder import Encoder, mention_endless_template, stopping_where_taught
from inphase.data.named_fields import with_usual_names
from inphase.data.preferences import preference_set, preferences_at
from inphase.distributed.layouts import Layout, least_ranks
from inphase.distributed.lifeline import reporting_failures
from inphase.distributed.ranks import join, rank_count
from inphase.files import read_records
from inphase.hf.sampling import sampling_options
from inphase.hf.source import ModelSource
from inphase.planning.disk import require_disk_room
from inphase.planning.fitting import Plan
from inphase.planning.machine import as_planned, plan_here
from inphase.planning.sampler_tp import settle_sampler_tp
from inphase.planning.step import Step
from inphase.rewards.user_code import forget_files
from inphase.rollout.episodes.runners import Options, for_image_rows
from inphase.runs.best_checkpoint import BestCheckpoint
from inphase.runs.export_files import describe_export, export_files
from inphase.runs.metadata import RunMetadata
from inphase.runs.progress import Progress
from inphase.runs.prompt_log import cut_prompt_logs
from inphase.runs.run_folder import (
    Metrics,
    MetricsLog,
    began_sparing_experts,
    check_exports_vacant,
    check_folder,
    claim_folder,
    first_revision,
)
from inphase.runs.saved_replies import HELD_OUT, TRAINING, SavedReplies
from inphase.runs.starting_copies import (
    STARTING_MODEL,
    keep_adapter,
    kept_copy,
    may_be_replaced,
    update_copy,
)
from inphase.runs.trackers import Trackers, check_trackers
from inphase.runtime.messages import count, is_first_rank, say, show
from inphase.runtime.shell import interruptible_system
from inphase.runtime.stopping import StopRequest
from inphase.slime.sample import hook_arguments
from inphase.training.dry_run import DryRun
from inphase.training.evaluation import Evaluation, Scored, evaluations_of, score_named
from inphase.training.hooks import Hooks
from inphase.training.loop import run_steps
from inphase.training.loss_hook import LossHook
from inphase.training.preference_steps import PreferenceEvaluation, PreferenceSteps
from inphase.training.rollouts import Rollouts, given_reference, local_teacher
from inphase.training.stalls import StallWatch
from inphase.training.training_sets import (
    TrainingSet,
    as_one,
    contents_of,
    require_same_rows,
    shares,
)
from inphase.training.workload import least_weight_bytes, planned_work


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> list[dict[str, Any]]:
    """Train as `inphase train` does, with its flags as keywords. `reward` may be a function.

    Returns the metrics of every step. Bad input raises InputError. On Ctrl-C the run is saved
    and KeyboardInterrupt is raised; the same call then resumes it. A dry run has no steps.
    """
    path = None if recipe is None else os.fspath(recipe)
    return run_job(train_options(path, parse_values(TrainCommandOptions, options)))


def run_job(options: TrainOptions) -> list[Metrics]:
    with chdir(os.getcwd()), interruptible_system():  # comes back, wherever users' code has gone
        return Job(options).run()


class Job:
    """Making one checks all of its input, and writes nothing."""

    def __init__(self, options: TrainOptions) -> None:
        self._started_in = os.getcwd()
        self._out = Path(options.out)  # as the user wrote it, for messages
        self._folder = self._out.absolute()  # users' code may change the current directory
        self._is_dry = isinstance(options, TrainCommandOptions) and options.dry_run
        ranks = rank_count()
        if not self._is_dry:
            _engine.check_device(options.device)
        elif ranks == 1:  # a dry run plans for the GPUs and the ranks of another machine
            ranks = getattr(options, "gpus", None) or least_ranks(options)
        if options.out:
            check_folder(self._out)
        lacks_weights = self._is_dry and not any(Path(options.model).glob("*.safetensors"))
        copy = kept_copy(self._folder, options.model) if options.out else None
        revision = first_revision(self._folder, options.model) if options.out else None
        is_random = options.random_weights or lacks_weights
        self._source = ModelSource(
            options.model, is_random, copy, revision, options.algorithm == "reward-model"
        )
        options = self._source.completed(options)
        adapts_experts = options.lora_rank and options.lora_experts and self._source.info.experts
        if adapts_experts and options.out and began_sparing_experts(self._folder):
            say("routed experts take no adapter, as when this run began")
            options = replace(options, lora_experts=False)
        save_hf = options.save_hf and os.path.abspath(options.save_hf)
        self._options = replace(options, out=options.out and str(self._folder), save_hf=save_hf)
        # A run that has begun without dropout goes on without it.
        if not (options.out and _engine.checkpoint_folders(str(self._folder))):
            self._source.check_dropout(options)
        self._layout = Layout.checked(options, ranks, self._source.folder, options.exact)
        self._encoder = Encoder(self._source, options)
        self._stop = StopRequest()
        self._teacher = local_teacher(options, self._source, self._is_dry)
        self._reference = given_reference(options, self._source, self._is_dry)
        check_trackers(options)
        forget_files()
        args = hook_arguments(self._options, self._source)
        self._sets = sets = [
            TrainingSet(each, self._options, self._source, args, self._is_dry)
            for each in mixed_sets(options)
        ]
        self._reward_models = [model for x in sets if x.reward for model in x.reward.models]
        with chdir(self._started_in):
            for each in sets:
                each.read(self._encoder)
        self._data = as_one(sets)
        if options.is_offline and options.algorithm != "reward-model":
            mention_endless_template(self._encoder)
        as_given = self._options
        if options.adapter and options.out and (adapter := kept_adapter(self._folder)):
            self._options = replace(self._options, adapter=adapter)
        self._options = options = stopping_where_taught(self._options, self._encoder)
        if self._data.has_images:
            self._options = options = for_image_rows(options)
        self._sampling = sampling_options(options, self._source, options.group_size)
        self._rollouts: Rollouts | None = None
        if not options.is_offline:
            self._rollouts = Rollouts(options, self._source, self._data, sets, args, self._stop)
        self._loss = LossHook(options.loss_hook, options, args) if options.loss_hook else None
        with chdir(self._started_in):
            self._evaluations = evaluations_of(options, partial(self._evaluation, args))
        self._best_by = score_named(options.keep_best, self._evaluations)
        self._best: BestCheckpoint | None = None
        if options.vision == "auto" and any(each.data.has_images for each in self._evaluations):
            self._options = replace(options, vision="frozen")
        if self._options.vision != "auto":
            self._check_vision()
        steps_per_epoch = math.ceil(len(self._data.examples) / options.batch_size)
        self._steps = options.steps or (options.epochs or 1) * steps_per_epoch
        if not self._is_dry:
            self._source.fetch_weights()
            for scorer in filter(None, (self._teacher, self._reference)):
                scorer.fetch_weights()
            for model in self._reward_models:
                model.source.fetch_weights()
            with chdir(self._started_in):
                self._metadata = RunMetadata.of_run(
                    as_given, self._encoder, self._data, options.stop_token_ids, self._contents()
                )

    def run(self) -> list[Metrics]:
        self._settle_layout()
        if self._is_dry:
            self._introduce()
            if is_first_rank():
                dry = DryRun(
                    self._options,
                    self._source,
                    self._layout,
                    self._data,
                    self._teacher,
                    self._steps,
                )
                show(dry.report(self._reward_trials()))
            return []
        stop, options, size = self._stop, self._options, self._source.info.parameter_count
        with_muon = options.optimizer == "muon"
        plan = self._plan()
        with (
            join(self._layout, options.device, options.collective_timeout, size, with_muon) as mesh,
            ExitStack() as held,
        ):

            def claim() -> None:
                if is_first_rank():
                    held.enter_context(claim_folder(self._folder))
                    require_disk_room(plan.step, self._folder, self._steps, size)

            mesh.together(lambda: require_same_rows(self._sets, mesh))
            mesh.together(claim)
            run = self._open_run(mesh, as_planned(options, plan))
            mesh.together(lambda: self._load_reward_model(mesh))
            log = MetricsLog(self._folder, run.step, writes=is_first_rank())
            with stop.listening():
                finished = self._loop(run, mesh, log)
                if finished:
                    self._describe_exports(run.step, is_last=True)
            if not finished:
                with suppress(OSError):  # after SIGHUP there is no terminal
                    say(f"stopped: {self._what_is_saved(run)}")
        if not finished:
            stop.pass_on()
        if skipped := sum(bool(entry.get("train/skipped")) for entry in log.steps):
            say(f"{skipped} of {count(self._steps, 'step')} skipped an update that was not finite")
        if options.merge:
            say(f"the trained model is in {self._out / 'model'}")
        if options.has_adapter:
            say(f"the adapter alone is in {self._out / 'adapter'}")
        if self._best is not None:
            say(self._best.summary(self._out, next(iter(log.steps), {})))
        if stop.is_set():
            stop.pass_on()
        return log.steps

    def _settle_layout(self) -> None:
        options = self._options
        samples_replies = not (options.is_offline or options.has_engines)
        if samples_replies or any(each.samples for each in self._evaluations):
            folders = self._source.folder, self._teacher.folder if self._teacher else None
            gpu_gib = GPU_GIB if self._is_dry else None
            self._layout = settle_sampler_tp(self._layout, options, *folders, gpu_gib)

    def _tried_once_if_dry(self, options: Options) -> Options:
        return replace(options, reward_retries=0) if self._is_dry else options

    def _reward_trials(self) -> list[str]:
        own = self._rollouts.trials(self._source.stop_tokens) if self._rollouts else []
        tried = self._options.reward if self._rollouts else None
        return [text for text in (*own, *(x.trial(tried) for x in self._evaluations)) if text]

    def _plan(self) -> Plan:
        options, teacher = self._options, self._teacher.folder if self._teacher else None
        work = planned_work(options, self._data)
        step = Step(options, self._source.folder, teacher, self._layout, work)
        scorers = sum(least_weight_bytes(each.source) for each in self._reward_models)
        return plan_here(step, scorers, may_grow=not (options.has_engines or scorers))

    def _check_vision(self) -> None:
        for source in filter(None, (self._source, self._teacher, self._reference)):
            if not source.info.has_vision_tower:
                raise InputError(f"the run takes images, but {source.why_no_images}")
        if is_url(self._options.teacher):
            raise InputError("images cannot be sent to a --teacher at a URL; give its folder")

    def _contents(self) -> dict[str, str]:
        found = contents_of(self._sets, salt=self._data.fingerprint)
        if self._teacher is not None:
            found["teacher"] = self._teacher.fingerprint()
        if self._reference is not None:
            found["reference"] = self._reference.fingerprint()
        held_out = [each.data.fingerprint for each in self._evaluations]
        if self._options.eval_data is not None:
            found["eval_data"] = held_out.pop(0)
        return found | {"eval_sets": " ".join(held_out)}

    def _describe_exports(self, step: int, is_last: bool) -> None:
        options = self._options
        folders = [self._folder / "model", self._folder / "adapter"] if is_last else []
        if options.save_hf and (is_last or (options.save_every and step % options.save_every == 0)):
            folders.append(Path(options.save_hf.replace("{rollout_id}", str(step - 1))))
        for folder in filter(Path.is_dir, folders if is_first_rank() else []):
            describe_export(folder, self._metadata, step)

    def _what_is_saved(self, run: _engine.Run) -> str:
        if checkpoint := _engine.latest_checkpoint(self._options.out):
            return f"step {checkpoint.step} is saved, and the same command resumes from it"
        return "no step could be saved" if run.step else "no step was finished"

    def _evaluation(self, args: object, options: EvalOptions, name: str) -> Scored:
        algorithm = self._options.algorithm
        if algorithm not in PREFERENCE_METHODS or options.reward or options.episode_options:
            if algorithm == "reward-model":
                raise InputError("a reward model writes no replies, so no set can take a reward")
            keeps_replies = self._options.save_groups > 0
            return Evaluation(
                self._tried_once_if_dry(options), self._source, name, args, keeps_replies
            )
        stored = read_records(options.data, options.prompt_key, held_out=True)
        records = with_usual_names(stored, options)
        encoder = Encoder(self._source, options)
        return PreferenceEvaluation(name, preference_set(options.data, records, encoder, algorithm))

    def _load_reward_model(self, mesh: _engine.Mesh) -> None:
        """Before the sampler's cache and the activations share out the memory that is left."""
        for model in self._reward_models if mesh.gives_rewards else []:
            model.load()

    def _preference_step(self, run: _engine.Run) -> Callable[[], Metrics] | None:
        if self._options.algorithm not in PREFERENCE_METHODS:
            return None

        def check_start() -> None:
            source, metadata = self._reference or self._start, self._metadata
            expected = metadata.contents.get("reference", metadata.model_fingerprint)
            if source.fingerprint() != expected:
                raise InputError(
                    f"{source.name} has changed since the run began, and it is the reference; "
                    "put it back, and the same command resumes"
                )

        read = partial(preferences_at, self._data)
        steps = PreferenceSteps(run, read, self._stop.is_set, check_start)
        for evaluation in self._evaluations:
            if isinstance(evaluation, PreferenceEvaluation):
                evaluation.steps = steps
        return steps.step

    def _open_run(self, mesh: _engine.Mesh, options: TrainOptions) -> _engine.Run:
        checkpoint = _engine.latest_checkpoint(options.out)
        if not options.merge and (self._folder / "model").exists():
            raise InputError(f"--no-merge would leave {self._out / 'model'} outdated; move it away")
        if checkpoint is None and any((self._folder / x).exists() for x in ("model", "adapter")):
            raise InputError(
                f"{self._out} holds a trained model but no checkpoint to resume from, "
                "and a new run would replace that model; use a new --out"
            )
        changes = [] if checkpoint is None else self._check_resume(checkpoint)
        before = checkpoint and RunMetadata.of_checkpoint(checkpoint).options.get("save_hf")
        if options.save_hf and options.save_hf != before:
            check_exports_vacant(options.save_hf, self._folder)
        self._start = source = self._lasting_source(mesh)
        is_copy = source.folder == self._folder / STARTING_MODEL
        with chdir(self._started_in):
            if checkpoint is None:
                keep = partial(keep_adapter, options.adapter, self._folder)
                mesh.together(lambda: keep() if is_first_rank() else None)
            run = _engine.Run(
                str(source.folder),
                options.out,
                replace(options, reference=str(self._reference.folder))
                if self._reference
                else options,
                self._sampling,
                self._steps,
                len(self._data.examples),
                self._metadata.to_json(),
                str(source.folder) if is_copy else source.name,
                mesh,
                str(self._teacher.folder) if self._teacher else "",
                export_files(source, self._metadata),
                [(len(each.data.examples), each.weight) for each in self._sets],
            )
        self._introduce()
        for remark in run.remarks:
            say(remark)
        if run.step == self._steps:
            say(f"all of the {count(run.step, 'step')} had been trained before")
        elif run.step:
            say("; ".join([f"resuming after step {run.step}", *changes]))
        return run

    def _lasting_source(self, mesh: _engine.Mesh) -> ModelSource:
        """The starting model, in a place where no other run replaces it."""
        source = self._source
        if source.folder.resolve() == (self._folder / STARTING_MODEL).resolve():
            return source
        mesh.together(lambda: update_copy(source, self._folder) if is_first_rank() else None)
        if not may_be_replaced(source):
            return source
        folder = str(self._folder / STARTING_MODEL)
        copy = ModelSource(source.name, source.random_weights, folder, may_score=True)
        if copy.fingerprint() != self._metadata.model_fingerprint:
            raise InputError(f"{source.name} was replaced while this run was starting; start again")
        return copy

    def _introduce(self) -> None:
        options, layout = self._options, self._layout
        for line in self._data.recognised.split("\n"):
            say(line)
        for evaluation in self._evaluations:
            say(evaluation.data.recognised)
        rows = len(self._data.examples)
        say(
            f"{options.algorithm} on {count(rows, 'row')} for {count(self._steps, 'step')}: "
            f"{self._source.info.model_type} with {self._source.info.parameter_count:,} "
            f"parameters, {options.dtype} on {options.device}"
        )
        if options.data_sets:
            batches = math.ceil(rows / options.batch_size)  # an epoch's last one may be short
            epochs, more = divmod(self._steps, batches)
            say(shares(self._sets, epochs * rows + more * options.batch_size))
        if layout.ranks > 1:
            say(f"{layout.ranks} ranks: DP {layout.dp} with {layout.flags}")
        if unused := self._unused_options():
            say(f"without effect in this run: {', '.join(map(flag, unused))}")

    def _check_resume(self, checkpoint: _engine.CheckpointInfo) -> list[str]:
        """Refuse what cannot carry on from the checkpoint, and return the other changes."""
        saved = RunMetadata.of_checkpoint(checkpoint)
        if conflicts := self._metadata.conflicts_with(saved):
            raise InputError(
                f"cannot resume {self._out}: {'; '.join(conflicts)}. Use a new --out to start anew"
            )
        if checkpoint.step > self._steps:
            raise InputError(
                f"{self._out} is already at step {checkpoint.step}, "
                f"past the {count(self._steps, 'step')} asked for"
            )
        if checkpoint.step == self._steps and (changes := self._metadata.changes_to_result(saved)):
            raise InputError(
                f"{self._out} has finished its {count(self._steps, 'step')} with other settings: "
                f"{'; '.join(changes)}. Use a new --out to start anew, or raise --steps to go on"
            )
        return self._metadata.changes_from(saved)

    def _unused_options(self) -> list[str]:
        options = self._options
        is_idle = options.is_offline and options.reward and not self._evaluations
        return [*unused_options(options), *(["reward"] if is_idle else [])]

    def _loop(self, run: _engine.Run, mesh: _engine.Mesh, log: MetricsLog) -> bool:
        with ExitStack() as held:
            if gc.get_freeze_count() == 0:  # or every few steps, a collection goes through torch
                gc.freeze()
                held.callback(gc.unfreeze)
            algorithm = ALGORITHMS.get(self._options.algorithm)
            hooks = Hooks(
                model=run.model,
                mesh=mesh,
                data=self._data,
                rollouts=self._rollouts and held.enter_context(closing(self._rollouts)),
                preference_step=self._preference_step(run),
                loss=self._loss,
                evaluations=self._evaluations,
                eval_every=self._options.eval_every,
                steps=self._steps,
                log=log,
                progress=held.enter_context(Progress(run.step, self._steps)),
                stop=self._stop,
                stalls=StallWatch(self._steps),
                has_critic=algorithm is not None and algorithm.has_critic,
                keeps_best=self._options.keep_best is not None,
                save=run.save,
                describe_exports=partial(self._describe_exports, is_last=False),
            )

            def start_tracking() -> None:
                if is_first_rank():
                    trackers = Trackers(self._options, self._folder, self._metadata.options)
                    hooks.trackers = held.enter_context(closing(trackers))
                    hooks.saved_replies = SavedReplies(self._folder / TRAINING, run.step)
                    hooks.held_out_replies = SavedReplies(self._folder / HELD_OUT, run.step)
                    cut_prompt_logs(self._folder, run.step)
                    if self._best_by is not None:
                        self._best = hooks.best = BestCheckpoint(self._folder, *self._best_by)

            try:
                with reporting_failures():
                    mesh.together(start_tracking)
                    mesh.together(lambda: hooks.before_run(run.step))
                    return run_steps(run, hooks.for_loop())
            except (_engine.Interrupted, KeyboardInterrupt):
                return False
