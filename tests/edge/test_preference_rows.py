"""Preferences in other programs' forms give the same tokens, and bad ones a clear message."""

import datasets
import pytest
from edge_support import assistant, make_encoder, user, write_rows
from inphase import InputError
from inphase.data import dataset
from inphase.data.preferences import preference_set
from inphase.files import read_records

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = [SYSTEM, user("Hi"), assistant("Hello"), user("2+2?")]
GOOD, BAD = [assistant("4")], [assistant("five")]
SHAREGPT = [{"from": n, "value": x} for n, x in [("human", "Hi"), ("gpt", "Hello")]]
SHAREGPT.append({"from": "human", "value": "2+2?"})
ALPACA = {"instruction": "2+2?", "input": "", "system": "Be brief.", "history": [["Hi", "Hello"]]}
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2+2?\n\nAssistant:"
PROMPT = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    "<|im_start|>assistant\nHello<|im_end|>\n<|im_start|>user\n2+2?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
PAIRS = {
    "TRL": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "implicit prompt": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "repeated chat": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
    "repeated prompt": {"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "last question": {
        "prompt": "2+2?",
        "chosen": ASKED + GOOD,
        "rejected": ASKED + BAD,
        "messages": ASKED + GOOD,
    },
    "texts": {"Prompt": ASKED, "Chosen": "4", "Rejected": "five"},
    "a number": {"prompt": ASKED, "chosen": 4, "rejected": "five"},
    "Alpaca": ALPACA | {"chosen": "4", "rejected": "five"},
    "ShareGPT": {
        "conversations": SHAREGPT,
        "system": "Be brief.",
        "chosen": {"from": "gpt", "value": "4"},
        "rejected": {"from": "gpt", "value": "five"},
    },
    "OpenAI": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": GOOD,
        "non_preferred_output": BAD,
    },
    "ms-swift": {"messages": ASKED + GOOD, "rejected_response": "five"},
    "HH": {"system": "Be brief.", "chosen": f"{HH} 4", "rejected": f"{HH} five"},
}
SINGLES = {
    "TRL": {"prompt": ASKED, "completion": BAD, "label": False},
    "text": {"prompt": ASKED, "completion": "five", "label": "FALSE"},
    "Alpaca": ALPACA | {"output": "five", "kto_tag": False},
    "messages": {"messages": ASKED + BAD, "label": 0},
    "ShareGPT": {
        "conversations": [*SHAREGPT, {"from": "gpt", "value": "five"}],
        "system": "Be brief.",
        "kto_tag": False,
    },
}


@pytest.fixture
def read(model_dir, tmp_path):
    def read(rows, algorithm="dpo", **options):
        path = str(write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows)
        encoder = make_encoder(model_dir, **options)
        read.tokenizer = encoder.source.tokenizer
        return preference_set(path, read_records(path), encoder, algorithm, on_demand=True)

    return read


def texts(read, example):
    """Of each reply: what is only read, and what is trained."""
    rows = [reply.row for reply in example.replies]
    parts = [
        [[t for t, m in zip(row.tokens, row.loss_mask, strict=True) if m == on] for on in (0, 1)]
        for row in rows
    ]
    return [tuple(map(read.tokenizer.decode, each)) for each in parts]


EXPECTED = [(PROMPT, "4<|im_end|>\n"), (PROMPT, "five<|im_end|>\n")]


@pytest.mark.parametrize("form", PAIRS)
def test_every_form_of_a_pair(read, form):
    (example,) = read([PAIRS[form]]).examples
    assert texts(read, example) == EXPECTED


@pytest.mark.parametrize("form", ["TRL", "implicit prompt", "Alpaca", "ShareGPT", "OpenAI"])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_pairs_in_tables(read, form, kind, tmp_path):
    path = tmp_path / f"rows.{kind}"
    frame = datasets.Dataset.from_list([PAIRS[form]] * 2)
    getattr(frame, f"to_{kind}")(path)
    assert [texts(read, each) for each in read(path).examples] == [EXPECTED] * 2


@pytest.mark.parametrize("form", SINGLES)
def test_every_form_of_a_single_reply(read, form):
    (example,) = read([SINGLES[form]], "kto").examples
    assert (texts(read, example), example.desirable) == (EXPECTED[1:], False)


