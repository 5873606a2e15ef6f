"""Times sampling and training on the CPU against transformers, in float32.

Both sides start from the same weights and run on the same threads. They take turns, so that other
load on the machine slows both. The peer uses SDPA attention, its cache while sampling, and fused
AdamW. Its delta rule and conv are plain PyTorch, as fla and causal-conv1d need a GPU. A training
step includes clipping and the update; sampling includes the prefill.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from inphase import _engine
from inphase.cli.bench import SHAPES
from inphase.cli.demo import model_config
from inphase.config.options import TrainOptions
from inphase.config.schema import with_defaults
from inphase.training.loop import run_steps

LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    sampled_batches: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    trained_rows: int
    row_tokens: int
    rounds: int
    optimizer: str = "adamw"


WORKLOADS = {
    "demo": Workload(model_config("cpu"), (1, 256), 11, 8, 256, 18, rounds=25),
    "small": Workload(
        SHAPES["qwen3.5-0.8b"] | {"num_hidden_layers": 4, "vocab_size": 4096},
        (1, 8, 32),
        32,
        32,
        4,
        256,
        rounds=5,
    ),
    # Two copies of AdamW's state would take this one past 24 GB.
    "qwen3.5-0.8b": Workload(SHAPES["qwen3.5-0.8b"], (1, 16), 16, 16, 1, 256, 2, optimizer="sgd"),
}


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(setting: dict[str, Any], tokens: int, ours: list[float], peer: list[float]) -> None:
    """The first round of each side is a warm-up."""
    our_rate, peer_rate = (tokens / statistics.median(times[1:]) for times in (ours, peer))
    figures = {
        "tokens_per_s": round(our_rate, 1),
        "peer_tokens_per_s": round(peer_rate, 1),
        "ratio": round(our_rate / peer_rate, 2),
        "load": round(os.getloadavg()[0], 1),
    }
    print(json.dumps(setting | figures), flush=True)


def time_sampling(
    model: _engine.Model, peer: transformers.PreTrainedModel, workload: Workload, batch: int
) -> None:
    prompts = torch.randint(peer.config.vocab_size, (batch, workload.prompt_tokens))
    rows = [_engine.Row(prompt) for prompt in prompts.tolist()]
    options = _engine.SamplingOptions(max_new_tokens=workload.new_tokens)
    peer_options = transformers.GenerationConfig(
        max_new_tokens=workload.new_tokens, do_sample=True, top_k=0
    )

    def sample() -> None:
        assert all(len(r.tokens) == workload.new_tokens for r in model.generate(rows, options))

    @torch.inference_mode()
    def peer_sample() -> None:
        tokens = peer.generate(prompts, peer_options, attention_mask=torch.ones_like(prompts))
        assert tokens.size(1) == workload.prompt_tokens + workload.new_tokens

    peer.eval()
    ours, theirs = [], []
    for _ in range(1 + workload.rounds):
        ours.append(seconds_of(sample))
        theirs.append(seconds_of(peer_sample))
    report({"work": "sample", "batch": batch}, batch * workload.new_tokens, ours, theirs)


class TakingTurns:
    """Hooks for a run, which give the peer a step after each of ours."""

    def __init__(self, rows: list[_engine.Row], peer_step: Callable[[], None]) -> None:
        self._rows = rows
        self._peer_step = peer_step
        self._started = time.perf_counter()
        self.ours: list[float] = []
        self.theirs: list[float] = []

    def rows(self, indices: list[int]) -> list[_engine.Row]:
        return [self._rows[index] for index in indices]

    def after_step(self, step: int, metrics: dict[str, float]) -> None:
        self.ours.append(time.perf_counter() - self._started)
        self.theirs.append(seconds_of(self._peer_step))
        self._started = time.perf_counter()

    def should_stop(self) -> bool:
        return False


def time_training(
    folder: str, exact: bool, peer: transformers.PreTrainedModel, workload: Workload
) -> None:
    # A row's last token is only a target.
    tokens = torch.randint(peer.config.vocab_size, (workload.trained_rows, workload.row_tokens + 1))
    kind = torch.optim.AdamW if workload.optimizer == "adamw" else torch.optim.SGD
    optimizer = kind(peer.train().parameters(), lr=LEARNING_RATE, fused=True)

    def peer_step() -> None:
        with torch.enable_grad():
            logits = peer(input_ids=tokens[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    paths = {"model": folder, "data": "", "out": "", "reward": ""}
    numerics = {"device": "cpu", "dtype": "float32", "exact": exact}
    update = {"optimizer": workload.optimizer, "lr": LEARNING_RATE, "clip_grad": 1.0}
    options = with_defaults(
        TrainOptions, paths | numerics | update | {"algorithm": "sft", "batch_size": len(tokens)}
    )
    turns = TakingTurns([_engine.Row(row) for row in tokens.tolist()], peer_step)
    steps = 1 + workload.rounds
    run = _engine.Run(folder, "", options, _engine.SamplingOptions(), steps, len(tokens), "")
    run_steps(run, turns)
    setting = {"work": "train", "batch": len(tokens)}
    report(setting, len(tokens) * workload.row_tokens, turns.ours, turns.theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--exact", action="store_true", help="Run our side in exact mode.")
    args = parser.parse_args()
    workload = WORKLOADS[args.model]
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    print(json.dumps({"model": args.model, "threads": torch.get_num_threads(), **versions}))

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    # Without an end token, every reply has its full length.
    config = transformers.AutoConfig.for_model(**workload.config | {"eos_token_id": None})
    peer = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="sdpa"
    )
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        model = _engine.Model(folder, "cpu", "float32", exact=args.exact)
        for batch in workload.sampled_batches:
            time_sampling(model, peer, workload, batch)
        del model
        time_training(folder, args.exact, peer, workload)


if __name__ == "__main__":
    main()
