"""A model of random weights writes only what is asked for, in the server and in rollouts."""

import json
import math
import re
import shutil
from typing import Literal

import inphase
import jsonschema
import openai
import pydantic
import pytest
import torch
from edge_support import (
    assistant,
    byte_tokenizer,
    make_encoder,
    parity,
    published_template,
    read_replies,
    user,
    weights,
    write_model_files,
)
from inphase import InputError, _engine
from inphase.runtime.http_client import post_json
from inphase.serving.answer import Answer
from inphase.serving.openai_api import ChatCompletion
from inphase.serving.requests import Delta, Refusal, Served
from serving_support import running
from transformers import AutoModelForCausalLM

GAP = "train/train_rollout_logprob_abs_diff"
HELLO = {"model": "m", "messages": [user("Hello")], "seed": 0}


class Move(pydantic.BaseModel):
    way: Literal["up", "down"]
    steps: int = pydantic.Field(ge=1, le=30)
    note: str = pydantic.Field(max_length=3)


class Rest(pydantic.BaseModel):
    deeply: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("structured")
    files = write_model_files(root / "files", published_template("qwen2_5"))
    _engine.Model(str(files), "cpu", "float32", 0).export(str(root / "model"))
    return root / "model"


@pytest.fixture(scope="module")
def server(model):
    with running(model) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_openai_client_parses_each_reply(client):
    answer = client.chat.completions.parse(**HELLO, response_format=Move, n=8)
    with client.chat.completions.stream(**HELLO, response_format=Move) as stream:
        streamed = stream.get_final_completion()
    moves = [choice.message.parsed for choice in answer.choices]
    assert all(isinstance(move, Move) for move in moves) and len({x.steps for x in moves}) > 1
    assert streamed.choices[0].message.parsed == moves[0]


def test_any_object_is_json_or_is_cut_off(client):
    ends_soon = {byte_tokenizer().token_to_id(letter): 4 for letter in '"}'}
    request = {"response_format": {"type": "json_object"}, "logit_bias": ends_soon}
    choices = client.chat.completions.create(**HELLO, **request, n=8, max_tokens=60).choices
    whole = [json.loads(x.message.content) for x in choices if x.finish_reason == "stop"]
    assert whole and all(isinstance(value, dict) for value in whole)


def test_a_forced_call_fits_its_tool(client):
    tools = [openai.pydantic_function_tool(each) for each in (Move, Rest)]

    def calls(**more):
        choices = client.chat.completions.parse(**HELLO, tools=tools, n=8, **more).choices
        assert {choice.finish_reason for choice in choices} == {"tool_calls"}
        return [[type(x.function.parsed_arguments) for x in c.message.tool_calls] for c in choices]

    assert calls(tool_choice={"type": "function", "function": {"name": "Rest"}}) == [[Rest]] * 8
    single = calls(tool_choice="required", parallel_tool_calls=False)
    assert {tuple(each) for each in single} == {(Move,), (Rest,)}
    assert max(map(len, calls(tool_choice="required"))) > 1


@pytest.mark.parametrize(
    "field",
    [
        {"regex": r"(yes|no)/\d"},
        {"guided_regex": r"(yes|no)/\d"},
        {"structured_outputs": {"choice": ["yes/1", "no/2"]}},
        {"json_schema": json.dumps({"enum": ["yes/1", "no/2"]})},
    ],
    ids=str,
)
def test_every_route_takes_a_pattern(server, client, field):
    texts = [
        client.chat.completions.create(**HELLO, extra_body=field).choices[0].message.content,
        client.completions.create(model="m", prompt="a", extra_body=field).choices[0].text,
        server.generate([9], **field)["text"],
    ]
    assert all(re.fullmatch(r'"?(yes|no)/[0-9]"?', text) for text in texts)


def test_the_likeliest_tokens_are_those_of_transformers(model, server, client):
    request = {"logprobs": True, "top_logprobs": 3, "max_tokens": 4, "temperature": 0.5}
    answer = client.chat.completions.create(
        **HELLO, **request, extra_body={"return_token_ids": True}
    )
    prompt, (choice,) = answer.prompt_token_ids, answer.choices
    with torch.no_grad():
        ids = torch.tensor([prompt + choice.token_ids])
        logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits[0, :-1]
    values, tokens = (logits[len(prompt) - 1 :] / 0.5).log_softmax(1).topk(3)
    listed = [place.top_logprobs for place in choice.logprobs.content]
    assert torch.allclose(torch.tensor([[x.logprob for x in y] for y in listed]), values, atol=1e-4)
    spelt = [[byte_tokenizer().decode([x], False) for x in row] for row in tokens.tolist()]
    assert [[x.token for x in place] for place in listed] == spelt

    values, tokens = logits[: len(prompt)].log_softmax(1).topk(1)
    echo = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1}
    first, *places = client.completions.create(model="m", **echo).choices[0].logprobs.top_logprobs
    assert first is None
    assert [max(x.values()) for x in places] == pytest.approx(values.flatten().tolist(), abs=1e-4)
    request = {"input_ids": prompt, "return_logprob": True, "top_logprobs_num": 1}
    request |= {"logprob_start_len": 0, "sampling_params": {"max_new_tokens": 1}}
    found = server.call("/generate", request)[1]["meta_info"]
    places = found["input_top_logprobs"][1:] + found["output_top_logprobs"]
    assert [place[0][1] for place in places] == tokens.flatten().tolist()


