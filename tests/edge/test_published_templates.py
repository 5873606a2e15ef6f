"""Every template that the trl package ships, and every way of storing one, against transformers."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from edge_support import assistant, make_encoder, user, write_model_files
from inphase import InputError
from inphase.data.dialect import Dialect
from inphase.data.thoughts import split_chat, thinking_rounds
from inphase.data.turn_spans import TargetWriter
from inphase.data.turn_weights import is_trained
from inphase.files import Record
from inphase.hf.template import ChatTemplate
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

TRL = importlib.util.find_spec("trl")
FILES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "D", "parameters": SCHEMA}}
]
CALL = {"id": "abc123456", "type": "function"}
CALL |= {"function": {"name": "look", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "look", "tool_call_id": "abc123456", "content": "Sunny"}
PLAIN = [user("Ask1"), assistant("Reply1 é"), user("Ask2"), assistant("Reply2")]
CALLING = [user("Ask1"), assistant("", tool_calls=[CALL]), RESULT, assistant("Reply2")]
THINKING = [
    [user("Ask1"), assistant("Reply2", reasoning_content="Idea")],
    [user("Ask1"), assistant("<think>Idea</think>Reply2")],
    [user("Ask1"), assistant("<think>Idea</think>Reply2", reasoning_content="Idea")],
    [user("Ask1"), assistant("<think>Idea</think>Reply2", reasoning_content="")],
]


def of_transformers(source, chat, tools=None, **more):
    """Its text and the ranges of its generation blocks, or None if the template fails there."""
    try:
        texts, ranges = render_jinja_template([chat], tools, None, source, **more, **VARIABLES)
    except Exception:
        return None, None
    return texts[0], ranges and ranges[0]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.mostly_slow(quick=21)
def test_a_published_template(path):
    source = path.read_text()
    ends = re.findall(
        r"<[^<>\s'\"]*(?:end|eot|eom|return|call\||turn\||/assistant)[^<>\s]*>", source, re.I
    )
    dialect = Dialect(ChatTemplate(source, path.name, VARIABLES, ["</s>", *ends]))
    writer = TargetWriter(dialect)

    def write(chat, tools=None):
        dialect.refuse_losses(chat, tools)
        turns = [index for index, each in enumerate(chat) if is_trained(each)]
        text, ranges = writer.write(chat, tools, turns)
        trained = [text[start:end] for start, end, _ in ranges]
        assert len(trained) == len(turns)
        assert not re.search("Ask|Sunny", "".join(trained))
        return text, trained

    text, trained = write(PLAIN)
    assert ["Reply1 é" in trained[0], "Reply2" in trained[1]] == [True, True]
    theirs, blocks = of_transformers(source, PLAIN, return_assistant_tokens_mask=True)
    if theirs and "Ask1" in theirs:  # else it wants its texts as lists of parts
        assert text == theirs
        asked, _ = of_transformers(source, PLAIN[:3], add_generation_prompt=True)
        assert dialect.render(PLAIN[:3], asks=True) == asked
        if text.startswith(asked):
            assert text[len(asked) :].startswith(trained[1])
        assert (
            dialect.render_unfinished(PLAIN, None)
            == (of_transformers(source, PLAIN, continue_final_message=True)[0])
        )
        # Publishers differ on the markup that a block holds, and trl's own copies follow one rule.
        if blocks and re.fullmatch(
            "(qwen|llama|smol|deepseek|cohere|inkling).*_training", path.stem
        ):
            assert [each.strip() for each in trained] == [text[a:b].strip() for a, b in blocks]

    for chat in (*THINKING, THINKING[0] + THINKING[1]):
        turns = range(1, len(chat), 2)
        rounds = thinking_rounds(chat, turns) if dialect.forgets_reasoning(False) else []
        try:
            replies = [each for part in split_chat(chat, turns, rounds) for each in write(part)[1]]
        except InputError as error:
            assert "thinking switched off" in str(error)
        else:
            assert len(replies) == len(turns)
            assert all(re.search("Idea.*Reply2", reply, re.DOTALL) for reply in replies)
            assert all(x.count("Idea") == 1 >= x.count("</think>") for x in replies)

    theirs, _ = of_transformers(source, CALLING, TOOLS)
    is_whole = theirs and all(word in theirs for word in ("A city.", "Oslo", "Sunny"))
    try:
        text, trained = write(CALLING, TOOLS)
    except InputError:
        assert not is_whole
    else:
        assert ["Oslo" in trained[0], "Sunny" in text, "Reply2" in trained[1]] == [True] * 3
        assert text == theirs or not is_whole


def named(word):
    return word + "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson }}"


LISTED = [{"name": name, "template": named(name)} for name in ("tool_use", "rag", "default")]
IN_FILES = {"additional_chat_templates/tool_use.jinja": named("file for tools")}


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (named("config"), {}),
        (LISTED, {}),
        (LISTED[1:], {}),
        ({each["name"]: each["template"] for each in LISTED}, {}),
        (LISTED, {"chat_template.jinja": named("file")}),
        (LISTED, {"chat_template.jinja": named("file") + "\r\n", **IN_FILES}),
        (None, {"additional_chat_templates/default.jinja": named("other file"), **IN_FILES}),
        (named("config"), {"chat_template.json": json.dumps({"chat_template": named("old")})}),
    ],
)
def test_the_template_is_the_one_that_transformers_picks(in_config, files, tools, tmp_path):
    folder = write_model_files(tmp_path / "model", in_config)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    encoder = make_encoder(folder)
    content = encoder.prompt_reader.read(Record("", {"prompt": "Q", "tools": tools}))
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        [user("Q")], tools=tools, add_generation_prompt=True
    )
    assert encoder.encode_prompt(content).tokens == expected["input_ids"]


def added(content):
    return {"content": content, "special": True, "normalized": False}


@pytest.mark.parametrize(
    ("settings", "in_map"),
    [
        ({}, {"eos_token": "<|eot_id|>"}),
        ({"bos_token": None}, {"bos_token": {"content": "<|endoftext|>"}}),
        ({"added_tokens_decoder": {}}, {"eos_token": "<|eot_id|>", "pad_token": "<|eot_id|>"}),
        ({"extra_special_tokens": {"turn_token": "<|eot_id|>"}}, {}),
        ({"added_tokens_decoder": {"270": added("<b>"), "269": added("<a>")}}, {}),
    ],
)
def test_special_tokens_are_those_that_transformers_reads(settings, in_map, tmp_path):
    template = (
        "{{ bos_token }}<a>{{ messages[0].content }}<b>{{ eos_token ~ pad_token ~ turn_token }}"
    )
    folder = write_model_files(tmp_path / "model", template)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    (folder / "special_tokens_map.json").write_text(json.dumps(in_map))
    encoder = make_encoder(folder)
    content = encoder.prompt_reader.read(Record("", {"prompt": "Q"}))
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template([user("Q")])
    assert encoder.encode_prompt(content).tokens == expected["input_ids"]
