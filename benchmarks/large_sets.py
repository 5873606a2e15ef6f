"""Times one SFT step on a large data set, from the command's start to its exit.

python benchmarks/large_sets.py gsm8k.jsonl 100000 1000000

The file has rows of "question" and "answer", which are repeated up to each size.
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers

Row = dict[str, Any]

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path) -> None:
    """All but the weights of a tiny model, with a token for each byte."""
    special = ["<|im_start|>", "<|im_end|>"]
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(special)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(CONFIG))


def a_sum(number: int) -> Row:
    return {"prompt": f"What is {number} + 7?", "label": number + 7}


def a_chat(number: int) -> Row:
    turns = {
        "system": "You are a calculator.",
        "user": f"What is {number} + 7?",
        "assistant": f"It is {number + 7}.",
    }
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["question", "answer"])
        writer.writeheader()
        writer.writerows(rows)


def write_parquet(path: Path, rows: Iterable[Row]) -> None:
    schema = pa.schema([("question", pa.string()), ("answer", pa.string())])
    rest = iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        while group := list(itertools.islice(rest, 20_000)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def measure(model: Path, data: Path) -> str:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        options = {"model": model, "data": data, "out": out, "algorithm": "sft", "device": "cpu"}
        options |= {"steps": 1, "batch-size": 2}
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [sys.executable, "-m", "inphase", "train", "--random-weights", *flags]
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()
    problems = [json.loads(line) for line in args.problems.read_text().splitlines()]

    def a_problem(number: int) -> Row:
        problem = problems[number % len(problems)]
        return {"question": f"{number}. {problem['question']}", "answer": problem["answer"]}

    sets: dict[str, tuple[Callable[[int], Row], Callable[[Path, Iterable[Row]], None]]] = {
        "Sums, JSON Lines": (a_sum, write_json_lines),
        "Short chats, JSON Lines": (a_chat, write_json_lines),
        "Problems, JSON Lines": (a_problem, write_json_lines),
        "Problems, Parquet": (a_problem, write_parquet),
        "Problems, CSV": (a_problem, write_csv),
    }
    with tempfile.TemporaryDirectory() as folder:
        model, data = Path(folder, "model"), Path(folder, "rows")
        write_model(model)
        for name, (make_row, write) in sets.items():
            for size in args.sizes:
                write(data, map(make_row, range(size)))
                megabytes = data.stat().st_size / 1e6
                print(f"{name}: {size:,} rows, {megabytes:.0f} MB: {measure(model, data)}")


if __name__ == "__main__":
    main()
