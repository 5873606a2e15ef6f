"""A set gives the same tokens from whichever format `datasets` wrote it to."""

import json
import random

import pytest
from edge_support import (
    assistant,
    make_encoder,
    prompts,
    published_template,
    targets,
    user,
    write_model_files,
    write_rows,
)
from inphase import InputError
from inphase.files import read_records

datasets = pytest.importorskip("datasets")

# In one order, since Arrow has one order of keys for a whole column.
ARGUMENTS = {"n": 7, "text": "a 'b' \"c\"\n", "words": ["x", "y z"], "on": True, "ids": [1, -2]}


def random_rows(kind, rng):
    def text():
        return "".join(rng.choices([*"aé \n\r\t'\",|\\]", "\r\n"], k=8)) + "."

    def tool_chat(names):
        properties = {name: {"type": "string"} for name in names}
        function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
        call = {
            "type": "function",
            "function": {"name": "f", "arguments": {n: ARGUMENTS[n] for n in names}},
        }
        calling = assistant(
            "", tool_calls=[call], **rng.choice([{}, {"reasoning_content": text()}])
        )
        ending = assistant(text(), **rng.choice([{}, {"loss": False}, {"loss_weight": 0.5}]))
        messages = [user(text()), calling, {"role": "tool", "content": text()}, ending]
        return {"messages": messages, "tools": [{"type": "function", "function": function}]}

    def ids():
        tokens = [rng.randrange(9, 200) for _ in range(rng.randint(3, 60))]
        return {"input_ids": tokens, "labels": [-100, -100, *tokens[2:]]}

    if kind == "tools":
        some = ([name for name in ARGUMENTS if rng.random() < 0.5] or ["n"] for _ in range(8))
        return [tool_chat(names) for names in [list(ARGUMENTS), *some]]
    makers = [
        ids,
        lambda: {"instruction": text(), "output": text(), "history": [[text(), text()]] * 2},
        lambda: {"prompt": [user(text())], "completion": [assistant(text())]},
        lambda: {"question": text(), "answer": text(), "system": text(), "enable_thinking": False},
        lambda: {"messages": [user(text()), assistant(text())] * rng.randint(1, 2)},
        lambda: {"text": text()},
        lambda: {"question": text(), "choices": [text(), text(), text()], "answer": "B"},
    ]
    return [rng.choice(makers)() for _ in range(30)]


def written(rows, folder, **how):
    names = dict.fromkeys(name for row in rows for name in row)
    data = datasets.Dataset.from_list([dict.fromkeys(names) | row for row in rows], **how)
    writers = {"a.jsonl": data.to_json, "a.parquet": data.to_parquet, "a.csv": data.to_csv}
    for name, write in {**writers, "saved": data.save_to_disk}.items():
        write(folder / name)
        yield folder / name


@pytest.mark.parametrize("how", [{}, {"on_mixed_types": "use_json"}], ids=["structs", "json"])
@pytest.mark.parametrize("kind", ["tools", "forms"])
def test_every_format_gives_the_tokens_of_the_rows_themselves(kind, how, tmp_path):
    folder = write_model_files(tmp_path / "model", published_template("qwen3"))
    rows = random_rows(kind, random.Random(0))

    def encoded(path):
        return [(row.tokens, row.loss_mask, row.weights) for row in targets(path, folder).rows]

    expected = encoded(write_rows(tmp_path / "plain", rows))
    for path in written(rows, tmp_path, **how):
        assert encoded(path) == expected, path.name


def test_a_carriage_return_without_quotes_is_part_of_its_cell(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"prompt,label\na\rb,1\nc,2\r\n")
    rows = [record.fields for record in read_records(str(path))]
    assert rows == [{"prompt": "a\rb", "label": "1"}, {"prompt": "c", "label": "2"}]


def test_a_prompt_of_several_turns_is_a_chat_in_every_format(model_dir, tmp_path):
    rows = [
        {"prompt": [user("a"), assistant("b"), user("c")], "reward_model": {"ground_truth": "7"}}
    ]
    for path in written(rows, tmp_path):
        (example,) = prompts(path, model_dir).examples
        assert (example.prompt, example.label) == (rows[0]["prompt"], "7")


def test_values_of_several_types_may_share_a_column(model_dir, tmp_path):
    replies = ['Say "é"\n', [{"type": "text", "text": "A"}], "7"]
    rows = [{"messages": [user("Q"), assistant(reply)]} for reply in replies]
    rows += [{"question": "Q", "answer": answer} for answer in ("a", 7, "b c")]
    expected = [
        each.tokens for each in targets(write_rows(tmp_path / "plain", rows), model_dir).rows
    ]
    for path in written(rows, tmp_path, on_mixed_types="use_json"):
        assert [each.tokens for each in targets(path, model_dir).rows] == expected, path.name


def test_a_text_in_quotes_keeps_them_in_a_table(model_dir, tmp_path):
    rows = [{"prompt": [user('"Q"'), assistant("1")], "label": x} for x in ('"a"', "2", "b")]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    assert [record.fields for record in read_records(str(tmp_path / "a.csv"))] == rows


def test_a_lone_call_does_not_get_the_arguments_of_the_other_rows(tmp_path):
    folder = write_model_files(tmp_path / "model", published_template("qwen3"))

    def row(name):
        tool = {"name": name, "parameters": {"properties": {name: {"type": "integer"}}}}
        calling = assistant("", tool_calls=[{"function": {"name": name, "arguments": {name: 1}}}])
        return {"prompt": [user("Q")], "completion": [calling], "tools": json.dumps([tool])}

    rows = [row("a"), row("b")]
    expected = [each.tokens for each in targets(write_rows(tmp_path / "plain", rows), folder).rows]
    for path in written(rows, tmp_path):
        assert [each.tokens for each in targets(path, folder).rows] == expected, path.name


def test_a_null_that_was_written_by_hand_is_kept(tmp_path):
    folder = write_model_files(tmp_path / "model", published_template("qwen3"))
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": None}}}
    path = write_rows(tmp_path / "a", [{"messages": [user("Q"), assistant("", tool_calls=[call])]}])
    (row,) = targets(path, folder).rows
    assert '{"a": null}' in make_encoder(folder).source.tokenizer.decode(row.tokens)


def test_ids_that_a_table_cut_short_are_refused_with_the_cause(model_dir, tmp_path):
    datasets.Dataset.from_list([{"input_ids": [9] * 1200}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="values were left out when the table was written"):
        targets(tmp_path / "a.csv", model_dir)


@pytest.mark.parametrize(
    "cell", ["Fill in:\n{0}\n|---|---|\n| a | b |", "{0}", "a\nprompt,label,system\nb"]
)
def test_a_table_in_a_cell_is_not_the_header(cell, tmp_path):
    rows = [{"prompt": cell.format("| question | answer | input |"), "note": "n"}] * 2
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    assert [record.fields for record in read_records(str(tmp_path / "a.csv"))] == rows
