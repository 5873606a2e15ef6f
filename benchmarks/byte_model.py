"""A small model of Qwen3.5's architecture, and real text for it: Python's library, as bytes."""

import random
import sysconfig
from pathlib import Path
from typing import Any


def model_config(device: str, layers: int) -> dict[str, Any]:
    """On a GPU the heads have the published widths, which are those with kernels."""
    hidden, head, gdn_head = (1024, 256, 128) if device == "cuda" else (128, 32, 32)
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 256,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "num_attention_heads": hidden // head,
        "num_key_value_heads": 2,
        "head_dim": head,
        "linear_num_key_heads": hidden // gdn_head,
        "linear_num_value_heads": hidden // gdn_head,
        "linear_key_head_dim": gdn_head,
        "linear_value_head_dim": gdn_head,
        "tie_word_embeddings": True,
    }


def rows_of_text(length: int, held_out: bool = False) -> list[list[int]]:
    """In a fixed random order. Every tenth file is held out."""
    library = Path(sysconfig.get_path("stdlib"))
    # The tests are not in every installation, and the others are mostly tables.
    left_out = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    files = [f for f in library.rglob("*.py") if left_out.isdisjoint(f.relative_to(library).parts)]
    chosen = (file for index, file in enumerate(sorted(files)) if (index % 10 == 0) == held_out)
    text = b"".join(file.read_bytes() for file in chosen)
    rows = [list(text[start : start + length]) for start in range(0, len(text) - length, length)]
    random.Random(0).shuffle(rows)
    return rows