def test_the_bytes_of_tokens_join_into_a_character(client):
    request = {"logprobs": True, "top_logprobs": 1, "extra_body": {"regex": "é€ 😀"}}
    (choice,) = client.chat.completions.create(**HELLO, **request).choices
    chunks = client.chat.completions.create(**HELLO, **request, stream=True)
    places = choice.logprobs.content
    assert [x.bytes for x in places[:-1]] == [[byte] for byte in "é€ 😀".encode()]
    assert bytes(places[-1].bytes) in (b"<|im_end|>", b"<|endoftext|>")
    streamed = [x for chunk in chunks for x in chunk.choices[0].logprobs.content]
    assert [x.bytes for x in streamed] == [x.bytes for x in places]


def test_each_alternative_has_its_bytes(client):
    lead_byte, padding = byte_tokenizer().encode("€").ids[0], 287
    request = {"logprobs": True, "top_logprobs": 2, "max_tokens": 1}
    bias = {lead_byte: 100, padding: 50}
    (choice,) = client.chat.completions.create(**HELLO, **request, logit_bias=bias).choices
    assert [x.bytes for x in choice.logprobs.content[0].top_logprobs] == [[0xE2], []]


def test_biases_and_penalties_reach_the_sampler(client):
    a, b = (byte_tokenizer().token_to_id(letter) for letter in "ab")

    def text(**more):
        request = {"logit_bias": {a: 51, b: 50}, "temperature": 0, "max_tokens": 4} | more
        return client.chat.completions.create(**HELLO, **request).choices[0].message.content

    assert text() == "aaaa"
    assert text(presence_penalty=2) == "abaa"
    assert text(frequency_penalty=2) == "abab"
    assert text(temperature=1, max_tokens=30) != "a" * 30
    assert text(temperature=1, max_tokens=30, extra_body={"min_p": 0.9}) == "a" * 30


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "(a"}, "cannot be used.*unclosed group"),
        ({"regex": "a", "guided_choice": ["a"]}, "only one of regex and guided_choice"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos does not go"),
        ({"regex": "a" * 2**20}, "over the limit"),
        ({"regex": "a\\"}, "cannot be used"),
        ({"regex": "\ud800"}, "half of a character"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be used"),
        ({"json_schema": {"$ref": "#"}, "stream": True}, "'#' recurses without end"),
        ({"json_schema": {"properties": {"id": {"enum": [2**53 + 1]}}}}, "up to 2.53 are exact"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "from 0 to 20"),
        ({"logit_bias": {"288": 1}}, "token ids below 288"),
        ({"logit_bias": {"1": 101}}, "-100 to 100"),
        ({"repetition_penalty": 0}, "from 0.01"),
    ],
    ids=lambda value: str(value)[:40].encode(errors="replace").decode(),
)
def test_what_cannot_be_enforced_is_refused(server, fields, message):
    status, answer = server.call("/v1/chat/completions", HELLO | fields)
    assert status == 400 and re.search(message, answer["error"]["message"]), answer


ROOT = {"$ref": "#"}
LINKED = {"type": "object", "properties": {"next": ROOT}}


