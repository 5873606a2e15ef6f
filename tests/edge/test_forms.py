"""Each form of row is recognised, and means what the same row spelt plainly does."""

import csv
import hashlib
import json

import inphase
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from edge_support import (
    assistant,
    call,
    prompts,
    published_template,
    targets,
    user,
    write_model_files,
    write_rows,
)
from inphase import InputError

SYSTEM = {"role": "system", "content": "S"}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOL_CHAT = {
    "messages": [
        SYSTEM,
        user("Q"),
        assistant("", tool_calls=[call(a=1), call(b="x")]),
        {"role": "tool", "content": "R1"},
        {"role": "tool", "content": '{"r": 2}'},
        assistant("A"),
    ],
    "tools": [{"type": "function", "function": ADD}],
}
CALLS = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": '{"b": "x"}'}]
TURNS = [
    *(("human", "Q"), ("function_call", json.dumps(CALLS))),
    *(("observation", "R1"), ("observation", {"r": 2}), ("gpt", "A")),
]
SHAREGPT = {
    "conversations": [{"from": role, "value": value} for role, value in TURNS],
    "system": "S",
    "tools": json.dumps([ADD]),
}
PLAIN = {"prompt": "Q", "label": "7"}
VERL = {
    "prompt": [user("Q")],
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "data_source": "sums",
    "extra_info": {"index": 3},
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen") / "model"
    return write_model_files(folder, published_template("qwen3_5_nothink"))


def encoded(data):
    return [(row.tokens, row.loss_mask) for row in data.rows]


@pytest.mark.parametrize(
    ("row", "same", "recognised"),
    [
        ({"question": "Q", "answer": 7}, PLAIN, 'question/answer (prompt from "question", label'),
        ({" Prompt": "Q", "LABEL": 7.0}, PLAIN, '(prompt from " Prompt", label from "LABEL")'),
        ({"input": "Q", "label": "7"}, PLAIN, "input/label"),
        ({"prompt": [user("Q")], "completion": [assistant("7")]}, PLAIN, "prompt/completion"),
        ({"messages": [user("Q")], "ground_truth": "7"}, PLAIN, "OpenAI messages (prompt from"),
        ({"prompt": "Q", "messages": [user("Q"), assistant(7)]}, PLAIN, "OpenAI messages (learn"),
        ({"problem": "Q", "solution": "7", "answer": "8"}, PLAIN, 'label from "solution"'),
        ({"prompt": 5, "label": "7"}, {"prompt": "5", "label": "7"}, "prompt/label"),
        (VERL, PLAIN, 'verl (prompt from "prompt", label from "reward_model.ground_truth")'),
        ({"instruction": "Q", "input": None, "output": "7"}, PLAIN, "Alpaca"),
        (
            {
                "instruction": "I",
                "input": "J",
                "output": "A",
                "system": "S",
                "history": [["a", "b"]],
            },
            {"prompt": [SYSTEM, user("a"), assistant("b"), user("I\nJ")], "label": "A"},
            'Alpaca (prompt from "instruction" and "input", label from "output")',
        ),
        (SHAREGPT, TOOL_CHAT, 'ShareGPT (learning the assistant\'s turns in "conversations")'),
        (
            {"messages": [{"Role": "Developer", "Content": "S"}, user("Q"), assistant("A")]},
            {"messages": [SYSTEM, user("Q"), assistant("A")]},
            "OpenAI messages",
        ),
        (
            {"messages": [user("Q"), assistant(None, function_call=CALLS[0])]},
            {"messages": [user("Q"), assistant("", tool_calls=[call(a=1)])]},
            "OpenAI messages",
        ),
        (
            {"Input IDs": "[9, 10.0]", "loss-mask": [False, "1"]},
            {"input_ids": [9, 10], "loss_mask": [0, 1]},
            "token ids",
        ),
    ],
)
def test_a_form_is_named_and_learnt_as_its_plain_spelling(row, same, recognised, qwen, tmp_path):
    data = targets(write_rows(tmp_path / "a", [row]), qwen)
    assert encoded(data) == encoded(targets(write_rows(tmp_path / "b", [same]), qwen))
    assert recognised in data.recognised


@pytest.mark.parametrize("row", [TOOL_CHAT, VERL, {"input_ids": [9, 10], "loss_mask": [0, 1]}])
def test_nested_rows_mean_the_same_in_parquet_and_in_a_table(row, qwen, tmp_path):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([row, row.values()])
    expected = encoded(targets(write_rows(tmp_path / "a.jsonl", [row]), qwen))
    assert encoded(targets(tmp_path / "a.parquet", qwen)) == expected
    assert encoded(targets(tmp_path / "a.csv", qwen)) == expected


def test_a_reward_gets_each_forms_label_and_the_forms_are_counted(qwen, tmp_path, capsys):
    rows = [
        *[VERL] * 2,
        {"problem": "Q", "solution": "so 7", "answer": 7, "max_new_tokens": "3"},
        SHAREGPT,
        {"query": "Q"},
    ]
    path = write_rows(tmp_path / "a", rows)
    data = prompts(path, qwen)
    assert [example.label for example in data.examples] == ["7", "7", 7, "A", None]
    assert data.examples[0].metadata == {"data_source": "sums", "index": 3}
    assert data.examples[2].row.max_new_tokens == 3
    assert data.recognised.removeprefix(f"{path}: ").split("; ") == [
        '2 rows of verl (prompt from "prompt", label from "reward_model.ground_truth")',
        '1 row of problem/answer (prompt from "problem", label from "answer")',
        '1 row of ShareGPT (prompt from "conversations", label from its last turn)',
        '1 row of prompts (prompt from "query", no label)',
    ]
    assert capsys.readouterr().err == f"{path}: fields that are not used: solution\n"


def test_forms_that_share_a_table_keep_their_labels(qwen, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,label,question,answer\na,1,,\n,,b,2\n")
    examples = prompts(tmp_path / "a.csv", qwen).examples
    assert [(each.prompt, each.label) for each in examples] == [("a", "1"), ("b", "2")]
    assert len(targets(tmp_path / "a.csv", qwen).examples) == 2
    assert capsys.readouterr().err == ""


def test_a_named_prompt_comes_before_token_ids(qwen, tmp_path):
    path = write_rows(tmp_path / "a", [{"input_ids": [9, 10], "question": "Q"}])
    assert prompts(path, qwen).rows[0].tokens == [9, 10]
    assert prompts(path, qwen, prompt_key="question").examples[0].prompt == "Q"


def test_flags_override_what_would_be_recognised(qwen, tmp_path):
    row = {"instruction": "I", "input": "J", "output": "A", "More": {"answers": ["x", "y"]}}
    path = write_rows(tmp_path / "a", [row])
    for options, expected in [
        ({}, ("I\nJ", "A")),
        ({"prompt_key": "instruction"}, ("I", "A")),
        ({"prompt_key": "Output", "label_key": "input"}, ("A", "J")),
        ({"label_key": "more.answers.1"}, ("I\nJ", "y")),
    ]:
        (example,) = prompts(path, qwen, **options).examples
        assert (example.prompt, example.label) == expected
    with pytest.raises(InputError, match='a:1: "absent" is missing'):
        targets(path, qwen, label_key="absent")


def test_a_label_in_a_spreadsheets_format_is_pointed_out(qwen, tmp_path, capsys):
    doubtful = ["12.0", "1.2E+03", "12,5", "1.234,5", "1\xa0234", "12-", "(12)"]
    plain = ["12", "-1.5", "1,234", "(1, 2)", "1e"]
    path = write_rows(tmp_path / "a", [{"prompt": "Q", "label": x} for x in plain + doubtful])
    assert [example.label for example in prompts(path, qwen).examples] == plain + doubtful
    assert f"is kept as text in 7 rows, first at {path}:6" in capsys.readouterr().err


def test_the_fingerprint_is_the_one_that_stored_runs_hold(qwen, tmp_path):
    rows = [{"prompt": f"é{n}", "label": n / 2, "Extra": [{"b": None}, {}]} for n in range(600)]
    too_long = {"prompt": "x" * 200, "label": 1}
    path = write_rows(tmp_path / "a", [*rows[:5], too_long, *rows[5:]])
    spelt = "".join(json.dumps(row, sort_keys=True) for row in rows)
    data = prompts(path, qwen, max_length=100, apply_chat_template=False)
    assert data.fingerprint == hashlib.sha256(spelt.encode()).hexdigest()


@pytest.mark.parametrize("how", [{"algorithm": "sft"}, {"reward": "exact"}], ids=["sft", "grpo"])
@pytest.mark.parametrize(
    ("name", "recognised"),
    [
        ("alpaca_identity.json", "91 rows of Alpaca"),
        ("gsm8k_test.jsonl", "1,319 rows of question/answer"),
        ("gsm8k_train_2000.jsonl", "2,000 rows of question/answer"),
        ("messages_chat.jsonl", "128 rows of OpenAI messages"),
        ("sharegpt_toolcall.json", "69 rows of ShareGPT"),
        ("verl_gsm8k.parquet", "200 rows of verl"),
    ],
)
def test_public_sets_train_as_they_are(name, recognised, how, public_sets, job, qwen, capsys):
    job |= {"model": qwen, "data": public_sets / name, "steps": 1, "batch_size": 1}
    small = {"group_size": 2} if "reward" in how else {}
    (step,) = inphase.train(**job, **how, **small, random_weights=True)
    assert f"{name}: {recognised}" in capsys.readouterr().err
    assert step["train/skipped"] == 0
    assert step["train/loss"] > 0 if "algorithm" in how else step["rollout/response_len/max"] > 0
