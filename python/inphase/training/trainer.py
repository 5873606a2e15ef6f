"""`inphase.Trainer`: the engine's training steps, for a loop of the user's own."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from inphase import _engine
from inphase._engine import EngineError, InputError
from inphase.config.options import ExportOptions, TrainerOptions, TrainOptions
from inphase.config.rl_options import ALGORITHMS, CorrectionOptions, PolicyOptions
from inphase.config.schema import options_of, parse_values, with_defaults
from inphase.data.encoder import Encoder
from inphase.distributed.layouts import Layout
from inphase.distributed.lifeline import reporting_failures
from inphase.distributed.ranks import from_first_rank, join, rank_count
from inphase.hf.sampling import engine_settings
from inphase.hf.source import ModelSource
from inphase.model import IdReader, Ids, Reply, outside_inference_mode, token_ids
from inphase.planning.machine import as_planned, plan_here
from inphase.planning.sampler_tp import as_run, settle_sampler_tp
from inphase.planning.step import Step, Workload
from inphase.runs.export_files import describe_export, export_files
from inphase.runs.metadata import RunMetadata
from inphase.runtime.messages import brief, say, suggestion
from inphase.training.row_tokenizer import RowTokenizer
from inphase.training.trainer_rows import Row, TrainerRows

Folder = str | os.PathLike[str]
CustomLoss = Callable[[list[torch.Tensor]], torch.Tensor]

# Of the Trainer's options, these belong to a loop, and here the user writes that.
_OF_A_LOOP = (
    "lr_schedule",
    "min_lr",
    "warmup_steps",
    "warmup_fraction",
    "decay_steps",
    "loss_mean",
    "routing_replay",
)
_USUAL_WORK = Workload(prompts=64, prompt_tokens=1024, longest=1024)  # the rows are not known yet
_OF_TRAIN = options_of(TrainOptions)
_UNCLIPPED = {"algorithm": "ppo", "eps_clip": 1.0, "eps_clip_high": 1e30}


@dataclass(frozen=True)
class ForwardResult:
    logprobs: list[list[float]]  # for each row, of every token but the first


@dataclass(frozen=True)
class BackwardResult(ForwardResult):
    loss: float
    metrics: dict[str, float]  # under the names that a run gives them; sums, as the loss is


@dataclass(frozen=True)
class StepResult:
    grad_norm: float  # before clipping
    skipped: bool  # the gradient was not finite, so nothing has changed


class Trainer:
    """A model with its optimizer and its sampler. `options` are those of `inphase train`.

    Under torchrun, every rank makes the same calls with the same arguments, and gets the same
    results. One thread at a time may use it.
    """

    @outside_inference_mode
    def __init__(self, model: Folder, **options: Any) -> None:
        for name in options.keys() & _OF_TRAIN:
            if name in _OF_A_LOOP or name not in options_of(TrainerOptions):
                raise InputError(f"{name} is an option of `inphase train`'s loop, not of a Trainer")
        given = with_defaults(
            TrainerOptions, parse_values(TrainerOptions, options | {"model": model})
        )
        _engine.check_device(given.device)
        self._source = source = ModelSource(given.model, given.random_weights)
        self._options = given = source.completed(given)
        source.check_dropout(given)
        layout = Layout.checked(given, rank_count(), source.folder, given.exact)
        self._encoder = Encoder(source, given)
        self.tokenizer = RowTokenizer(self._encoder)
        source.fetch_weights()
        self._metadata = RunMetadata.of_trainer(given, self._encoder)
        self._sample_calls = 0
        layout = settle_sampler_tp(layout, given, source.folder)
        step = Step(as_run(given), source.folder, None, layout, _USUAL_WORK, is_own_loop=True)
        planned = as_planned(given, plan_here(step, may_grow=False))
        with ExitStack() as held:
            timeout, size = given.collective_timeout, source.info.parameter_count
            with_muon = given.optimizer == "muon"
            self._mesh = held.enter_context(join(layout, given.device, timeout, size, with_muon))
            self._trainer = _engine.Trainer(str(source.folder), planned, self._mesh)
            weakref.finalize(self, held.pop_all().close)
        self._has_tower = given.vision != "auto"

    @property
    def updates(self) -> int:
        """How many times `optim_step` has changed the weights, also before a `load`."""
        return self._trainer.updates

    @outside_inference_mode
    @reporting_failures(EngineError)
    def sample(
        self,
        prompts: Iterable[Ids],
        n: int = 1,
        max_new_tokens: int | Iterable[int] | None = None,
        temperature: float = 1.0,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        stop_tokens: Iterable[int] | None = None,
        seed: int | None = None,
    ) -> list[list[Reply]]:
        """`n` replies to each prompt of ids. Without a `seed`, each call draws anew.

        `max_new_tokens` may be one limit for each prompt. `stop_tokens` replaces the usual ones.
        """
        known, info = _OF_TRAIN, self._source.info
        ids, images = self._reader.read(prompts, "prompts")
        limit = known["max_new_tokens"].default if max_new_tokens is None else max_new_tokens
        plain: Any = limit.tolist() if hasattr(limit, "tolist") else limit
        is_list = isinstance(plain, Iterable) and not isinstance(plain, str)
        limits = list(plain) if is_list else [plain] * len(ids)
        if len(limits) != len(ids):
            raise InputError(f"max_new_tokens has {len(limits)} limits for {len(ids)} prompts")
        rows = []
        for index, (prompt, own) in enumerate(zip(ids, limits, strict=True)):
            room = (self._options.max_length or info.max_positions) - len(prompt)
            if room < 1:
                raise InputError(f"prompts[{index}] leaves no room for a reply within the context")
            own = known["max_new_tokens"].parse(own, "max_new_tokens")
            rows.append(_engine.Row(prompt, max_new_tokens=min(own, room), images=images[index]))
        stops = [*self._source.stop_tokens, *self._further_stops()]
        if stop_tokens is not None:
            stops = token_ids(stop_tokens, "stop_tokens", info.vocab_size)
        n = known["group_size"].parse(n, "n")
        settings = _distribution(temperature, top_p, top_k)
        settings["stop_tokens"] = stops
        settings["seed"] = self._next_seed() if seed is None else known["seed"].parse(seed, "seed")
        self._require_agreement("sample", ids, images, limits, n, settings)

        options = _engine.SamplingOptions(
            group_size=n, **settings, **engine_settings(self._options)
        )
        replies = [Reply.of(reply) for reply in self._trainer.sample(rows, options)]
        self._sample_calls += seed is None
        return [replies[first : first + n] for first in range(0, len(replies), n)]

    @outside_inference_mode
    @reporting_failures(EngineError)
    def forward(
        self, rows: Iterable[Row], *, temperature: float = 1.0, top_p: float = 1.0, top_k: int = 0
    ) -> ForwardResult:
        batch = self._checked(rows)
        settings = _distribution(temperature, top_p, top_k)
        self._require_agreement("forward", batch.ids, batch.images, settings)
        logprobs = self._trainer.forward(batch.for_engine, _engine.Distribution(**settings))
        return ForwardResult([row.tolist() for row in batch.by_row(logprobs)])

    @outside_inference_mode
    @reporting_failures(EngineError)
    def forward_backward(
        self,
        rows: Iterable[Row],
        loss: str | CustomLoss = "cross_entropy",
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        **loss_options: Any,
    ) -> BackwardResult:
        """Adds the gradient of the rows' loss, which is a sum, to that of earlier calls."""
        batch = self._checked(rows)
        settings = _distribution(temperature, top_p, top_k)
        distribution = _engine.Distribution(**settings)
        policy = _policy_loss(loss, loss_options)
        if callable(loss):
            self._require_agreement("forward_backward", batch.ids, batch.images, settings)
            return self._backward_custom(batch, loss, distribution)
        if policy is None:
            batch.refuse_unread_keys(("weights", "loss_mask"))
            weights = batch.weights()
            self._require_agreement("forward_backward", batch.ids, batch.images, settings, weights)
            with self._adding_gradient():
                result = self._trainer.backward_cross_entropy(
                    batch.for_engine, weights, distribution
                )
                return _backward_result(batch, result.logprobs, result.metrics)
        batch.refuse_unread_keys(("weights", "loss_mask", "advantages", "logprobs"))
        advantages = batch.column("advantages")
        weights = batch.weights(advantages)
        old = batch.sampled_logprobs(weights)
        targets = weights, advantages, old
        self._require_agreement(
            "forward_backward", batch.ids, batch.images, settings, policy, *targets
        )
        with self._adding_gradient():
            result = self._trainer.backward_policy_loss(
                batch.for_engine, *targets, policy, distribution
            )
            return _backward_result(batch, result.logprobs, result.metrics)

    @outside_inference_mode
    @reporting_failures(EngineError)
    def optim_step(self, lr: float | None = None) -> StepResult:
        """Sums the gradient over the ranks, clips it, updates the weights and clears it."""
        rate = self._options.lr if lr is None else _OF_TRAIN["lr"].parse(lr, "lr")
        self._require_agreement("optim_step", rate)
        report = self._trainer.optim_step(rate)
        if not report.applied:
            say("the gradient was not finite, so the update was skipped")
        return StepResult(report.grad_norm, skipped=not report.applied)

    def zero_grad(self) -> None:
        """Drops the gradient without using it."""
        self._trainer.zero_grad()

    @outside_inference_mode
    @reporting_failures(EngineError)
    def save(self, folder: Folder) -> None:
        """Writes a checkpoint, atomically. It may replace one that a Trainer wrote."""
        path = self._shared_path("save", folder)
        from_first_rank(self._mesh, lambda: _require_replaceable(path))
        self._trainer.save(str(path), self._present_metadata().to_json())

    @outside_inference_mode
    @reporting_failures(EngineError)
    def load(self, folder: Folder) -> None:
        """From a Trainer's checkpoint or a run's, or the latest of a run. Any layout reads it."""
        path = str(self._shared_path("load", folder))
        if not Path(path).is_dir():
            raise InputError(f"cannot load {folder}: there is no such folder")
        checkpoint = _engine.latest_checkpoint(path) or _engine.read_checkpoint(path)
        saved = RunMetadata.of_checkpoint(checkpoint)
        metadata = self._metadata
        if drops_experts := saved.spares_experts and self._adapts_experts and not self.updates:
            metadata = replace(metadata, options=metadata.options | {"lora_experts": False})
        if conflicts := metadata.conflicts_of_state(saved):
            raise InputError(f"cannot load {folder}: {'; '.join(conflicts)}")
        if drops_experts:
            from_first_rank(self._mesh, self._require_starting_model)
            self._options, self._metadata = replace(self._options, lora_experts=False), metadata
            del self._trainer  # before its successor takes the memory
            self._trainer = _engine.Trainer(str(self._source.folder), self._options, self._mesh)
            self._has_tower = self._options.vision != "auto"
        self._trainer.load(checkpoint)
        self.zero_grad()
        self._metadata = replace(self._metadata, stop_tokens=saved.stop_tokens or [])
        self._sample_calls = saved.sample_calls or 0

    @outside_inference_mode
    @reporting_failures(EngineError)
    def export(self, folder: Folder, *, dtype: str | None = None, merge: bool = True) -> None:
        """Writes a new Hugging Face folder. Without `merge`, it holds the LoRA adapter alone."""
        path = str(self._shared_path("export", folder))
        dtype = parse_values(ExportOptions, {"dtype": dtype}).get("dtype", "")
        from_first_rank(self._mesh, self._require_starting_model)
        if merge:
            files = export_files(self._source, self._present_metadata())
            self._trainer.export_model(path, dtype, files)
        elif not self._options.has_adapter:
            raise InputError("merge=False writes a LoRA adapter alone, but this Trainer has none")
        elif dtype:
            raise InputError("an adapter alone is always written in float32; drop dtype")
        else:
            self._trainer.export_adapter(path, self._source.name)
        from_first_rank(self._mesh, lambda: describe_export(Path(path), self._metadata))

    @property
    def _reader(self) -> IdReader:
        return IdReader(
            self._source, self._encoder.processor, self._options.fetch_image_urls, self._load_tower
        )

    @property
    def _adapts_experts(self) -> bool:
        return self._options.lora_experts and self._source.info.experts > 0

    def _load_tower(self) -> None:
        if not self._has_tower:
            if not self._is_starting_model_there():
                raise InputError(
                    f"{self._source.name} is no longer the model that this Trainer started from, "
                    'so its vision tower cannot be loaded; vision="frozen" loads that at the start'
                )
            self._trainer.load_vision_tower()
            self._has_tower = True

    def _checked(self, rows: Iterable[Row]) -> TrainerRows:
        info = self._source.info
        return TrainerRows(rows, info.vocab_size, info.max_positions, self._reader)

    def _backward_custom(
        self, batch: TrainerRows, loss: CustomLoss, distribution: _engine.Distribution
    ) -> BackwardResult:
        """The function sees all rows at once, so it is differentiated before the backward pass."""
        logprobs = self._trainer.forward(batch.for_engine, distribution).requires_grad_()
        updates = self.updates
        with torch.enable_grad():
            value = loss([row.clone() for row in batch.by_row(logprobs)])
            logprobs.grad = None  # the function may have called `backward` itself
            is_scalar = isinstance(value, torch.Tensor) and value.numel() == 1
            if is_scalar and value.requires_grad:
                torch.autograd.backward(value)
        if (own := logprobs.grad) is None:
            raise InputError(
                "the loss must return a scalar tensor that depends on the log-probabilities, "
                f"but returned {brief(value)}"
            )
        if self.updates != updates:
            raise InputError(
                "the loss function changed the weights, so its gradient is out of date"
            )
        # A function that draws random numbers would give each rank another gradient.
        gradient, number = from_first_rank(self._mesh, lambda: (own, value.item()))
        with self._adding_gradient():
            metrics = self._trainer.backward_from(batch.for_engine, gradient, distribution)
            return _backward_result(batch, logprobs.detach(), metrics | {"train/loss": number})

    @contextmanager
    def _adding_gradient(self) -> Iterator[None]:
        """Ctrl-C is raised only after the pass. Repeating the call must not add it twice."""
        before = self._trainer.passes
        try:
            yield
        except BaseException:
            if self._trainer.passes > before:
                self._trainer.drop_last_pass()
            raise

    def _is_starting_model_there(self) -> bool:
        with suppress(InputError, OSError):
            return self._source.fingerprint() == self._metadata.model_fingerprint
        return False

    def _require_starting_model(self) -> None:
        """An export takes its small files, and all that was not trained, from that folder."""
        if self._is_starting_model_there():
            return
        raise InputError(
            f"{self._source.name} is no longer the model that this Trainer started from; "
            "`save` a checkpoint, and give it to `inphase export` with that model as --model"
        )

    def _next_seed(self) -> int:
        digest = hashlib.sha256(f"{self._options.seed} {self._sample_calls}".encode()).digest()
        return int.from_bytes(digest[:8])

    def _further_stops(self) -> list[int]:
        ending, saved = self._encoder.unstopped_ending(), self._metadata.stop_tokens or []
        return saved if ending is None or ending in saved else [*saved, ending]

    def _present_metadata(self) -> RunMetadata:
        stops = self._further_stops()
        return replace(self._metadata, stop_tokens=stops, sample_calls=self._sample_calls)

    def _shared_path(self, call: str, folder: Folder) -> Path:
        path = _OF_TRAIN["out"].parse(folder, "folder")
        self._require_agreement(call, path)
        if call != "load" and Path(path).resolve() == Path.cwd():
            raise InputError(f"{call} replaces its folder as a whole, so name one within {path}")
        return Path(path).resolve()

    def _require_agreement(self, call: str, *arguments: object) -> None:
        """A loop that gave each rank its own rows would otherwise train on a mixture of them."""
        if self._mesh.ranks == 1:
            return
        plain = list(map(_comparable, arguments))
        digest = hashlib.sha256(repr([call, *plain]).encode()).digest()
        if len(set(self._mesh.share(digest))) > 1:
            raise InputError(
                f"the ranks differ in their calls of {call}; each must make the same calls with "
                "the same arguments, and the Trainer shares out the rows"
            )


