"""Milliseconds for a decode step of Qwen3.5-0.8B's shape, free and under a JSON Schema.

The weights are random. `--tokenizer` is a folder with a real tokenizer.json, since the time to find
a mask depends on its tokens.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from inphase._engine import Model, Row, SamplingOptions, Steering
from inphase.cli.bench import SHAPES
from inphase.hf.grammars import grammars_of, json_rule
from inphase.hf.reply_grammar import reply_grammar
from inphase.hf.source import ModelSource

STEPS = 64
RECORD = {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer", "maximum": 120}}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": [*RECORD]},
    "minItems": STEPS,
}


def step_ms(model: Model, rows: list[Row], options: SamplingOptions) -> float:
    times: list[float] = []
    model.generate(rows, options)  # which captures the graphs
    model.generate(rows, options, lambda: bool(times.append(time.perf_counter())))
    return round(1000 * (times[-1] - times[1]) / (STEPS - 1), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = SHAPES["qwen3.5-0.8b"] | {"num_hidden_layers": args.layers, "eos_token_id": 0}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        shutil.copy(args.tokenizer / "tokenizer.json", folder)
        grammars = grammars_of(ModelSource(folder, random_weights=True))
        model = Model(folder, args.device, "bfloat16" if args.device == "cuda" else "float32", 0)
        schema = reply_grammar(grammars, "", json_rule(SCHEMA), is_chat=False).text
    kinds = {
        "free": ("", None),
        "schema": (schema, None),
        "penalties": ("", Steering(repetition_penalty=1.1, frequency_penalty=0.5)),
        "top_logprobs": ("", Steering(top_logprobs=5)),
    }
    for batch in args.batches:
        found = {}
        for name, (grammar, steering) in kinds.items():
            options = SamplingOptions(max_new_tokens=STEPS, max_sequences=batch)
            options.read_grammars_with(grammars.for_engine())
            if steering is not None:
                options.steer(steering)
            rows = [Row([100 + n] * 32, grammar=grammar) for n in range(batch)]
            found[name] = step_ms(model, rows, options)
        print(json.dumps({"batch": batch} | found), flush=True)


if __name__ == "__main__":
    main()
