"""Writes the fuzzers' first inputs into a folder. What earlier runs have added there stays."""

import gzip
import io
import json
import lzma
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import pyarrow.parquet
import torch
from edge_support import ROOT, assistant, call, user
from engine_models import (
    CONFIGS,
    MULTIMODAL,
    NARROW,
    SPARSE,
    YARN_ROPE,
    random_tensors,
    write_folder,
)
from engine_runs import Job
from engine_spellings import quantised
from inphase._engine import Row
from safetensors.torch import save


def contents(*folders):
    """As folder_fuzzer.cpp takes them."""
    files = {}
    for path in (path for folder in folders for path in Path(folder).iterdir()):
        data = path.read_bytes()
        if path.suffix == ".safetensors":
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            files[path.name] = {
                name: {"dtype": entry["dtype"], "shape": entry["shape"]}
                for name, entry in header.items()
                if name != "__metadata__"
            }
        else:
            files[path.name] = json.loads(data) if path.suffix == ".json" else None
    if "state.json" in files:  # with checksums, no mutation would get past the first check
        del files["state.json"]["checksum"]
        files["state.json"]["format_version"] = 1
    return files


def folders(scratch):
    for config in [*NARROW.values(), *SPARSE.values(), MULTIMODAL]:
        yield {"config.json": config}
    # A null counts as absent, and gives the mutator a place for each key that the engine reads.
    source = "".join(path.read_text() for path in (ROOT / "src/models").glob("*.cpp"))
    unset = dict.fromkeys(re.findall(r'\.\w+\("([a-z_]+)"', source))
    for config in SPARSE.values():
        yield {"config.json": unset | config}
    yield {"config.json": CONFIGS["llama"] | {"rope_scaling": unset | YARN_ROPE}}
    for name in ("qwen3-moe", "deepseek-v4"):
        config, settings, stored, _ = quantised(name, block=(16, 16))
        yield contents(write_folder(scratch / name, config | settings, stored))

    config = CONFIGS["llama"] | {"num_hidden_layers": 1}
    model = write_folder(scratch / "llama", config, random_tensors(config), shards=2)
    yield contents(model)
    rows = [Row([1, 2, n]) for n in range(9)]
    runs = {
        "lora": {"lora_rank": 2, "lora_alpha": 4},
        "int4": {"quantization": "int4"},
        "buffer": {"algorithm": "grpo", "over_sampling": 5, "partial_rollout": True},
    }
    for name, options in runs.items():
        Job(model, "cpu", rows, scratch / name, steps=1, **options).finish()
        yield contents(model, scratch / name / "checkpoints/step-000001")
    yield contents(model, scratch / "lora/adapter")
    yield contents(scratch / "int4/model")


def containers(row):
    text = json.dumps(row).encode()
    yield from (gzip.compress(text), lzma.compress(text), pyarrow.compress(text, "zstd", True))
    archive, table = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("rows.json", text)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), table, store_schema=False)
    yield from (archive.getvalue(), table.getvalue())


def texts():
    """The first byte picks the parser in text_fuzzer.py."""
    calling = assistant("", tool_calls=[call(a=1)], reasoning_content="hm", weight=1)
    chat = [user("a"), calling, {"role": "tool", "content": "1"}, assistant("b")]
    turns = [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f"}'}]
    rows = [
        {"prompt": "a", "label": 1, "metadata": {"b": 2}, "max_new_tokens": 3},
        {"messages": chat, "tools": [{"name": "add"}]},
        {"conversations": turns, "system": "s", "tools": "[]"},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
        {"prompt": [user("a")], "reward_model": {"ground_truth": "1"}, "extra_info": {}},
        {"input_ids": [1, 2], "loss_mask": [0, 1]},
    ]
    yield from (b"r" + json.dumps(row).encode() for row in rows)
    yield b"r" + json.dumps({"data": rows}, indent=1).encode("utf-16")
    yield from (b"r" + data for data in containers(rows[0]))
    yield b'rTitle\r\nPrompt;Label\r\n"a;""b";1,5\r\n'
    yield b"rmessages\tlabel\n[{'role': 'user', 'content': 'a'}]\t1\n"
    yield from (b"y" + recipe.read_bytes() for recipe in (ROOT / "recipes").glob("*.yaml"))
    yield b"ymodel: &m a\neval_sets: {a: *m, b: {data: c, samples: !!int 2}}\nhook_args: {a: [1]}"
    yield b"yhook_args: {a: 2026-01-31, b: 0x1f, c: 1:30.5, d: !!bool no, <<: {e: !!set {f}}}"
    yield b'c<think>a</think>b<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    yield b"c<tool_call><function=add><parameter=a>\n1\n</parameter></function></tool_call>"
    yield rb"g</think>Answer: \boxed{\frac{1}{2} \text{ cm}, 3}|(1/2, 3)"


def main(out):
    tensors = {"a": torch.ones(2, 3), "a@2,0": torch.ones(1, 3), "b": torch.ones(2).long()}
    with tempfile.TemporaryDirectory() as scratch:
        seeds = {
            "safetensors": [save(tensors), save({"a": torch.ones(0, 2).bfloat16()})],
            "folder": [json.dumps(files).encode() for files in folders(Path(scratch))],
            "text": texts(),
        }
    for name, inputs in seeds.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (out / name / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
