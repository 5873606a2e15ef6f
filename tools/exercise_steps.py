"""Runs whole training steps at awkward lengths, for `make sanitize` to watch.

Each model takes a short GRPO step in both numerics modes, on Hopper's kernels and on the portable
ones. Without the caching allocator, every tensor has bounds that the sanitizer knows.
"""

import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = os.environ["INPHASE_FORBID_FALLBACK"] = "1"

import inphase

# Each prompt's last token goes through a decode step, so these prefill 0, 1, 63, 64, 65 and 2,100.
PROMPT_LENGTHS = [1, 2, 64, 65, 66, 2101]
SIZES = {
    "vocab_size": 4360,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,  # enough that the replies' scan takes whole heads
}
CONFIGS = [HYBRID] + [
    {"model_type": "qwen3", "num_hidden_layers": 1, "head_dim": width} for width in (64, 128)
]


def take_step(folder: Path, config: dict[str, Any], exact: bool) -> None:
    (folder / "config.json").write_text(json.dumps(SIZES | config))
    rows = [
        {"input_ids": list(range(length)), "max_new_tokens": 3 + index}
        for index, length in enumerate(PROMPT_LENGTHS)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (step,) = inphase.train(
        model=folder,
        data=folder / "rows.jsonl",
        out=folder / "run",
        reward=lambda sample: sample.tokens[-1] % 7,
        device="cuda",
        random_weights=True,
        cuda_graphs=False,
        group_size=3,
        exact=exact,
        **({"top_k": 50, "top_p": 0.9, "entropy_coef": 0.1} if exact else {}),
    )
    assert step["train/grad_norm"] > 0


def main() -> None:
    for portable, exact, config in itertools.product([False, True], [False, True], CONFIGS):
        if portable:
            os.environ["INPHASE_PORTABLE_KERNELS"] = "1"
        with tempfile.TemporaryDirectory() as folder:
            take_step(Path(folder), config, exact)


if __name__ == "__main__":
    main()
