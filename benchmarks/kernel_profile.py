"""Runs an `inphase` command, or a script, and lists its GPU kernels by total time.

python benchmarks/kernel_profile.py bench train --steps 1

A kernel may start early and wait for the one before it. That wait is not counted.
"""

import re
import runpy
import sys

from inphase.cli import main
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

with profile(activities=[ProfilerActivity.CUDA]) as profiler:
    if sys.argv[1].endswith(".py"):
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        main(sys.argv[1:])

times: dict[str, list[float]] = {}
events = profiler.profiler.kineto_results.events()
reached = 0
for event in sorted(events, key=lambda event: event.start_ns()):
    if event.device_type() == DeviceType.CUDA:
        name = re.sub(r"void |inphase::kernels::|at::native::|\(anon[^)]*\)::", "", event.name())
        start = max(event.start_ns(), reached)
        reached = max(event.start_ns() + event.duration_ns(), reached)
        times.setdefault(name[:70], []).append((reached - start) / 1000)
total = sum(map(sum, times.values()))
print(f"{total / 1000:.1f} ms in kernels\n share   calls   mean us")
for name, calls in sorted(times.items(), key=lambda item: -sum(item[1]))[:24]:
    print(f"{sum(calls) / total:6.1%} {len(calls):7} {sum(calls) / len(calls):9.1f}  {name}")
