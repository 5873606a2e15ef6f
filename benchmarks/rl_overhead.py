"""The share of a GRPO step during which the GPU runs no kernel.

python benchmarks/rl_overhead.py [the flags of `inphase bench rl`]

The profiler itself slows the host down, so the true share is a little lower.
"""

import json
import sys
import time

from inphase import cli
from inphase.cli import bench
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def busy_seconds(profiler: profile) -> float:
    """Kernels may overlap, so this is the length of their union."""
    spans = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA and not event.name().startswith("Mem")
    )
    busy = reached = 0
    for start, end in spans:
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e9


class ProfiledHooks(bench.Hooks):
    """Profiles the first step after the warm-up."""

    def after_step(self, step: int, metrics: bench.Figures) -> None:
        super().after_step(step, metrics)
        if step == bench.WARMUP_STEPS:
            self.profiler = profile(activities=[ProfilerActivity.CUDA])
            self.profiler.start()
            self.started = time.perf_counter()
        elif step == bench.WARMUP_STEPS + 1:
            seconds = time.perf_counter() - self.started
            self.profiler.stop()
            outside = 1 - busy_seconds(self.profiler) / seconds
            print(
                json.dumps({"step_time": round(seconds, 3), "outside_kernels": round(outside, 4)})
            )


if __name__ == "__main__":
    bench.Hooks = ProfiledHooks
    cli.main(["bench", "rl", "--steps=1", *sys.argv[1:]])
