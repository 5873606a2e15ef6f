"""A field of a request is honoured, or refused."""

import asyncio
import json
import math
import random
import threading
from types import SimpleNamespace
from typing import Literal

import aiohttp
import jsonschema
import openai
import pydantic
import pytest
from edge_support import assistant, make_encoder, published_template, user, write_model_files
from inphase import InputError
from inphase.serving import known_fields
from inphase.serving.engine import Engine
from inphase.serving.openai_api import ChatCompletion, TextCompletion
from inphase.serving.requests import Delta, Refusal, Request, Served
from inphase.serving.routes import Routes
from inphase.serving.sglang_api import Generation
from inphase.serving.strict_tools import fits
from inphase.serving.web import listen, make_app
from openai.types import completion_create_params as of_text
from openai.types.chat import completion_create_params as of_chat
from serving_support import tool
from transformers import PreTrainedTokenizerFast

BEGUN = [user("Q"), assistant("It is")]


class Model:
    """A folder's template and tokenizer, with a sampler that gives a set reply."""

    def __init__(self, folder, template):
        self.folder = write_model_files(folder / template, published_template(template))
        self.encoder = make_encoder(self.folder)
        self.served = Served(self.encoder.source, 4096)
        self.reply = ""

    async def sample(self, request):
        for token in self.served.encode(self.reply + "<|im_end|>"):
            yield Delta([token], [-1.0])

    def chat(self, **fields):
        return ChatCompletion(self.served, self.encoder, {"messages": [user("Q")]} | fields)

    def choice(self, reply, **fields):
        self.reply = reply
        return asyncio.run(self.chat(**fields).whole(self.sample))["choices"][0]

    def while_serving(self, work):
        async def run():
            app = make_app()
            app.add_routes(Routes(self, self.served, self.encoder, "m").routes())
            runner, port = await listen(app, "127.0.0.1", 0)
            try:
                return await work(f"http://127.0.0.1:{port}")
            finally:
                await runner.cleanup()

        return asyncio.run(run())


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("fields"), "qwen3")


def test_gpt_oss_s_channels_become_the_parts_of_a_message(tmp_path):
    model = Model(tmp_path, "gptoss")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    message = model.choice(f"{thought}<|channel|>final<|message|>Hi")["message"]
    assert message == {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}
    begun = model.choice(" so", messages=BEGUN, continue_final_message=True)
    assert begun["message"]["content"] == " so"


def test_a_chat_ends_with_its_turn_even_if_the_model_names_another_end(tmp_path, monkeypatch):
    model = Model(tmp_path, "qwen3")
    monkeypatch.setattr(type(model.served.source), "stop_tokens", [0])
    choice = model.choice("Hi<|im_end|>more")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hi", "stop")


