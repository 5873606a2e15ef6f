"""Input that is too long or too deep, and templates that run away, are refused quickly."""

import gzip
import json
import re
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from edge_support import NEVER, ROOT, make_encoder, prompts, targets, user, write_rows
from inphase import InputError
from inphase.config.options import TrainOptions
from inphase.config.recipe import read_recipe
from inphase.config.schema import parse_values
from inphase.files import read_json_object, read_records, read_text, unwrapped
from inphase.hf.template import ChatTemplate
from inphase.hf.tokenizer import Tokenizer
from inphase.runtime import limits


@contextmanager
def refused_quickly(message):
    """Within 768 MiB more than the process has now, and ten seconds of its time."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before, started = resource.getrlimit(resource.RLIMIT_AS), time.process_time()
    resource.setrlimit(resource.RLIMIT_AS, (used + 768 * 2**20, before[1]))
    try:
        with pytest.raises(InputError, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.process_time() - started < 10


def nested(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "', "x"),
        ("a.json", '[{"prompt": "a"},\n{"input_ids": [', "1,  "),
        ("a.csv", "prompt\n", "x"),
        ("a.csv", 'prompt\n"', "x" * 63 + "\n"),
    ],
    ids=["text", "ids", "line", "lines"],
)
@pytest.mark.mostly_slow(quick=1)
def test_a_row_of_four_gigabytes_is_refused(name, start, filler, tmp_path):
    block = gzip.compress((filler * (2**22 // len(filler))).encode())
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(start.encode()) + block * 1024)
    with refused_quickly(r"\.gz:2: the row is longer than the limit of 33,554,432 characters"):
        list(read_records(str(path)))


def test_a_parquet_row_over_the_limit_is_refused(tmp_path):
    table = pa.table({"prompt": ["a", "x" * (limits.MAX_ROW_LENGTH + 1)]})
    pq.write_table(table, tmp_path / "a")
    with pytest.raises(InputError, match=r"a \(row 2\): the row is longer than the limit"):
        list(read_records(str(tmp_path / "a")))


def test_a_row_of_a_million_tokens_is_read(tmp_path):
    row = {"input_ids": [248_000] * 2**20, "loss_mask": [1] * 2**20}
    (tmp_path / "a").write_text(json.dumps(row))
    assert [record.fields for record in read_records(str(tmp_path / "a"))] == [row]


@pytest.mark.parametrize("levels", [limits.MAX_NESTING, 10**6])
def test_deep_json_is_refused_wherever_it_is(levels, tmp_path):
    path = tmp_path / "a"
    row = f'{{"prompt": {nested(levels)}}}\n'
    path.write_text('{"prompt": "a"}\n' + row)
    with refused_quickly("a:2: the JSON is nested too deeply; the limit is 100 levels"):
        list(read_records(str(path)))
    path.write_text(row)
    with refused_quickly("nested too deeply"):
        read_json_object(path)
    with refused_quickly("chat_template_kwargs must be"):
        parse_values(TrainOptions, {"chat_template_kwargs": row})
    assert unwrapped(row) == row


def test_json_at_the_limit_of_nesting_is_read(tmp_path):
    row = f'{{"prompt": {nested(limits.MAX_NESTING - 1)}}}\n'
    (tmp_path / "a").write_text(row * 2)
    assert [record.fields for record in read_records(str(tmp_path / "a"))] == [json.loads(row)] * 2


ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"chat_template_kwargs:\n  a0: &a0 x\n{ALIASES}", "with its aliases written out"),
        ("chat_template_kwargs: &a {a: *a}", "nested too deeply"),
        (f"chat_template_kwargs: {nested(150)}", "nested too deeply"),
        ("#" * 2**21, "longer than the limit of 1,048,576 characters"),
    ],
    ids=["aliases", "cycle", "deep", "long"],
)
def test_a_recipe_cannot_grow_without_end(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with refused_quickly(message):
        read_recipe(str(tmp_path / "r.yaml"))


def test_an_endless_file_is_refused():
    with refused_quickly("holds null bytes"):
        read_text("/dev/zero")


LOOPS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='x') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}"
MACRO = "{% macro f(s, n) %}{{ BODY if n }}{% endmacro %}{{ f('x', 60) }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os }}", "SecurityError"),
        ("{{ '{0.__class__.__mro__}'.format(messages) }}", "SecurityError"),
        ("{{ (messages | attr('pop'))() }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        (LOOPS, "runs longer than the limit"),
        (MACRO.replace("BODY", "f(s, n - 1) ~ f(s, n - 1)"), "runs longer than the limit"),
        (MACRO.replace("BODY", "f(s + s, n - 1)"), "more than the limit"),
        (DOUBLING + "{% endfor %}", "more than the limit"),
        ("{{ 'x' * 10**11 }}", "more than the limit"),
        ("{% for _ in range(99999) %}{{ 'x' * 10**6 }}{% endfor %}", "more than the limit"),
        ("{{ 9 ** (9 ** 9) }}", "a number that is too large"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_template_is_kept_in_its_sandbox(template, message, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RENDER_SECONDS", 0.1 if "runs longer" in message else NEVER)
    with refused_quickly(message):
        ChatTemplate(template, "t.jinja", {}, []).render([user("Q")])


def test_the_manual_states_the_limits():
    page = (ROOT / "docs/data.md").read_text()
    for name, limit in vars(limits).items():
        if name.startswith("MAX_"):
            assert re.search(rf"\| {limit:,.0f} ", page), name


@pytest.mark.parametrize("read", [prompts, targets])
def test_a_huge_row_is_left_out_after_a_small_part_is_tokenized(
    read, model_dir, tmp_path, monkeypatch, capsys
):
    sizes, count, encode = [], Tokenizer.count, Tokenizer._encode
    monkeypatch.setattr(Tokenizer, "count", lambda s, t: sizes.extend(map(len, t)) or count(s, t))
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda s, t, *a, **k: sizes.append(len(t)) or encode(s, t, *a, **k)
    )
    rows = [{"prompt": "a word " * 1_500_000, "label": "A"}, {"prompt": "Q", "label": "A"}]
    assert len(read(write_rows(tmp_path / "a", rows), model_dir).rows) == 1
    assert sum(sizes) < 100_000
    assert "left out 1 of 2 rows" in capsys.readouterr().err


def test_a_long_row_that_just_fits_is_kept(model_dir):
    tokenizer = make_encoder(model_dir).source.tokenizer
    text = "hello<|begin_of_text|>" * 10_000
    assert not tokenizer.is_far_longer(text, len(tokenizer.encode(text)))
