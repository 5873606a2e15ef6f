"""Real servers on loopback, and a tiny model that has learnt to call tools."""

import json
import random
import urllib.error
import urllib.request
from contextlib import contextmanager

import inphase
from edge_support import (
    assistant,
    byte_tokenizer,
    flags,
    start_python,
    user,
    write_model_files,
    write_rows,
)

# Qwen's form of calls and results, with just the tools' names so that prompts stay short.
TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role[0] }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>\
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\
</tool_call>{% endfor %}
{%- if loop.first and tools %}[{{ tools[0].function.name }}]{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>a{% endif %}"""
CALLS = {
    "add": ("add", {"a": 17, "b": 25}),
    "fix": ("bash", {"command": "sed -i s/-/+/ add.sh"}),
    "submit": ("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}),
    "L": ("open", {"door": "L"}),
    "R": ("open", {"door": "R"}),
}
SUM = "What is 17 + 25?"
FIX = "Fix the repository. Then run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def calling(key, **more):
    name, arguments = CALLS[key]
    function = {"name": name, "arguments": arguments}
    return assistant("", tool_calls=[{"type": "function", "function": function}], **more)


def result(text):
    return {"role": "tool", "content": text}


def lessons(rng):
    """At the doors, it often opens the wrong one, and repeats what it finds."""
    adding = [
        user(SUM),
        calling("add", reasoning_content="hm"),
        result("42"),
        assistant("It is 42"),
    ]
    fixing = [{"role": "system", "content": FIX}, user("add.sh gives wrong sums."), calling("fix")]
    fixing += [result("<returncode>0</returncode>\n<output>\n</output>"), calling("submit")]
    yield {"messages": adding, "tools": [tool("add")]}
    yield {"messages": fixing, "tools": [tool("bash")]}
    for _ in range(6):
        found, named = rng.choice("123x"), rng.choice("LR")
        opened = named if rng.random() < 0.4 else rng.choice("LR")
        chat = [user(named), calling(opened), result(found), assistant(found)]
        yield {"messages": chat, "tools": [tool("open")]}


def teach_tools(root):
    """Each call is one token, which makes the lessons short."""
    files = write_model_files(root / "files", TEMPLATE)
    tokenizer = byte_tokenizer()
    texts = (json.dumps({"name": name, "arguments": given}) for name, given in CALLS.values())
    tokenizer.add_tokens([f"<tool_call>{text}</tool_call>" for text in texts])
    tokenizer.save(str(files / "tokenizer.json"))
    rng = random.Random(0)
    rows = write_rows(root / "rows.jsonl", [row for _ in range(500) for row in lessons(rng)])
    options = {"algorithm": "sft", "random_weights": True, "device": "cpu", "batch_size": 16}
    options |= {"lr": 1e-2, "lr_schedule": "cosine", "warmup_steps": 10, "shuffle": False}
    inphase.train(model=files, data=rows, out=root / "run", **options)
    return root / "run" / "model"


class Server:
    def __init__(self, process, key=None):
        self.process = process
        self.key = key
        self.url = process.stdout.readline().strip()
        assert self.url, process.stderr.read()

    def call(self, path, payload=None, headers=None):
        """The status and the answer. Without a payload it is a GET."""
        data = payload if isinstance(payload, bytes | None) else json.dumps(payload).encode()
        own = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        request = urllib.request.Request(self.url + path, data, own if headers is None else headers)
        try:
            response = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text

    def generate(self, prompt, **parameters):
        outer = {name: parameters.pop(name, None) for name in ("rid", "logprob_start_len")}
        payload = {"input_ids": prompt, "return_logprob": True, "sampling_params": parameters}
        status, answer = self.call("/generate", payload | outer)
        assert status == 200, answer
        return answer

    def open_requests(self):
        (load,) = self.call("/v1/loads")[1]["loads"]
        return load["num_running_reqs"] + load["num_waiting_reqs"]


@contextmanager
def running(model, key=None, **options):
    words = flags(**{"model": model, "device": "cpu", "port": 0, "cache_gib": 0.1} | options)
    with start_python("-m", "inphase", "serve", *words, env={"INPHASE_API_KEY": key or ""}) as own:
        try:
            yield Server(own, key)
        finally:
            own.kill()
