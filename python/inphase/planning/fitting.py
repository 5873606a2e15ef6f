"""Chooses a run's microbatch and what goes to the host, so that it fits and is fastest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from inphase._engine import MICROBATCH_TOKENS
from inphase.config.plan_options import HardwareOptions
from inphase.planning.memory import GIB, Memory, predict_memory
from inphase.planning.step import Step
from inphase.planning.timing import Seconds, predict_time

_SMALLER_MICROBATCHES = 4096, 2048, 1024
_LARGER_MICROBATCHES = 16_384, 24_576, 32_768
_ROOM_FOR_LARGER = 0.8  # they gain little, so they are not worth a risk
_LEAST_GAIN = 0.01  # of a step's time, for leaving the defaults
_SHARE_STEPS = 20


@dataclass(frozen=True)
class Plan:
    """A step whose options leave nothing open, on some hardware."""

    step: Step
    hardware: HardwareOptions

    @cached_property
    def memory(self) -> Memory:
        return predict_memory(self.step, self.hardware.gpu_gib)

    @cached_property
    def seconds(self) -> Seconds:
        return predict_time(self.step, self.memory, self.hardware)

    @property
    def fits_host(self) -> bool:
        return self.memory.on_host <= self.hardware.host_gib * GIB

    @property
    def fits(self) -> bool:
        return self.memory.needed <= self.memory.room and self.fits_host

    def with_options(self, **changes: object) -> "Plan":
        options = replace(self.step.options, **changes)  # type: ignore[arg-type]
        return Plan(replace(self.step, options=options), self.hardware)


def fitted(step: Step, hardware: HardwareOptions, may_grow: bool = True) -> Plan:
    """The fastest plan that fits, or failing that the one that takes the least of a GPU.

    Options that are given stay. With `may_grow`, the microbatch may be above the usual size.
    """
    given = step.options
    usual = Plan(step, hardware).with_options(
        microbatch_tokens=given.microbatch_tokens or MICROBATCH_TOKENS,
        host_shares=given.host_shares or {},
    )
    if given.device != "cuda":
        return usual
    plans = [usual]
    if usual.memory.peak > usual.memory.room or not usual.fits:
        sizes = () if given.microbatch_tokens else _SMALLER_MICROBATCHES
        plans += _resized(usual, sizes)
        if given.host_shares is None:
            plans += [offloaded for plan in plans for offloaded in _offloaded(plan)]
    elif may_grow and not given.microbatch_tokens and _is_known_well(step):
        plans += [
            plan
            for plan in _resized(usual, _LARGER_MICROBATCHES)
            if plan.memory.peak <= _ROOM_FOR_LARGER * plan.memory.room
        ]
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        within_host = [plan for plan in plans if plan.fits_host]
        return min(within_host or plans, key=lambda plan: plan.memory.needed)
    fastest = min(plan.seconds.total for plan in fitting)
    return next(plan for plan in fitting if plan.seconds.total <= fastest * (1 + _LEAST_GAIN))


def _is_known_well(step: Step) -> bool:
    """The plan counts no images, and its peaks are measured only on one rank."""
    return step.layout.ranks == 1 and step.options.vision == "auto"


def _resized(usual: Plan, sizes: tuple[int, ...]) -> Iterator[Plan]:
    """As far as the size makes a difference."""
    rows = usual.step.microbatch_rows
    for size in sizes:
        plan = usual.with_options(microbatch_tokens=size)
        if plan.step.microbatch_rows != rows:
            rows = plan.step.microbatch_rows
            yield plan


def _offloaded(plan: Plan) -> Iterator[Plan]:
    """With just enough on the host to work at all, and with enough to keep all activations."""
    memory = plan.memory
    peaks = {max(memory.least_peak, memory.needed), max(memory.peak, memory.needed)}
    for peak in sorted(peaks):
        if steps := _steps_to_free(plan, peak - memory.room):
            yield _within_host(plan, steps)


def _steps_to_free(plan: Plan, wanted: int) -> dict[str, int]:
    """For each part, from the one with the least traffic on: how many steps of it must go."""
    if wanted <= 0:
        return {}
    most = {"reference": 1, "optimizer": 1, "gradients": int(plan.step.layout.ranks == 1)}
    everything = plan.with_options(host_shares=most)
    steps = {}
    for name, on_host in everything.memory.host_parts.items():
        size = on_host - plan.memory.host_parts[name]
        if name == "gradients" and wanted > 0:  # those that visit take room too
            wanted += _greatest_growth(plan.step, everything.step)
        if size > 0 and wanted > 0:
            steps[name] = min(math.ceil(wanted / size * _SHARE_STEPS), _SHARE_STEPS)
            wanted -= size
    return steps


def _within_host(plan: Plan, steps: dict[str, int]) -> Plan:
    """Takes steps back, the last first, until the host has room."""
    while True:
        shares = {name: count / _SHARE_STEPS for name, count in steps.items() if count}
        offloaded = plan.with_options(host_shares=shares)
        if offloaded.fits_host or not shares:
            return offloaded
        last = list(shares)[-1]
        excess = offloaded.memory.on_host - plan.hardware.host_gib * GIB
        kept_share = 1 - excess / max(offloaded.memory.host_parts[last], 1)
        steps = steps | {last: max(math.floor(steps[last] * kept_share), 0)}


def _greatest_growth(step: Step, offloaded: Step) -> int:
    stages = zip(step.policy, offloaded.policy, strict=True)
    return max(after.memory.activations - before.memory.activations for before, after in stages)