def _comparable(argument: object) -> object:
    if isinstance(argument, _engine.Image):
        argument = argument.pixels
    if isinstance(argument, torch.Tensor):
        return hashlib.sha256(argument.numpy().tobytes()).digest()
    if isinstance(argument, list) and argument and not isinstance(argument[0], int):
        return list(map(_comparable, argument))
    return repr(argument)


def _distribution(temperature: float, top_p: float, top_k: int) -> dict[str, Any]:
    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    values = {name: _OF_TRAIN[name].parse(value, name) for name, value in given.items()}
    if 0 < values["temperature"] < 1e-5:
        raise InputError("temperature must be 0 or at least 1e-05, or the logits would overflow")
    return values


def _backward_result(
    batch: TrainerRows, logprobs: torch.Tensor, metrics: dict[str, float]
) -> BackwardResult:
    by_row = [row.tolist() for row in batch.by_row(logprobs)]
    return BackwardResult(by_row, metrics["train/loss"], metrics)


def _policy_loss(loss: object, given: dict[str, Any]) -> SimpleNamespace | None:
    """Its options as the engine reads them. None for any other loss."""
    # An algorithm without rewards needs a teacher, which only a run has.
    names = ["cross_entropy", "importance_sampling"]
    names += [name for name, algorithm in ALGORITHMS.items() if algorithm.uses_rewards]
    if not callable(loss) and loss not in names:
        hint = suggestion(str(loss), names) or f"; give a function or one of {', '.join(names)}"
        raise InputError(f"unknown loss {brief(loss)}{hint}")
    is_policy = not callable(loss) and loss != "cross_entropy"
    fixed = _UNCLIPPED if loss == "importance_sampling" else {"algorithm": loss}
    read = ["entropy_coef"] if is_policy else []
    if algorithm := ALGORITHMS.get(str(loss)):
        read += ["eps_clip", "eps_clip_high"]
        read += ["eps_clip_c"] if "eps_clip_c" in algorithm.options else []
    for name in given:
        if name not in read:
            raise InputError(f"this loss has no option {name}")
    if not is_policy:
        return None
    policy = with_defaults(PolicyOptions, parse_values(PolicyOptions, given))
    return SimpleNamespace(**vars(policy) | vars(with_defaults(CorrectionOptions, {})) | fixed)


def _require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        saved = RunMetadata.of_checkpoint(_engine.read_checkpoint(str(folder)))
    except InputError:
        saved = None
    if saved is None or saved.sample_calls is None:
        raise InputError(f"{folder} exists, and is no checkpoint of a Trainer; use a new folder")
