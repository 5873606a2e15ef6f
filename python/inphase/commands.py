"""What the commands do once their flags are parsed. Results go to standard output."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.data import prompt_set
from inphase.encoder import Encoder
from inphase.evaluation import Evaluation
from inphase.files import Record, read_records
from inphase.messages import say, show
from inphase.notes import Notes
from inphase.options import EvalOptions, ExportOptions, GenerateOptions
from inphase.recipe import train_options
from inphase.run_folder import MARKER, check_folder, json_safe
from inphase.sample_maker import response_text
from inphase.sampling import sampling_options
from inphase.schema import with_defaults
from inphase.source import ModelSource
from inphase.stopping import StopRequest
from inphase.training import Job


def train(given: Mapping[str, Any], recipe: str | None) -> None:
    Job(train_options(recipe, given)).run()


def evaluate(given: Mapping[str, Any]) -> None:
    options = with_defaults(EvalOptions, given)
    source = ModelSource(options.model, options.random_weights)
    evaluation = Evaluation(options, source)
    model = source.load(options)
    say(evaluation.data.recognised)
    results = evaluation.measure(model, StopRequest())
    print(json.dumps({"rows": len(evaluation.data.examples), **json_safe(results)}))


def generate(given: Mapping[str, Any]) -> None:
    options = with_defaults(GenerateOptions, given)
    source = ModelSource(options.model, options.random_weights)
    records: Iterable[Record] = [Record("--prompt", {options.prompt_key: options.prompt})]
    if options.data is not None:
        records = read_records(options.data, options.prompt_key, held_out=True)
    encoder = Encoder(source, options)
    data = prompt_set(options.data or "--prompt", records, encoder, options.max_new_tokens)
    sampling = sampling_options(options, source)
    model = source.load(options)
    if options.data is not None:
        say(data.recognised)
    replies = model.generate(data.rows, sampling)
    for example, reply in zip(data.examples, replies, strict=True):
        response = response_text(source.tokenizer, reply)
        result = {
            "row": example.place,
            "prompt": example.prompt,
            "response": response,
            "tokens": reply.tokens,
            "truncated": reply.truncated,
        }
        show(response if options.data is None else json.dumps(result, default=repr))


def serve(given: Mapping[str, Any]) -> None:
    from inphase.serving import server  # aiohttp is slow to import

    server.serve(given)


def export(given: Mapping[str, Any], run: str) -> None:
    options = with_defaults(ExportOptions, given)
    out = Path(options.out)
    if out.exists() and not (out.is_dir() and not os.listdir(out)):
        raise InputError(f"--out {out} already exists; choose a new folder")
    if options.dtype and not options.merge:
        raise InputError("an adapter alone is always written in float32; drop --dtype")
    checkpoint = _find_checkpoint(Path(run))
    notes = Notes.of_checkpoint(checkpoint)
    try:
        source = ModelSource(options.model or notes.model, notes.options["random_weights"])
        source.fetch_weights()
    except InputError as error:
        raise InputError(
            f"an export needs the model that the run started from (--model says where): {error}"
        ) from None
    if source.fingerprint() != notes.model_fingerprint:
        raise InputError(f"{source.name} differs from the model that the run started from")
    folders = checkpoint.folder, str(source.folder), str(out)
    if options.merge:
        _engine.export_checkpoint(*folders, options.dtype or "")
        notes.add_template_to(out)
    else:
        _engine.export_adapter(*folders, source.name)
    say(f"the {'model' if options.merge else 'adapter'} of step {checkpoint.step} is in {out}")


def _find_checkpoint(folder: Path) -> _engine.CheckpointInfo:
    if not folder.is_dir():
        raise InputError(f"{folder} is not the folder of a run or of a checkpoint")
    if not (folder / MARKER).exists():
        return _engine.read_checkpoint(str(folder))
    check_folder(folder)
    checkpoint = _engine.latest_checkpoint(str(folder))
    if checkpoint is None:
        raise InputError(f"the run {folder} has no checkpoint yet")
    return checkpoint