CHANGING = {
    **{"ebnf": "a", "stop_regex": "a", "guided_grammar": "a", "structural_tag": "a"},
    **{"structured_outputs": {"grammar": "a"}, "min_tokens": 3, "bad_words": ["a"]},
    **{"use_beam_search": True, "allowed_token_ids": [9], "truncate_prompt_tokens": 1},
    **{"prompt_logprobs": 0, "lora_path": "a", "chat_template": "a"},
    **{"custom_logit_processor": "a", "return_hidden_states": True, "session_params": {"id": 1}},
    **{"functions": [{"name": "f"}], "suffix": "a", "best_of": 2, "do_sample": False},
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_field_that_the_sampler_lacks_is_refused_on_every_route(name, qwen):
    field = {name: CHANGING[name]}
    for ask in (
        lambda: qwen.chat(**field),
        lambda: TextCompletion(qwen.served, {"prompt": "a"} | field),
        lambda: Generation(qwen.served, {"text": "a"} | field),
        lambda: Generation(qwen.served, {"text": "a", "sampling_params": field}),
    ):
        with pytest.raises(Refusal, match=f"{name}.* is not supported"):
            ask()


def test_each_field_of_the_openai_package_is_known_or_refused(qwen):
    for types, known, ask in [
        (of_chat, known_fields.CHAT, lambda field: qwen.chat(**field)),
        (of_text, known_fields.COMPLETION, lambda field: TextCompletion(qwen.served, field)),
    ]:
        for name in types.CompletionCreateParamsBase.__annotations__.keys() - known:
            with pytest.raises(Refusal, match=name):
                ask({name: 7})


def test_labels_and_neutral_values_pass(qwen):
    idle = {"user": "u", "store": True, "regex": None, "bad_words": [], "return_meta_info": False}
    plain = qwen.chat(seed=1, rid="a").answers[0].request
    assert qwen.chat(**known_fields.NEUTRAL | idle, seed=1, rid="a").answers[0].request == plain


@pytest.mark.parametrize(
    ("fields", "theirs"),
    [
        ({"continue_final_message": True}, {"continue_final_message": True}),
        (
            {"chat_template_kwargs": {"continue_final_message": True}},
            {"continue_final_message": True},
        ),
        ({"add_generation_prompt": False}, {}),
        ({"reasoning_effort": "none"}, {"add_generation_prompt": True, "enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"add_generation_prompt": True}),
    ],
)
def test_the_prompt_is_that_of_transformers(fields, theirs, qwen):
    oracle = PreTrainedTokenizerFast.from_pretrained(qwen.folder)
    expected = oracle.apply_chat_template(BEGUN, **theirs)["input_ids"]
    assert qwen.chat(messages=BEGUN, **fields).answers[0].request.prompt == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [tool("f")]}, "does not write tools"),
        ({"documents": [{"title": "a", "text": "b"}]}, "does not write documents"),
        ({"reasoning_effort": "high"}, "has no effect"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
        ({"chat_template_kwargs": {"tools": []}}, "belongs in the request"),
    ],
)
def test_what_the_template_would_drop_is_refused(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Model(tmp_path, "smollm2").chat(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "low"}, "only switches thinking on or off"),
        ({"tools": [{"type": "custom", "name": "f"}]}, 'of the type "function"'),
    ],
)
def test_what_would_be_taken_for_something_else_is_refused(fields, message, qwen):
    with pytest.raises(Refusal, match=message):
        qwen.chat(**fields)