@pytest.mark.parametrize(
    "schema",
    [
        ROOT,
        {"anyOf": [ROOT, {"allOf": [ROOT]}]},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
        {"properties": {"a/b": {"oneOf": [{"$ref": "#/properties/a~1b/oneOf/0"}]}}},
        LINKED | {"required": ["next"]},
        {"type": "array", "items": ROOT, "minItems": 1},
    ],
    ids=str,
)
def test_a_schema_that_recurses_without_end_is_refused_before_a_run(job, model, schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(InputError, match="recurses without end"):
        inphase.train(**job | {"model": model}, reward=parity, response_format=wanted)
    assert not job["out"].exists()


@pytest.mark.parametrize(
    "schema",
    [
        LINKED | {"additionalProperties": False},
        {"anyOf": [LINKED | {"required": ["next"]}, {"type": "null"}]},
        {"type": "array", "items": ROOT, "maxItems": 1},
        {"const": ROOT, "$defs": {"unused": {"$ref": "#/$defs/unused"}}},
    ],
    ids=str,
)
def test_recursion_with_a_way_out_is_sampled(client, schema):
    ends_soon = {byte_tokenizer().token_to_id(letter): 9 for letter in "n]}"}
    request = {"extra_body": {"json_schema": schema}, "logit_bias": ends_soon}
    (choice,) = client.chat.completions.create(**HELLO, **request).choices
    jsonschema.validate(json.loads(choice.message.content), schema)


SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 4},
        "way": {"$ref": "#/$defs/Way"},
        "steps": {"type": "integer", "minimum": 1, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["way"],
    "$defs": {"Way": {"enum": ["up", "down"]}},
}
FAMILIES = {
    "qwen3": ["<tool_call>", "</tool_call>"],
    "qwen3_5_think": ["<tool_call>", "</tool_call>"],
    "qwen3_5_nothink": [],
    "llama3_1": [],
    "deepseekv4_1_flash": ["\uff5cDSML\uff5c"],
    "glm4_7": ["<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    "mistral_medium_3_5": ["[TOOL_CALLS]", "[ARGS]"],
    "gptoss": ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
}
ENDINGS = {
    "llama": "<|eot_id|>",
    "deeps": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gptos": "<|call|>",
}


def random_reply(chat, random):
    """Takes any token that the grammar allows, and those that may end a text more often."""
    request = chat.answers[0].request
    grammars, tokens = request.grammar.reader, []
    matcher, closers = grammars.start(request.grammar.text), grammars.tokenizer.added_ids
    odds = torch.ones(288).index_fill_(0, torch.tensor(list(closers)), 40)
    while not tokens or tokens[-1] not in request.stop_tokens:
        (mask,), (failure,) = grammars.advance([matcher], [tokens[-1:]])
        assert not failure and len(tokens) < 2000
        allowed = (mask.unsqueeze(1) >> torch.arange(8) & 1).flatten()[:288]
        tokens.append(torch.multinomial(odds * allowed, 1, generator=random).item())
    answer = Answer(request, grammars.tokenizer)
    answer._take(Delta(tokens, [0.0] * len(tokens)))
    return chat.message(answer)


def encoder_of(template, tmp_path):
    folder = write_model_files(tmp_path / "model", published_template(template))
    ending = ENDINGS.get(template[:5], "<|im_end|>")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([*FAMILIES[template], ending])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": ending}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return make_encoder(folder)


@pytest.mark.parametrize("template", FAMILIES)
def test_each_family_s_forced_calls_are_read_back(template, tmp_path):
    encoder = encoder_of(template, tmp_path)
    function = {"name": "move", "description": "Moves.", "parameters": SCHEMA}
    request = {"messages": [user("Q")], "tools": [{"type": "function", "function": function}]}
    served, random = Served(encoder.source, 4096), torch.Generator().manual_seed(0)

    chat = ChatCompletion(served, encoder, request | {"tool_choice": "required"})
    keys = set()
    for message in (random_reply(chat, random) for _ in range(12)):
        assert not message["content"] and message["tool_calls"], message
        for call in message["tool_calls"]:
            jsonschema.validate(arguments := json.loads(call["function"]["arguments"]), SCHEMA)
            keys.add(tuple(arguments))
    assert len(keys) > 1 and {key for own in keys for key in own} == SCHEMA["properties"].keys()

    chat = ChatCompletion(served, encoder, {"messages": [user("Q")], "regex": "[0-9]{2}"})
    messages = [random_reply(chat, random) for _ in range(6)]
    assert all(re.fullmatch("[0-9]{2}", message["content"]) for message in messages)
    if template in ("qwen3", "qwen3_5_think", "glm4_7", "gptoss"):
        assert any(message.get("reasoning_content") for message in messages)


NAMED_LIKE_A_KEYWORD = {
    "type": "object",
    "properties": {"const": ROOT},
    "required": ["const"],
    "additionalProperties": False,
}


def list_of(items):
    return {"type": "array", "items": items, "maxItems": 1}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink"], ids=["json", "tags"])
@pytest.mark.parametrize(
    ("inner", "more"),
    [
        (list_of(ROOT), {}),
        (list_of(ROOT), {"$id": "urn:tree", "$schema": "http://json-schema.org/draft-07/schema#"}),
        (list_of({"$ref": "#/properties/size"}), {}),
        ({"$ref": "#/$defs/Kids"}, {"$defs": {"Kids": list_of(ROOT)}}),
        (list_of(NAMED_LIKE_A_KEYWORD), {}),
        (list_of({"const": ROOT}), {}),
    ],
    ids=str,
)
def test_a_parameter_s_references_lead_from_the_tool_s_schema(template, inner, more, tmp_path):
    encoder = encoder_of(template, tmp_path)
    properties = {"size": {"enum": [1, 2]}, "inner": inner}
    schema = more | {"type": "object", "properties": properties, "required": [*properties]}
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}
    request = {"messages": [user("Q")], "tools": [tool], "tool_choice": "required"}
    chat = ChatCompletion(Served(encoder.source, 4096), encoder, request)
    random = torch.Generator().manual_seed(0)
    calls = [call for _ in range(8) for call in random_reply(chat, random)["tool_calls"]]
    arguments = [json.loads(call["function"]["arguments"]) for call in calls]
    for each in arguments:
        jsonschema.validate(each, schema)
    assert any(each["inner"] for each in arguments)


