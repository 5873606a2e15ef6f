import json

import pytest
from edge_support import (
    make_encoder,
    prompts,
    published_template,
    targets,
    write_model_files,
    write_rows,
)
from inphase import InputError

CLEAN = '{"prompt": "é\u2028?", "label": "1"}\n{"prompt": "b", "label": 2}\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\n").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, model_dir, tmp_path):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(saved)
    clean, other = targets(tmp_path / "clean", model_dir), targets(tmp_path / "saved", model_dir)
    assert [row.tokens for row in other.rows] == [row.tokens for row in clean.rows]
    assert (len(other.rows), other.fingerprint) == (2, clean.fingerprint)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", "label": "b"', "not valid JSON"),
        (b'{"prompt": "caf\xe9", "label": "b"}', "not valid UTF-8"),
        (b'{"prompt": "a", "label": "b"\n{"prompt": "c"}', "the row is not closed"),
        (b"[", "is never closed"),
        (b"// exported today", "found '// exported today'"),
        (b'"a"', "expected a JSON object"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"prompt": "a", "prompt": "b"}', '"prompt" is given twice'),
        (b'{"body": "a"}', '"prompt" is missing (the row has "body"); --prompt-key'),
        (b'{"promt": "a"}', 'did you mean "promt"?'),
        (b'{"Prompt": "a", "PROMPT": "b"}', '"PROMPT" and "Prompt" could both be "prompt"'),
        (b'{"conversations": [{"from": "function_call", "value": "f()"}]}', "a function call in"),
        (b'{"instruction": "a", "output": "b", "history": [["c"]]}', '"history" must be pairs'),
        (b'{"instruction": "a", "input": [1], "output": "b"}', '"input" must be some text'),
        (b'{"prompt": "a", "reward_model": {}}', '"reward_model.ground_truth" must be some text'),
        (b'{"prompt": null}', '"prompt" is null'),
        (b'{"prompt": " ", "label": 1}', '"prompt" must be some text'),
        (b'{"prompt": "\\ud83d", "label": 1}', "half of a character"),
        (b'{"prompt": "a"}', '"label" is missing'),
        (b'{"prompt": "a", "label": NaN}', '"label" must be some text or a number'),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', 'message 1 needs a "role"'),
        (b'{"messages": [{"role": "user", "content": {}}]}', 'needs text as its "content"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant turn"),
        (b'{"prompt": "a", "label": 1, "tools": "add"}', '"tools" must be a list'),
        (b'{"input_ids": []}', '"input_ids" must be a list'),
        (b'{"input_ids": [1, 288]}', '"input_ids" has 288 at index 1'),
        (b'{"input_ids": [1, -100]}', '"input_ids" has -100 at index 1'),
        (b'{"input_ids": [1, 2], "loss_mask": [1]}', '"loss_mask" has 1 entries'),
        (b'{"input_ids": [1, 2], "loss_mask": [0, 0.5]}', '"loss_mask" must be a list of 0 and 1'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_file_line_and_field(line, message, model_dir, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'{"input_ids": [1, 2]}\n\n' + line)
    with pytest.raises(InputError, match=r"rows\.jsonl:3: ") as caught:
        targets(tmp_path / "rows.jsonl", model_dir)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no rows"),
        (b"PAR1\0", "cannot read .*rows as Parquet"),
        (b'{"input_ids": [1, 2], "loss_mask": [1, 0]}', "no row has a token to learn"),
    ],
)
def test_a_useless_file_is_refused(content, message, model_dir, tmp_path):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=message):
        targets(tmp_path / "rows", model_dir)


def test_long_rows_are_left_out_and_counted(model_dir, tmp_path, capsys):
    path = write_rows(tmp_path / "rows", [{"input_ids": [9] * n} for n in (3, 6, 5, 7)])
    assert [len(row.tokens) for row in targets(path, model_dir, max_length=5).rows] == [3, 5]
    assert "left out 2 of 4 rows" in capsys.readouterr().err
    (row,) = prompts(path, model_dir, max_length=5).rows
    assert (len(row.tokens), row.max_new_tokens) == (3, 2)
    assert (
        f"left out 3 of 4 rows with no room for a reply within --max-length 5, first {path}:2"
        in (capsys.readouterr().err)
    )
    with pytest.raises(InputError, match="every row has more tokens than --max-length 2"):
        targets(path, model_dir, max_length=2)


def test_a_misspelt_optional_field_is_pointed_out(model_dir, tmp_path, capsys):
    targets(write_rows(tmp_path / "rows", [{"input_ids": [1, 2], "lossmask": [0, 1]}]), model_dir)
    assert "not used: lossmask" in capsys.readouterr().err


def test_every_form_of_a_prompt_gives_the_same_ids(model_dir, tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    text = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    ids = make_encoder(model_dir).source.tokenizer.encode(text)
    rows = [
        {"q": "hi", "a": "yo"},
        {"q": chat, "a": "yo", "max_new_tokens": 40},
        {"messages": [*chat, {"role": "assistant", "content": "yo"}]},
        {"input_ids": ids, "a": "yo", "max_new_tokens": 3},
    ]
    data = prompts(write_rows(tmp_path / "rows", rows), model_dir, prompt_key="q", label_key="a")
    assert [(example.row.tokens, example.label) for example in data.examples] == [(ids, "yo")] * 4
    assert [row.max_new_tokens for row in data.rows] == [16, 40, 16, 3]


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen2_5", "llama3"])
def test_public_chats_train_on_exactly_their_replies(public_sets, template, tmp_path):
    path = public_sets / "messages_chat.jsonl"
    folder = write_model_files(tmp_path / "model", published_template(template))
    tokenizer = make_encoder(folder).source.tokenizer
    end = "<|eot_id|>" if template == "llama3" else "<|im_end|>"
    for row, line in zip(targets(path, folder).rows, path.read_text().splitlines(), strict=True):
        replies = [m["content"] for m in json.loads(line)["messages"] if m["role"] == "assistant"]
        trained = [token for token, on in zip(row.tokens, row.loss_mask, strict=True) if on]
        assert tokenizer.decode(trained) == "".join(reply + end for reply in replies)
