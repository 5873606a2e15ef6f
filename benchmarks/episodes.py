"""Times episodes of many turns, and then plain replies with as many new tokens and as much context.

The episodes are chats with an environment, through a template and a tokenizer, as in a run. The
weights are random, so every reply runs to its limit, and all episodes ask at the same moments.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.cli.bench import SHAPES
from inphase.config.options import EvalOptions
from inphase.config.schema import with_defaults
from inphase.hf.source import ModelSource
from inphase.runtime.stopping import StopRequest
from inphase.training.evaluation import Evaluation
from tokenizers import Tokenizer, models, pre_tokenizers

GROUP_SIZE, PROMPT_TOKENS, TOOL_TOKENS = 8, 256, 32
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
MARKUP_TOKENS = 4  # between two replies


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """A token's text is its id. Markup is of unknown words, and nothing ends a reply."""
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({str(n): n for n in range(config["vocab_size"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def random_ids(count: int) -> list[int]:
    return random.choices(range(1, 1000), k=count)


def random_text(tokens: int) -> str:
    return " ".join(map(str, random_ids(tokens)))


class Tool:
    def __init__(self, sample: object) -> None:
        pass

    def step(self, message: object) -> str:
        return random_text(TOOL_TOKENS)

    def reward(self) -> float:
        return 0


def second_call(work: Callable[[], Any]) -> tuple[float, Any]:
    """Its seconds and result. As in a run's later steps, the cache and graphs are then there."""
    work()
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen3.5-0.8b")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--turn-tokens", type=int, default=128)
    args = parser.parse_args()
    prompts = args.episodes // GROUP_SIZE
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder, SHAPES[args.model])
        rows = (json.dumps({"prompt": random_text(PROMPT_TOKENS)}) for _ in range(prompts))
        (folder / "rows.jsonl").write_text("\n".join(rows))
        given = {"model": scratch, "random_weights": True, "data": str(folder / "rows.jsonl")}
        given |= {"samples": GROUP_SIZE, "temperature": 1.0, "max_new_tokens": args.turn_tokens}
        options = with_defaults(EvalOptions, given | {"environment": Tool, "max_turns": args.turns})
        source = ModelSource(scratch, random_weights=True)
        model = source.load(options)
        evaluation = Evaluation(options, source)
    episodes, results = second_call(lambda: evaluation.measure(model, StopRequest()))

    # On average, a new token has half of the tool's texts before it.
    context = PROMPT_TOKENS + (args.turns - 1) * (TOOL_TOKENS + MARKUP_TOKENS) // 2
    plain_rows = [_engine.Row(random_ids(context)) for _ in range(prompts)]
    new_tokens = args.turns * args.turn_tokens
    sampling = _engine.SamplingOptions(max_new_tokens=new_tokens, group_size=GROUP_SIZE)
    plain, _ = second_call(lambda: model.generate(plain_rows, sampling))
    figures = {"episodes_s": episodes, "plain_s": plain, "ratio": episodes / plain}
    figures["episode_tokens"] = results["response_len"]
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