def test_a_template_without_calls_cannot_force_one(tmp_path):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    encoder = make_encoder(write_model_files(tmp_path / "model", template))
    request = {"messages": [user("Q")], "tools": [{"name": "f"}], "tool_choice": "required"}
    with pytest.raises(Refusal, match="cannot force a call"):
        ChatCompletion(Served(encoder.source, 4096), encoder, request)


def responses(out, step=1):
    return [reply["response"] for group in read_replies(out, step) for reply in group["replies"]]


def test_a_run_under_a_regex_trains_on_what_it_sampled_and_resumes(job, tmp_path):
    def reward(sample):
        return sample.response.startswith("no")

    job |= {"regex": r"(yes|no) \d", "reward": reward, "exact": True, "steps": 8}
    job |= {"max_new_tokens": 8, "sample_ahead": 1, "save_every": 4, "eval_data": job["data"]}
    whole = inphase.train(**job)
    assert all(re.fullmatch(r"(yes|no) [0-9]", text) for text in responses(job["out"]))
    assert whole[0][GAP] == 0 and whole[0]["train/entropy_loss"] < math.log(10)
    assert whole[-1]["eval/rows"] == 1 and whole[-1]["rollout/raw_reward"] > 0.8

    again = shutil.copytree(job["out"], tmp_path / "again")  # whose buffer holds a step's replies
    shutil.rmtree(again / "checkpoints/step-000008")
    shutil.rmtree(again / "model")
    inphase.train(**job | {"out": again})
    assert weights(again / "model") == weights(job["out"] / "model")


def test_each_turn_of_an_episode_has_its_own_grammar(job, model):
    seen = []

    class Walk:
        tools = [openai.pydantic_function_tool(Rest)]  # noqa: RUF012
        tool_choice = {"type": "function", "function": {"name": "Rest"}}  # noqa: RUF012

        def __init__(self, sample):
            self.messages = []
            seen.append(self.messages)

        def step(self, message):
            self.messages.append(message)
            self.regex = "left|right" if len(self.messages) == 2 else None
            self.tool_choice = "none" if self.regex else "auto"
            return "ok" if len(self.messages) < 3 else None

    job |= {"model": model, "environment": Walk, "reward": parity, "exact": True}
    (metrics,) = inphase.train(**job | {"steps": 1, "batch_size": 1, "max_new_tokens": 80})
    assert metrics[GAP] == 0 and len(seen) == 4
    for call, free, last in seen:
        Rest.model_validate_json(call["tool_calls"][0]["function"]["arguments"])
        assert len(free["content"]) > 0 and last["content"] in ("left", "right")


def test_an_agent_may_ask_for_a_structure_but_not_for_another_distribution(job):
    texts, refusals = [], []

    async def agent(sample, url):
        messages = [user("Q")]
        for more in ({"regex": "[ab]c"}, {}):  # the second turn takes the run's
            answer = await post_json(f"{url}/chat/completions", {"messages": messages} | more)
            messages += [assistant(answer["choices"][0]["message"]["content"]), user("Q")]
        texts.append(messages[1]["content"] + messages[3]["content"])
        try:
            await post_json(f"{url}/chat/completions", {"messages": messages, "min_p": 0.1})
        except Exception as error:
            refusals.append(str(error))
        return texts[-1].startswith("a")

    (metrics,) = inphase.train(**job | {"steps": 1}, agent=agent, regex="[0-9]", exact=True)
    assert metrics[GAP] == 0 and all(re.fullmatch("[ab]c[0-9]", text) for text in texts)
    assert len(refusals) == len(texts) == 12 and "min_p is not supported" in refusals[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "--regex: the schema or pattern cannot be used"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "not both"),
        ({"response_format": {"type": "object"}}, "response_format must be"),
        ({"regex": "a", "engines": 1}, "engines do not go with --regex"),
    ],
)
def test_a_run_refuses_a_bad_structure_before_it_starts(job, options, message):
    with pytest.raises(InputError, match=message):
        inphase.train(**job, reward=parity, **options)
    assert not job["out"].exists()
