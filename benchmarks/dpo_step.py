"""Times a DPO step of 32 pairs at Qwen3.5-0.8B's shape on a GPU: ours, then TRL's.

Prompts have 2,048 tokens and replies 512. Both sides score the reference in the timed step. TRL
gets the kernels of `peers` and cuDNN attention, keeps all activations, and trains bfloat16 weights
by fused AdamW without float32 masters. It needs the packages trl, liger-kernel and fla-core.
"""

import argparse
import copy
import itertools
import json
import statistics
import tempfile
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from inphase import cli
from inphase.cli.bench import SHAPES
from peers import cudnn_attention, patch_qwen3_5

MODEL = "qwen3.5-0.8b"
PAIRS, PROMPT, REPLY = 32, 2048, 512
WARMUP_STEPS, STEPS = 1, 3


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def make_trainer(out: str, microbatch_pairs: int, clock: Clock) -> trl.DPOTrainer:
    """Each word is a token."""
    words = {f"w{index}": index for index in range(50_000)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="w0", pad_token="w0"
    )

    def text(length: int) -> str:
        return "".join(f"w{index} " for index in torch.randint(1, len(words), [length]).tolist())

    rows = [
        {
            "prompt": text(PROMPT),
            "chosen": text(REPLY - 1) + "w0",
            "rejected": text(REPLY - 1) + "w0",
        }
        for _ in range(PAIRS)
    ]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**SHAPES[MODEL])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    settings = trl.DPOConfig(
        out,
        max_length=PROMPT + REPLY,
        per_device_train_batch_size=microbatch_pairs,
        gradient_accumulation_steps=PAIRS // microbatch_pairs,
        gradient_checkpointing=False,
        max_steps=WARMUP_STEPS + STEPS,
        optim="adamw_torch_fused",
        bf16=False,  # the weights are bfloat16 already, and autocast would only add copies
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(
        *(model, copy.deepcopy(model), settings),
        train_dataset=data,
        processing_class=tokenizer,
        callbacks=[clock],
    )


def time_trl(microbatch_pairs: int) -> dict[str, float]:
    clock = Clock()
    with tempfile.TemporaryDirectory() as out, cudnn_attention():
        make_trainer(out, microbatch_pairs, clock).train()
    steps = [end - start for start, end in itertools.pairwise(clock.ends[WARMUP_STEPS - 1 :])]
    return {
        "step_time": round(statistics.median(steps), 3),
        "peak_memory_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatch-pairs", type=int, nargs="+", default=[8], help="TRL's.")
    args = parser.parse_args()
    sizes = [f"--batch-size={PAIRS}", f"--prompt-length={PROMPT}", f"--length={REPLY}"]
    cli.main(["bench", "dpo", "--model", MODEL, *sizes, f"--steps={STEPS}"])
    patch_qwen3_5()
    for pairs in args.microbatch_pairs:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        print(json.dumps({"work": "TRL", "microbatch_pairs": pairs, **time_trl(pairs)}))


if __name__ == "__main__":
    main()
