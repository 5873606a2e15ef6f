"""Measures one rank's host memory and host traffic in a GRPO step, at a fixed share of the batch.

python benchmarks/host_share.py 8 64 512                  ranks that are threads of this process
torchrun --nproc-per-node 8 benchmarks/host_share.py      real ranks, over Gloo

Either way the ranks run the engine's whole loop on a tiny model. The memory is what the heap has
grown by in the step when its advantages are known.
"""

import ctypes
import json
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from inphase import _engine, _testing
from inphase.config.options import TrainOptions
from inphase.config.schema import with_defaults
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import join, rank_count
from inphase.training.loop import run_steps

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "max_position_embeddings": 8192,
}
Figures = dict[str, float]


@dataclass(frozen=True)
class Share:
    groups: int = 2
    group_size: int = 4
    prompt_tokens: int = 1024
    reply_tokens: int = 1024


class HeapInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """What glibc has handed out, in mappings of their own and in its arenas."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapInfo
    fields = mallinfo2().fields
    return int(fields[4] + fields[7])


class Hooks:
    def __init__(self, share: Share, threads: threading.Barrier) -> None:
        self._share = share
        self._threads = threads
        self._verdicts: list[_engine.Verdict] = []
        self._before = 0.0
        self.figures: Figures = {}

    def rows(self, indices: list[int]) -> list[_engine.Row]:
        count = self._share.prompt_tokens
        return [_engine.Row(random.Random(n).choices(range(32), k=count)) for n in indices]

    def submit(self, group: _engine.Group) -> None:
        grades = [_engine.Grade(sample.reply.tokens[0] % 2) for sample in group.samples]
        self._verdicts.append(_engine.Verdict(group.id, grades))

    def verdicts(self, awaited: list[int]) -> list[_engine.Verdict]:
        ready, self._verdicts = self._verdicts, []
        return ready

    def forget(self, ids: list[int]) -> None:
        self.figures["heap_bytes"] = round(self._heap_of_a_rank() - self._before)

    def after_step(self, step: int, metrics: Figures) -> None:
        self.figures["host_bytes"] = metrics["perf/host_bytes"]
        self._before = self._heap_of_a_rank()

    def should_stop(self) -> bool:
        return False

    def _heap_of_a_rank(self) -> float:
        self._threads.wait()
        size = heap_bytes() / self._threads.parties
        self._threads.wait()
        return size


def measure(meshes: list[_engine.Mesh], share: Share) -> Figures:
    """Runs this process's ranks for two steps, and describes the second."""
    batch = share.groups * meshes[0].ranks
    values = {
        "model": "",
        "data": "",
        "out": "",
        "reward": "",
        "device": "cpu",
        "batch_size": batch,
    }
    # With two updates a step, nearly every reply is trained on another rank than sampled it.
    values |= {"algorithm": "grpo", "random_weights": True, "updates_per_step": 2}
    options = with_defaults(TrainOptions, values)
    sampling = _engine.SamplingOptions(
        max_new_tokens=share.reply_tokens, group_size=share.group_size
    )
    threads = threading.Barrier(len(meshes))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(meshes)) as pool:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG))

        def run_rank(mesh: _engine.Mesh) -> Figures:
            torch.set_num_threads(1)
            hooks = Hooks(share, threads)
            run_steps(_engine.Run(folder, "", options, sampling, 2, batch, "", mesh=mesh), hooks)
            return hooks.figures

        return {"ranks": meshes[0].ranks, **list(pool.map(run_rank, meshes)).pop()}


def on_threads(ranks: int, share: Share) -> Figures:
    return measure(_testing.thread_meshes(Layout(dp=ranks).for_engine()), share)


def main() -> None:
    for ranks in sys.argv[1:]:
        print(json.dumps(on_threads(int(ranks), Share())), flush=True)
    if rank_count() > 1:
        with join(Layout(dp=rank_count()), "cpu", timeout=600, parameters=1000) as mesh:
            figures = measure([mesh], Share())
        if mesh.is_first:
            print(json.dumps(figures))


if __name__ == "__main__":
    main()
