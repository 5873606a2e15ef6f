"""libFuzzer on the parsers of the Python package. Any error but a refusal is a finding."""

import contextlib
import gc
import io
import sys
import tempfile
from pathlib import Path
from types import FunctionType

import atheris
from edge_support import make_encoder, write_model_files
from inphase import InputError, Sample
from inphase.config.recipe import train_options
from inphase.data.dataset import prompt_set, target_set
from inphase.files import read_records
from inphase.rewards.graders import GRADERS, grade, label_rule
from inphase.serving.reply_parts import split_reply

SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name, "input")
ENCODER = make_encoder(write_model_files(Path(SCRATCH.name, "model")))
TOOL = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}


def rows(data):
    FILE.write_bytes(data)
    records = list(read_records(str(FILE)))
    with contextlib.suppress(InputError):
        prompt_set("rows", records, ENCODER, 8, label_rule("deepscaler"))
    target_set("rows", records, ENCODER)


def recipe(data):
    FILE.write_bytes(data)
    train_options(str(FILE), {})


def chat_reply(data):
    text, tools = data.decode(errors="replace"), [{"function": TOOL}]
    whole = split_reply(text, False, tools, is_whole=True)
    begun = split_reply(text[: len(text) // 2], False, tools, is_whole=False)
    assert whole.reasoning.startswith(begun.reasoning) and whole.content.startswith(begun.content)


def graded_reply(data):
    reply, _, label = data.decode(errors="replace").partition("|")
    for name in sorted(GRADERS.keys() - {"dapo"}):
        assert 0 <= grade(name, Sample(response=reply, label=label)) <= 1
    grade("dapo", Sample(response=reply, label=label))


PARSERS = {b"r": rows, b"y": recipe, b"c": chat_reply, b"g": graded_reply}


def parse(data):
    with contextlib.suppress(InputError), contextlib.redirect_stderr(io.StringIO()):
        PARSERS.get(data[:1], rows)(data[1:])


if __name__ == "__main__":
    # Its hook on imports does not see through an editable install.
    for function in (each for each in gc.get_objects() if type(each) is FunctionType):
        if "/python/inphase/" in function.__code__.co_filename:
            atheris.instrument_func(function)
    atheris.Setup(sys.argv, parse)
    atheris.Fuzz()
