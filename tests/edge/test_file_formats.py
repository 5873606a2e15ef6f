"""Every format, however it was saved, gives the rows of a clean JSON Lines file."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inphase import InputError
from inphase.files import read_records, text

ROWS = [
    {"prompt": 'Say "é", then;\tstop|\nor\u2028not', "label": "007"},
    {"prompt": "=1+1 [{x}] 😀", "label": "NaN"},
    {"prompt": " padded ", "label": "1,234"},
]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "b"}]


def as_table(rows=ROWS, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_parquet(table):
    out = io.BytesIO()
    pq.write_table(table, out)
    return out.getvalue()


def zipped(*contents, name="rows"):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, content in enumerate(contents):
            archive.writestr(name + "x" * index, content)
    return out.getvalue()


def tarred(content):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        member = tarfile.TarInfo("rows.jsonl")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


FORMATS = {
    "rows.jsonl": JSON_LINES.encode(),
    "rows.json": json.dumps(ROWS, indent=2).encode(),
    "rows.csv": as_table().encode(),
    "rows.tsv": as_table(delimiter="\t").encode(),
    "rows.parquet": as_parquet(pa.Table.from_pylist(ROWS)),
}
COMPRESSIONS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".zip": zipped,
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def records(name, content, **options):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(name, **options))

    return records


def values(records):
    return [record.fields for record in records]


@pytest.mark.parametrize("suffix", ["", *COMPRESSIONS])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_compressed_or_not_and_under_any_name(name, suffix, read):
    content = COMPRESSIONS.get(suffix, bytes)(FORMATS[name])
    assert values(read(name + suffix, content)) == ROWS
    assert values(read("download", content)) == ROWS


@pytest.mark.parametrize("name", FORMATS)
def test_a_pipe_is_read(name):
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(FORMATS[name])
    with open(reader):
        assert values(read_records(f"/dev/fd/{reader}")) == ROWS


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_cut_archive_is_refused(suffix, read):
    with pytest.raises(InputError, match=r"cannot read rows\.jsonl\..*: it is cut or corrupt"):
        read(f"rows.jsonl{suffix}", COMPRESSIONS[suffix](JSON_LINES.encode() * 50)[:-9])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv", "rows.tsv"])
def test_encodings_and_line_endings_change_nothing(name, ending, encoding, read, monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_LENGTH", 7)  # cuts characters and line endings in two
    clean = read(name, FORMATS[name])
    assert read(name, FORMATS[name].decode().replace("\n", ending).encode(encoding)) == clean


@pytest.mark.parametrize(
    ("content", "places"),
    [
        (json.dumps(ROWS), ["a:1 (row 1)", "a:1 (row 2)", "a:1 (row 3)"]),
        (json.dumps(ROWS, indent=1), ["a:2", "a:6", "a:10"]),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), ["a:1", "a:5", "a:9"]),
        ("[\n" + JSON_LINES.replace("\n", ",\n") + "]", ["a:2", "a:3", "a:4"]),
        (json.dumps({"version": 1, "data": ROWS}), ["a (row 1)", "a (row 2)", "a (row 3)"]),
        ("Prompt\n\n" + as_table().replace("\n=", "\n\n,\n="), ["a:4", "a:8", "a:9"]),
    ],
    ids=["compact", "indented", "objects", "commas", "wrapped", "table"],
)
def test_a_row_knows_its_place(content, places, read):
    records = read("a", content)
    assert (values(records), [record.place for record in records]) == (ROWS, places)


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        (as_table(delimiter=";"), ""),
        (as_table(delimiter="|"), ""),
        (as_table(delimiter="\t"), ""),
        (as_table(quoting=csv.QUOTE_ALL).replace('","', '", "'), ""),
        ("sep=;\n" + as_table(delimiter=";"), "1 line above the header on line 2, first 'sep=;'"),
        ('[Export] "Q3, final\nQuestion,\n,\n' + as_table(), "2 lines above the header on line 4"),
        (as_table(ROWS[:1]) + "\ufeff" + as_table(ROWS[1:]), "a repeat of the header in 1 row"),
    ],
)
def test_a_table_reads_the_same_however_it_was_laid_out(content, remark, read, capsys):
    assert values(read("rows.CSV", content)) == ROWS
    said = capsys.readouterr().err
    assert remark in said if remark else not said


def test_doubtful_rows_of_a_table_are_kept_and_pointed_out(read, capsys):
    records = read("a.csv", "prompt,label,\na\nb,2,\nTotal,2,\n")
    assert [(row["prompt"], row["label"]) for row in values(records)] == [
        ("a", None),
        ("b", "2"),
        ("Total", "2"),
    ]
    assert capsys.readouterr().err.splitlines() == [
        "a.csv: took the missing last cells as empty in 1 row, first at a.csv:2",
        "a.csv: kept what looks like a spreadsheet's total in 1 row, first at a.csv:4",
    ]


def test_a_flag_finds_the_header_under_a_title(read):
    records = read("a.csv", "Aufgaben, 2. Teil\nFrage;Antwort\na, b;c\n", prompt_key="frage")
    assert values(records) == [{"Frage": "a, b", "Antwort": "c"}]


def test_a_quote_in_unquoted_tsv_is_text(read):
    records = read("a.tsv", 'prompt\tlabel\n"Hi" she said\t5"\nb\tc\n')
    assert [list(row.values()) for row in values(records)] == [['"Hi" she said', '5"'], ["b", "c"]]


@pytest.mark.parametrize("spell", [json.dumps, repr], ids=["json", "pandas"])
def test_a_chat_in_a_cell_is_a_chat_and_other_brackets_are_text(spell, read):
    rows = [{"prompt": spell(CHAT), "label": "[1, 2]"}]
    assert values(read("a.csv", as_table(rows))) == [{"prompt": CHAT, "label": "[1, 2]"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,label\na,1\nb, c,2\n", "a.csv:3: the row has 3 cells, but the header"),
        ("a.csv", 'prompt,label\n"a,1\nb,2\n', "a.csv:2: a quoted cell does not end"),
        ("a.tsv", 'prompt\tlabel\n"a\t1\nb\t2\n', "a.tsv:2: a quoted cell does not end"),
        ("a.csv", "prompt,label,label\na,1,2\n", 'a.csv:2: "label" is given twice'),
        ("a.csv", b"prompt,label\n\ncaf\xe9,1\n", "a.csv:3: not valid UTF-8"),
        ("a.csv", "prompt\na\n".encode("utf-16-le"), "a.csv holds null bytes"),
        ("a.csv", "prompt\na\n".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.json", '[\n {"prompt": "a",\n  "label": b}]', "a.json:3: not valid JSON: .* column 12"),
        ("a.json", '[\n {"prompt": "a"},\n', "the array that opens on line 1 is never closed"),
        ("a.json", '[{"prompt": "a"}, 7]', r"a.json:1 \(row 2\): expected a JSON object, got 7"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt":\n{"b": 1}\n{}', "a.jsonl:2: .* is not closed"),
        ("a.parquet", FORMATS["rows.parquet"][:-20], "cannot read a.parquet as Parquet"),
        ("a.xlsx", zipped("", name="[Content_Types].xml"), "save the table as CSV"),
        ("a.zip", zipped("", ""), "an archive of 2 files; unpack it"),
        ("a.tar.gz", tarred(JSON_LINES.encode()), "is a tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_broken_file_is_named_with_its_line_and_cause(name, content, message, read):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_parquet_gives_the_values_that_json_would(read):
    calls = [{"arguments": {"a": 1}}, {"arguments": {"b": "x"}}]
    columns = {
        "prompt": pa.array([b"caf\xc3\xa9"]),
        "label": pa.array([0.1], pa.float32()),
        "missing": [float("nan")],
        "price": [decimal.Decimal("1.50")],
        "calls": [calls],
        "metadata": [{"day": datetime.date(2024, 2, 1), "note": None}],
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    assert values(read("a", as_parquet(pa.table(columns)))) == [
        {
            "prompt": "café",
            "label": 0.1,
            "missing": None,
            "price": "1.50",
            "calls": calls,
            "metadata": {"day": "2024-02-01", "note": None},
            "map": {"k": 1},
        }
    ]


def test_a_nested_column_too_big_for_one_arrow_array_is_read_whole(tmp_path):
    rows, content = 2100, "x" * 2**20
    # As a dictionary, the one text is stored once; without Arrow's schema, it reads as plain text.
    texts = pa.DictionaryArray.from_arrays([0] * rows, [content])
    chats = pa.ListArray.from_arrays(range(rows + 1), pa.StructArray.from_arrays([texts], ["text"]))
    path = tmp_path / "big.parquet"
    table = pa.table({"prompt": chats, "label": range(rows)})
    pq.write_table(table, path, store_schema=False, dictionary_pagesize_limit=2**22)
    assert pq.ParquetFile(path).num_row_groups == 1
    assert rows * len(content) > 2**31
    expected = [{"text": content}]
    records = read_records(str(path))
    assert [r.fields["label"] for r in records if r.fields["prompt"] == expected] == [*range(rows)]


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
nested = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=5)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.fixed_dictionaries({"prompt": nested}), max_size=4),
    is_array=st.booleans(),
    indent=st.sampled_from([None, 0, 2]),
    is_ascii=st.booleans(),
    chunk_length=st.integers(1, 40),
)
def test_json_reads_as_it_was_written_wherever_the_chunks_end(
    rows, is_array, indent, is_ascii, chunk_length
):
    parts = [rows] if is_array else rows
    content = "\n".join(json.dumps(part, indent=indent, ensure_ascii=is_ascii) for part in parts)
    with tempfile.NamedTemporaryFile(suffix=".json") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_LENGTH", chunk_length)
        Path(file.name).write_bytes(content.encode())
        assert values(read_records(file.name)) == rows


def test_any_damaged_byte_of_a_zip_gets_a_refusal_or_changes_nothing(tmp_path):
    whole, path = zipped('{"prompt": "a"}', name="é"), tmp_path / "a.zip"
    for place in range(4, len(whole)):
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            assert [record.fields for record in read_records(str(path))] == [{"prompt": "a"}]
        except InputError as error:
            assert "a.zip" in str(error)
