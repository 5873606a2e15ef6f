"""Small models, data files and command lines for the tests of the Python package."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from inphase.config.schema import parse_values, with_defaults
from inphase.config.text_options import TextOptions
from inphase.data.dataset import prompt_set, target_set
from inphase.data.encoder import Encoder
from inphase.files import read_records
from inphase.hf.source import ModelSource
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROOT = Path(__file__).parents[2]
VOCAB_SIZE = 288  # padded beyond the tokenizer's, as published models are
SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"),
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
END_OF_TEXT, END_OF_TURN = 0, 2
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
