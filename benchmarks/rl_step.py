"""Times the GRPO step of `inphase bench rl` on a GPU: ours, then that of TRL's GRPOTrainer.

TRL samples with transformers' `generate`, its default, and trains with the kernels of
`peers.patch_qwen3_5`, in bfloat16 and without recomputation. It needs the packages trl,
fla-core and liger-kernel.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pyarrow
import torch
import transformers
from datasets import Dataset
from inphase import cli
from inphase.cli.bench import SHAPES
from peers import patch_qwen3_5
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.attention import SDPBackend, sdpa_kernel
from trl import GRPOConfig, GRPOTrainer

MODEL = "qwen3.5-0.8b"
PROMPTS, GROUP_SIZE, PROMPT_LENGTH = 32, 8, 256
SHORTEST, LONGEST = 64, 1024
MICROBATCH_ROWS = 8
END_TOKEN = 0


class SetLengths(transformers.TrainerCallback):
    """Random weights never stop, so this ends each reply where ours end. It also times steps."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        lengths = torch.linspace(SHORTEST, LONGEST, PROMPTS, device=model.device).round()
        self._lengths = lengths.repeat_interleave(GROUP_SIZE)
        self._generate = model.generate
        self.step_ends: list[float] = []
        self.rollout_time = 0.0

    def generate(self, **options: Any) -> torch.Tensor:
        started = time.perf_counter()
        # The first step only warms up, so its replies are cut short and filled in.
        sampled = LONGEST if self.step_ends else 4
        options["generation_config"].max_new_tokens = sampled
        # cuDNN would plan its attention anew for each length, and so for each token.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            tokens = self._generate(**options)
        tokens = torch.nn.functional.pad(tokens, (0, LONGEST - sampled), value=1)
        replies = tokens[:, -LONGEST:]
        ended = torch.arange(1, LONGEST + 1, device=tokens.device) >= self._lengths[:, None]
        replies.clamp_(min=1).masked_fill_(ended, END_TOKEN)
        self.rollout_time = time.perf_counter() - started
        return tokens

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())
        print(f"TRL has ended step {len(self.step_ends)}", file=sys.stderr, flush=True)


def make_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """A token's text is its id, but for the end token."""
    vocabulary = {"<end>": END_TOKEN} | {str(token): token for token in range(1, size)}
    words = Tokenizer(models.WordLevel(vocabulary))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(reply[0] % 2) for reply in completion_ids]


def time_trl(config: dict[str, Any], folder: str) -> dict[str, float]:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
    lengths = SetLengths(model)
    model.generate = lengths.generate
    prompts = torch.randint(1, config["vocab_size"], (PROMPTS, PROMPT_LENGTH)).tolist()
    table = pyarrow.table({"prompt": [" ".join(map(str, prompt)) for prompt in prompts]})
    options = GRPOConfig(
        folder,
        max_steps=2,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=MICROBATCH_ROWS,
        gradient_accumulation_steps=PROMPTS * GROUP_SIZE // MICROBATCH_ROWS,
        max_completion_length=LONGEST,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model,
        reward_funcs=reward,
        args=options,
        train_dataset=Dataset(table, fingerprint="random-ids"),
        processing_class=make_tokenizer(config["vocab_size"]),
        callbacks=[lengths],
    ).train()
    step_time = lengths.step_ends[1] - lengths.step_ends[0]
    return {"step_time": round(step_time, 1), "rollout_time": round(lengths.rollout_time, 1)}


def main() -> None:
    cli.main(["bench", "rl", "--model", MODEL, "--steps=1"])
    torch.cuda.empty_cache()
    patch_qwen3_5()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"work": "trl", "model": MODEL, **time_trl(SHAPES[MODEL], folder)}))


if __name__ == "__main__":
    main()
