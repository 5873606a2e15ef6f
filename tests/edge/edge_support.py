"""Small models, data files and command lines for the tests of the Python package."""

import asyncio
import importlib.util
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from inphase import _engine
from inphase.config.schema import parse_values, with_defaults
from inphase.config.text_options import TextOptions
from inphase.data.dataset import prompt_set, target_set
from inphase.data.encoder import Encoder
from inphase.files import read_records
from inphase.hf.source import ModelSource
from inphase.runtime import time_limits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROOT = Path(__file__).parents[2]
VOCAB_SIZE = 288  # padded beyond the tokenizer's, as published models are
SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
END_OF_TEXT, END_OF_TURN = 0, 2
NEVER = 3600  # seconds: a limit that passes only if the test ends it
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "float32",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "eos_token_id": END_OF_TEXT,
}
# A short command line in slime's flags, for the fixture `launch`.
SHORT = """
--hf-checkpoint {model} --save {out} --prompt-data {data} --input-key question --label-key answer
--num-rollout 1 --rollout-batch-size 2 --n-samples-per-prompt 4 --rollout-max-response-len 4
--rm-type f1
"""

needs_math_verify = pytest.mark.skipif(
    importlib.util.find_spec("math_verify") is None, reason="math-verify is not installed"
)


def byte_tokenizer():
    """A token for each byte, and merges by which "hello" has more than one spelling."""
    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_model_files(folder, template=CHATML, tokenizer=True):
    """Everything but the weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    if tokenizer:
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": {"__type": "AddedToken", "content": "<|begin_of_text|>"},
            "eos_token": "<|im_end|>",
            "chat_template": template,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def published_template(name):
    """A real model's template, from the copies that the trl package ships."""
    package = importlib.util.find_spec("trl")
    if package is None:
        pytest.skip("trl is not installed")
    return (Path(package.origin).with_name("chat_templates") / f"{name}.jinja").read_text()


def make_encoder(folder, **options):
    text_options = with_defaults(TextOptions, parse_values(TextOptions, options))
    return Encoder(ModelSource(str(folder), random_weights=True), text_options)


def targets(path, model, **options):
    return target_set(str(path), read_records(str(path)), make_encoder(model, **options))


def prompts(path, model, **options):
    return prompt_set(str(path), read_records(str(path)), make_encoder(model, **options), 16)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(out):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def read_replies(out, step):
    lines = (out / "replies" / f"step-{step:06}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def parity(sample):
    """A reward that differs within a group, whatever the model."""
    return sample.tokens[-1] % 2


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flags(**options):
    names = {name: "--" + name.replace("_", "-") for name in options}
    return [names[key] if x is True else f"{names[key]}={x}" for key, x in options.items()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def end_plain_limit(once=False):
    """The main thread's innermost limit passes in a moment. `once` leaves it to clean up."""
    limit, timer = [*time_limits._timers.items()][-1]
    time_limits._set_timer(timer, limit, 0.1)
    if once:
        time_limits._LIBRT.timer_settime(timer, 0, struct.pack("4l", 0, 0, 0, 10**8), None)


class AsyncLimits:
    """Lets a test say when each `within(NEVER, ...)` passes."""

    def __init__(self, monkeypatch):
        self._alarms, wait = {}, asyncio.wait

        async def wait_for_alarm(tasks, *, timeout=None, **options):
            if timeout != NEVER:
                return await wait(tasks, timeout=timeout, **options)
            (task,) = tasks
            alarm = self._alarms[task] = task.get_loop().create_future()
            try:
                await wait([task, alarm], return_when=asyncio.FIRST_COMPLETED)
            finally:
                del self._alarms[task]
            return await wait(tasks, timeout=0)

        monkeypatch.setattr(asyncio, "wait", wait_for_alarm)

    def end_own(self):
        """The calling task's."""
        self._alarms[asyncio.current_task()].set_result(None)

    def end_last(self):
        """From another thread, once no other limit is running."""
        while len(alarms := [*self._alarms.values()]) != 1:
            time.sleep(0.002)
        (alarm,) = alarms
        alarm.get_loop().call_soon_threadsafe(alarm.set_result, None)


def start_python(*arguments, **popen):
    path = os.pathsep.join([str(ROOT / "python"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **popen.pop("env", {})}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **popen}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **streams)


def run_python(*arguments, timeout=120, **popen):
    with start_python(*arguments, **popen) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").glob("*"))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def in_second_step(action):
    """A reward that does something else first, once. The rows must not be shuffled."""
    pending = [action]

    def reward(sample):
        if sample.prompt == "2+1=" and pending:
            pending.pop()()
        return parity(sample)

    return reward


def options_of_run():
    return json.loads(_engine.latest_checkpoint("run").metadata)["options"]