def test_tools_within_a_message_are_the_requests(qwen):
    system, tools = {"role": "system", "content": "S"}, [tool("f")]
    within = {"messages": [system | {"tools": tools}, user("Q")]}
    oracle = PreTrainedTokenizerFast.from_pretrained(qwen.folder)
    assert qwen.chat(**within).prompt_text == oracle.apply_chat_template(
        [system, user("Q")], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert qwen.choice('<tool_call>{"name": "f"}</tool_call>', **within)["message"]["tool_calls"]


def test_fields_that_shape_the_reply(qwen):
    reply = "<think>T</think>ab<|eot_id|>"

    def message(**fields):
        return tuple(qwen.choice(reply, **fields)["message"].values())[1:]

    assert message() == ("ab<|eot_id|>", "T")
    assert message(separate_reasoning=False) == (reply,)
    assert message(include_reasoning=False) == ("ab<|eot_id|>",)
    assert message(stop="a", include_stop_str_in_output=True) == ("a", "T")
    assert qwen.choice("a<|eot_id|>", skip_special_tokens=True)["message"]["content"] == "a"
    assert qwen.choice("a", return_token_ids=True)["token_ids"] == qwen.served.encode("a<|im_end|>")
    twice = '<tool_call>{"name": "f"}</tool_call>' * 2
    one = qwen.choice(twice, tools=[tool("f")], parallel_tool_calls=False)
    assert len(one["message"]["tool_calls"]) == 1


def test_a_thought_that_the_client_began_goes_on_as_reasoning(qwen):
    begun = {"messages": [user("Q"), assistant("<think>\nSo")], "continue_final_message": True}
    assert qwen.chat(**begun).prompt_text.endswith("assistant\n<think>\nSo")
    message = qwen.choice("on.</think>A", **begun)["message"]
    assert (message["reasoning_content"], message["content"]) == ("on.", "A")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink", "llama3_1", "deepseekv4_1_flash"])
def test_the_openai_client_gets_each_familys_call(template, tmp_path):
    model = Model(tmp_path, template)
    schema = {"properties": {"n": {"$ref": "#/$defs/N"}}, "$defs": {"N": {"enum": [1, 2]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    arguments = {"n": 2, "code": 'print("</tool_call>")\n'}
    turn = assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    oracle = PreTrainedTokenizerFast.from_pretrained(model.folder)
    whole = oracle.apply_chat_template([user("Q"), turn], tools=tools, tokenize=False)
    reply = whole.removeprefix(model.chat(tools=tools).prompt_text).rstrip()
    model.reply = reply[: reply.rindex("<")]  # without the end of the turn

    async def ask(url):
        request = {"model": "m", "messages": [user("Q")], "tools": tools}
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            plain = await client.chat.completions.create(**request)
            async with client.chat.completions.stream(**request) as stream:
                return plain, await stream.get_final_completion()

    for answer in model.while_serving(ask):
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", arguments)
        assert answer.choices[0].finish_reason == "tool_calls"


def test_a_strict_tool_is_called_only_as_its_schema_allows(qwen):
    class Move(pydantic.BaseModel):
        steps: int
        way: Literal["up", "down"]

    async def ask(url):
        request = {"model": "m", "messages": [user("Q")]}
        request["tools"] = [openai.pydantic_function_tool(Move)]
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            plain = await client.chat.completions.parse(**request)
            async with client.chat.completions.stream(**request) as stream:
                return [x.choices[0].message for x in (plain, await stream.get_final_completion())]

    def messages(**arguments):
        qwen.reply = (
            f"<tool_call>{json.dumps({'name': 'Move', 'arguments': arguments})}</tool_call>"
        )
        return qwen.while_serving(ask)

    for message in messages(steps=2, way="up"):
        assert message.tool_calls[0].function.parsed_arguments == Move(steps=2, way="up")
    for wrong in ({"steps": 2}, {"steps": 2, "way": "left"}, {"steps": 2, "way": "up", "more": 1}):
        for message in messages(**wrong):
            assert (message.tool_calls or None, message.content) == (None, qwen.reply)


@pytest.mark.parametrize("pattern", [r"^(\w+\s?)*$", "^(a|aa)+$"])
def test_a_pattern_that_backtracks_without_end_does_not_hang_the_server(pattern, qwen):
    schema = {"properties": {"text": {"pattern": pattern}, "inner": {"$ref": "#"}}}
    schema["$schema"] = "http://json-schema.org/draft-07/schema#"
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]

    def is_called(text):
        call = json.dumps({"name": "f", "arguments": {"inner": {"text": text}}})
        choice = qwen.choice(f"<tool_call>{call}</tool_call>", tools=tools)
        return choice["finish_reason"] == "tool_calls"

    assert is_called("a" * 90) and not is_called("a" * 90 + "!")


@pytest.mark.parametrize("others", ["additionalProperties", "unevaluatedProperties"])
def test_nor_does_such_a_pattern_of_names(others, qwen):
    inner = {"patternProperties": {"^(a|aa)+$": {"type": "integer"}}, others: False}
    inner["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    tools = [{"function": {"name": "f", "parameters": {"allOf": [inner]}, "strict": True}}]

    def is_called(arguments):
        call = json.dumps({"name": "f", "arguments": arguments})
        choice = qwen.choice(f"<tool_call>{call}</tool_call>", tools=tools)
        return choice["finish_reason"] == "tool_calls"

    assert is_called({"a" * 90: 1})
    assert not is_called({"a" * 90: "1"}) and not is_called({"a" * 90 + "!": 1})


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("^[A-Z]{3}$", "ABC", "ABC\n"),
        (r"^\d+$", "12", "\u0661\u0662"),
        (r"^\w+$", "e_1", "é"),
        (r"^[\w-.]+$", "a-b.c", "é"),
        (r"^[^\D]\W$", "1é", "\u0661é"),
        (r"a\b", "aé", "ab"),
        (r"^\p{L}+$", "é", "1"),
        (r"^(?<year>\d{2})$", "26", "2"),
        (r"^\$[$.]\\d.$", "$.\\dx", "$.\\d\r"),
    ],
)
def test_patterns_are_javascripts(pattern, matching, other, qwen):
    def is_called(schema, arguments):
        tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
        call = json.dumps({"name": "f", "arguments": arguments})
        choice = qwen.choice(f"<tool_call>{call}</tool_call>", tools=tools)
        return choice["finish_reason"] == "tool_calls"

    of_values = {"properties": {"text": {"pattern": pattern}}}
    of_names = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    assert is_called(of_values, {"text": matching}) and not is_called(of_values, {"text": other})
    assert is_called(of_names, {matching: 1}) and not is_called(of_names, {other: 1})


def test_patterns_of_names_decide_as_in_jsonschema():
    draw = random.Random(0)
    patterns, names = ["^a", "a", "b$", r"^a\.b$", r"\d", "^$"], ["a", "ab", "a.b", "a|b", "7", ""]

    def schema(depth):
        if depth == 0:
            return draw.choice(
                [{"type": "integer"}, {"minimum": 2}, {"$ref": "#/patternProperties/z"}]
            )
        part = {"patternProperties": {x: schema(depth - 1) for x in draw.sample(patterns, 2)}}
        others = draw.choice(["additionalProperties", "unevaluatedProperties", "title"])
        return part | {others: "" if others == "title" else False}

    def value(depth):
        keys = draw.sample(names, draw.randrange(3))
        return {key: value(depth - 1) for key in keys} if depth else draw.choice([1, 2, "text"])

    verdicts = []
    for _ in range(100):
        whole, arguments = schema(2), value(2)
        whole["patternProperties"]["z"] = {"type": "string"}
        verdicts.append(jsonschema.Draft202012Validator(whole).is_valid(arguments))
        tools = [{"function": {"name": "f", "parameters": whole, "strict": True}}]
        assert fits("f", arguments, tools) == verdicts[-1]
    assert 20 < sum(verdicts) < 80


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "dict"}, "no JSON Schema"),
        ({"pattern": "("}, "no JSON Schema"),
        ({"$ref": "other.json"}, "leads out of its schema"),
    ],
)
def test_a_strict_schema_that_cannot_be_checked_is_refused(schema, message, qwen):
    function = {"name": "f", "parameters": schema}
    reply = '<tool_call>{"name": "f"}</tool_call>'
    assert qwen.choice(reply, tools=[{"function": function}])["finish_reason"] == "tool_calls"
    with pytest.raises(Refusal, match=message):
        qwen.choice(reply, tools=[{"function": function | {"strict": True}}])


