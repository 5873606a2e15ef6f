"""What the commands do once their flags are parsed. Results go to standard output."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from inphase import _engine
from inphase._engine import DamagedCheckpoint, InputError
from inphase.config.options import EvalCommandOptions, EvalOptions, ExportOptions, GenerateOptions
from inphase.config.serve_options import ServeOptions
from inphase.data.dataset import prompt_set
from inphase.data.encoder import Encoder, stopping_where_taught
from inphase.data.named_fields import with_usual_names
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import join, rank_count
from inphase.files import Record, read_records
from inphase.hf.sampling import sampling_options
from inphase.hf.source import MARKER, ModelSource
from inphase.planning.sampler_tp import settle_sampler_tp
from inphase.rewards.sample_maker import response_text
from inphase.runs.best_checkpoint import best_in
from inphase.runs.eval_results import check_results_folder, write_results
from inphase.runs.export_files import describe_export, export_files
from inphase.runs.metadata import RunMetadata
from inphase.runs.run_folder import check_folder, json_safe
from inphase.runs.starting_copies import STARTING_MODEL
from inphase.runtime.messages import is_first_rank, say, show
from inphase.runtime.shell import interruptible_system
from inphase.runtime.stopping import StopRequest
from inphase.training.evaluation import Evaluation


def evaluate(options: EvalCommandOptions) -> None:
    out = Path(options.out).absolute() if options.out else None  # a reward may change directory
    if out is not None and is_first_rank():
        check_results_folder(out)
    source = ModelSource(options.model, options.random_weights)
    with interruptible_system():
        evaluation = Evaluation(options, source, keeps_replies=out is not None)
        with _loaded(source, options, evaluation.needs_vision, evaluation.samples) as model:
            say(evaluation.data.recognised)
            results = evaluation.measure(model, StopRequest(), scores=is_first_rank())
    if is_first_rank():
        scores = {"rows": len(evaluation.data.examples), **json_safe(results)}
        print(json.dumps(scores))
        if out is not None:
            write_results(out, scores, evaluation.replies)
            say(f"the results are in {options.out}")


def generate(options: GenerateOptions) -> None:
    source = ModelSource(options.model, options.random_weights)
    records: Iterable[Record] = [Record("--prompt", {options.prompt_key: options.prompt})]
    if options.data is not None:
        stored = read_records(options.data, options.prompt_key, held_out=True)
        records = with_usual_names(stored, options)
    encoder = Encoder(source, options)
    data = prompt_set(options.data or "--prompt", records, encoder, options.max_new_tokens)
    sampling = sampling_options(stopping_where_taught(options, encoder), source)
    with _loaded(source, options, data.has_images) as model:
        if options.data is not None:
            say(data.recognised)
        replies = [
            reply
            for first, rows in data.in_parts()
            for reply in model.generate(rows, sampling, first_prompt=first)
        ]
    if not is_first_rank():
        return
    for example, reply in zip(data.examples, replies, strict=True):
        response = response_text(source.tokenizer, reply, options.stop)
        result = {
            "row": example.place,
            "prompt": example.prompt,
            "response": response,
            "tokens": reply.tokens,
            "truncated": reply.truncated,
        }
        show(response if options.data is None else json.dumps(result, default=repr))


@contextmanager
def _loaded(
    source: ModelSource,
    options: EvalOptions | GenerateOptions,
    needs_vision: bool,
    samples: bool = True,
) -> Iterator[_engine.Model]:
    """This rank's part of the model."""
    _engine.check_device(options.device)
    layout = Layout.checked(options, rank_count(), source.folder, options.exact)
    source.fetch_weights()
    if samples:
        layout = settle_sampler_tp(layout, options, source.folder, trains=False)
    size = source.info.parameter_count
    with join(layout, options.device, options.collective_timeout, size) as mesh:
        model = source.load(options, mesh)
        if needs_vision:
            mesh.together(model.load_vision_tower)
        yield model


def serve(options: ServeOptions) -> None:
    from inphase.serving import server  # aiohttp is slow to import

    server.serve(options)


def export(options: ExportOptions, run: str) -> None:
    out = Path(options.out)
    if out.exists() and not (out.is_dir() and not os.listdir(out)):
        raise InputError(f"--out {out} already exists; choose a new folder")
    if options.dtype and not options.merge:
        raise InputError("an adapter alone is always written in float32; drop --dtype")
    *newer, oldest = _checkpoint_folders(Path(run))
    for folder in newer:
        try:
            return _export_checkpoint(Path(folder), options)
        except DamagedCheckpoint as damage:
            say(f"{damage}; taking the checkpoint before")
    _export_checkpoint(Path(oldest), options)


def _export_checkpoint(folder: Path, options: ExportOptions) -> None:
    checkpoint = _engine.read_checkpoint(str(folder))
    metadata = RunMetadata.of_checkpoint(checkpoint)
    source = _starting_model(
        metadata, options.model, folder.resolve().parent.parent / STARTING_MODEL
    )
    folders = checkpoint.folder, str(source.folder), options.out
    if options.merge:
        in_float32 = metadata.options["dtype"] == "float32"
        files = export_files(source, metadata)
        _engine.export_checkpoint(*folders, options.dtype or "", in_float32, files)
    else:
        _engine.export_adapter(*folders, source.name)
    describe_export(Path(options.out), metadata, checkpoint.step)
    kind = "model" if options.merge else "adapter"
    say(f"the {kind} of step {checkpoint.step} is in {Path(options.out)}")


def _starting_model(metadata: RunMetadata, given: str | None, kept: Path) -> ModelSource:
    name = given or metadata.model
    if kept.is_dir() and os.path.realpath(name) == os.path.realpath(metadata.model):
        name = str(kept)
    try:
        revision = metadata.model_revision if name == metadata.model else None
        source = ModelSource(
            name, metadata.options["random_weights"], revision=revision, may_score=True
        )
        source.fetch_weights()
    except InputError as error:
        raise InputError(
            f"an export needs the model that the run started from (--model says where): {error}"
        ) from None
    if source.fingerprint() != metadata.model_fingerprint:
        raise InputError(f"{source.name} differs from the model that the run started from")
    return source


def _checkpoint_folders(folder: Path) -> list[str]:
    """The newest first."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not the folder of a run or of a checkpoint")
    if not (folder / MARKER).exists():
        return [str(best_in(folder) or folder)]
    check_folder(folder)
    if not (folders := _engine.checkpoint_folders(str(folder))):
        raise InputError(f"the run {folder} has no checkpoint yet")
    return folders