def test_kto_takes_a_pair_as_two_rows(read):
    examples = read([PAIRS["TRL"]], "kto").examples
    assert [(*texts(read, each), each.desirable) for each in examples] == [
        (EXPECTED[0], True),
        (EXPECTED[1], False),
    ]


def test_whole_texts_are_trained_from_where_they_part(read):
    start = "\n\nHuman: Hi\n\nAssistant: "
    (example,) = read(
        [{"chosen": start + "Yes", "rejected": start + "No"}], apply_chat_template=False
    ).examples
    assert texts(read, example) == [(start, "Yes<|im_end|>"), (start, "No<|im_end|>")]


def test_a_reply_may_be_empty_or_json(read):
    (example,) = read([{"prompt": ASKED, "chosen": "[1, 2]", "rejected": ""}]).examples
    assert texts(read, example) == [(PROMPT, "[1, 2]<|im_end|>\n"), (PROMPT, "<|im_end|>\n")]
    (plain,) = read(
        [{"prompt": "Q", "chosen": "a", "rejected": ""}], apply_chat_template=False
    ).examples
    assert texts(read, plain) == [("Q", "a<|im_end|>"), ("Q", "<|im_end|>")]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_pair_with_either_reply_too_long_is_left_out(read, is_large, monkeypatch, capsys):
    monkeypatch.setattr(dataset, "MOST_ENCODED_AT_ONCE", 2 if is_large else 100)
    short = {"prompt": "Hi", "chosen": "a", "rejected": "b"}
    rows = [short, short | {"rejected": "b" * 200}, short | {"chosen": "a" * 200}] * 200
    data = read(rows[: 600 if is_large else 6], max_length=100)
    assert len(data.examples) == (200 if is_large else 2)
    assert {texts(read, each)[1][1] for each in data.examples} == {"b<|im_end|>\n"}
    assert "left out" in capsys.readouterr().err
    assert 'preferences (prompt from "prompt", replies from "chosen" and "rejected")' in (
        data.recognised
    )


@pytest.mark.parametrize(
    ("row", "algorithm", "message"),
    [
        ({"prompt": "Hi", "chosen": "a"}, "dpo", r'jsonl:1: "rejected" is missing \(the row has'),
        ({"prompt": "Hi", "chosen": None, "rejected": "a"}, "dpo", '"chosen" is null'),
        (SINGLES["TRL"], "dpo", "are for --algorithm kto"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "a"}, "dpo", "in every row the two replies"),
        ({"prompt": "Hi", "chosen": "a", "rejected": [[]]}, "dpo", '"rejected" must be some text'),
        ({"chosen": [user("a"), *GOOD], "rejected": [user("b"), *BAD]}, "dpo", "the same turns"),
        (PAIRS["TRL"] | {"loss_weight": 2}, "dpo", "a preference takes no weight"),
        (PAIRS["TRL"] | {"chosen": [user("a"), *GOOD]}, "dpo", "neither begins with the prompt"),
        (PAIRS["TRL"] | {"chosen": [assistant("a", weight=0)]}, "dpo", "no token to learn"),
        (PAIRS["TRL"] | {"margin": "wide"}, "reward-model", '"margin" must be a number'),
        ({"prompt": "Hi", "chosen_ids": [1], "rejected_ids": [2]}, "dpo", "must be token ids"),
        ({"prompt": "Hi", "completion": "a"}, "kto", '"label" is missing'),
        ({"prompt": "Hi", "completion": "a", "label": -1}, "kto", "must be true or false"),
        ({"prompt": "Hi", "label": True}, "kto", '"completion" is missing'),
        ({"messages": ASKED, "label": True}, "kto", "ends with the assistant's reply"),
        ({"chosen_ids": [1, 2], "rejected_ids": [1, 3]}, "kto", "KTO needs it"),
        ({"prompt": None, "chosen": "So good", "rejected": "So bad"}, "dpo", '"prompt" is null'),
        ({"task": "Hi", "chosen": "good", "rejected": "bad"}, "dpo", "--prompt-key names another"),
        ({"chosen": "Q: a", "rejected": "Q: b"}, "dpo", "--no-apply-chat-template takes"),
    ],
)
def test_a_bad_row_is_named(read, row, algorithm, message):
    with pytest.raises(InputError, match=message):
        read([row], algorithm)