def test_a_huge_prompt_holds_up_no_other_request(tmp_path):
    model = Model(tmp_path, "qwen3")
    began, may_go_on, render = threading.Event(), threading.Event(), model.encoder.render_chat

    def held(*arguments):
        began.set()
        assert may_go_on.wait(30)
        return render(*arguments)

    model.encoder.render_chat = held

    async def ask(url):
        async with aiohttp.ClientSession(url) as session:
            body = {"messages": [user("a word " * 70_000)]}
            huge = asyncio.ensure_future(session.post("/v1/chat/completions", json=body))
            await asyncio.to_thread(began.wait, 30)
            health = await session.get("/health")
            may_go_on.set()
            return health.status, (await (await huge).json())["error"]["code"]

    assert model.while_serving(ask) == (200, "context_length_exceeded")


@pytest.mark.parametrize("logprob", [math.nan, -math.inf])
def test_no_answer_holds_a_number_that_json_lacks(logprob):
    reply = SimpleNamespace(
        tokens=[9], logprobs=[logprob], ended=True, truncated=True, drafted=0, accepted=0
    )
    progress = SimpleNamespace(id=0, reply=reply, prompt_logprobs=[], reused_tokens=0)
    reply.failure, progress.alternatives, progress.prompt_alternatives = "", [], []
    service = SimpleNamespace(submit=lambda *_: 0, run=lambda *_, **__: [progress])

    async def sample():
        engine = Engine(service, 1)
        try:
            return [delta.logprobs async for delta in engine.sample(Request([9], 1))]
        except Refusal as refusal:
            return refusal.status
        finally:
            engine.close()
            await engine.ended

    assert asyncio.run(sample()) == (500 if math.isnan(logprob) else [[-9999.0]])
