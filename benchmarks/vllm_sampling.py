"""Times decode steps and a whole rollout on a GPU: ours, then vLLM's. It needs the package vllm.

Both sample from random weights at temperature 1, and return each token's log-probability. vLLM has
its defaults: compilation, CUDA graphs, and its engine in a process of its own. Its cache holds all
the sequences at once.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from inphase import _engine
from inphase.cli.bench import SHAPES

BATCHES, CONTEXT, TIMED_STEPS = (1, 8, 32, 256), 1024, 256
LEAD_STEPS = 64  # by then vLLM has prefilled every prompt, and all sequences decode together
PROMPTS, PROMPT_TOKENS, GROUP_SIZE, SHORTEST, LONGEST = 32, 256, 8, 64, 1024

# From prompts, the length of the replies to each, and the size of a group.
Generate = Callable[[list[list[int]], list[int], int], object]


def ours(folder: str) -> Generate:
    model = _engine.Model(folder, "cuda", "bfloat16", 0)

    def generate(prompts: list[list[int]], lengths: list[int], n: int) -> object:
        rows = [_engine.Row(ids, (), limit) for ids, limit in zip(prompts, lengths, strict=True)]
        return model.generate(rows, _engine.SamplingOptions(group_size=n, speculate="auto"))

    return generate


def theirs(folder: str) -> Generate:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    import vllm

    engine = vllm.LLM(
        folder,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only=True,
        max_model_len=2048,
        max_num_seqs=max(BATCHES),
        gpu_memory_utilization=0.7,
        kv_cache_memory_bytes=40 * 2**30,
        gdn_prefill_backend="triton",
    )

    def generate(prompts: list[list[int]], lengths: list[int], n: int) -> object:
        settings = {"n": n, "ignore_eos": True, "detokenize": False}
        settings |= {"logprobs": 0, "flat_logprobs": True}
        return engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            [vllm.SamplingParams(max_tokens=limit, **settings) for limit in lengths],
            use_tqdm=False,
        )

    return generate


def seconds(generate: Generate, prompt_tokens: int, lengths: list[int], n: int = 1) -> float:
    prompts = [random.choices(range(1000, 100_000), k=prompt_tokens) for _ in lengths]
    started = time.perf_counter()
    generate(prompts, lengths, n)
    return time.perf_counter() - started


def step_milliseconds(generate: Generate, batch: int) -> float:
    """From the difference between two calls, of which one takes more steps."""
    prompt_tokens = CONTEXT - LEAD_STEPS - TIMED_STEPS // 2
    lengths = [LEAD_STEPS + TIMED_STEPS] + [LEAD_STEPS, LEAD_STEPS + TIMED_STEPS] * 2
    _, *times = (seconds(generate, prompt_tokens, [length] * batch) for length in lengths)
    return 1000 * (min(times[1::2]) - min(times[::2])) / TIMED_STEPS


def report(name: str, generate: Generate) -> None:
    figures = {f"step_ms_at_{batch}": step_milliseconds(generate, batch) for batch in BATCHES}
    lengths = torch.linspace(SHORTEST, LONGEST, PROMPTS).round().int().tolist()
    times = [seconds(generate, PROMPT_TOKENS, lengths, GROUP_SIZE) for _ in range(3)]
    figures["rollout_s"] = statistics.median(times)
    print(json.dumps({"work": name} | {k: round(x, 3) for k, x in figures.items()}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("qwen3.5-0.8b", "qwen3.5-4b"), default="qwen3.5-0.8b")
    text = SHAPES[parser.parse_args().model]
    # vLLM takes this family only with its vision tower, which it is told to leave out.
    whole = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    whole |= {
        "text_config": text | {"rope_parameters": rope},
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    for name, start, config in (("inphase", ours, text), ("vllm", theirs, whole)):
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(config))
            report(name, start(folder))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
