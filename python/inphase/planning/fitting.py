"""Chooses a run's microbatch and what goes to the host, so that it fits and is fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from inphase._engine import MICROBATCH_TOKENS
from inphase.config.plan_options import HardwareOptions
from inphase.planning.memory import GIB, Memory, predict_memory
from inphase.planning.step import Step
from inphase.planning.timing import Seconds, predict_time

_SMALLER_MICROBATCHES = 1024, 2048, 3072, 4096, 5120, 6144, 7168
_OFFLOADING_MICROBATCHES = 9216, 10_240  # which the optimizer's state may make room for
_LARGER_MICROBATCHES = 16_384, 24_576, 32_768
_ROOM_FOR_LARGER = 0.8  # they gain little, so they are not worth a risk
# What a plan must gain over one that is preferred, as a share of the training's time.
_GAIN_IF_ROOMY = 0.01
_GAIN_IF_TIGHT = 0.005
_SHARE_STEPS = 20
_GRADIENT_STEPS_FIRST = 0, 4, 8, 12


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
    may_grow = may_grow and not given.microbatch_tokens and _is_known_well(step)
    plans = [usual]  # in order of preference, where their times are about equal
    is_tight = usual.memory.peak > usual.memory.room or not usual.fits
    if is_tight:
        sizes = () if given.microbatch_tokens else _SMALLER_MICROBATCHES
        smaller = _resized(usual, sizes)
        plans += sorted(smaller, key=lambda plan: plan.seconds.total)
        if given.host_shares is None:
            larger = _resized(usual, _OFFLOADING_MICROBATCHES if may_grow else ())
            offloaded = [each for plan in (usual, *smaller, *larger) for each in _offloaded(plan)]
            plans += sorted(offloaded, key=lambda plan: plan.memory.on_host)
    elif may_grow:
        plans += [
            plan
            for plan in _resized(usual, _LARGER_MICROBATCHES)
            if plan.memory.peak <= _ROOM_FOR_LARGER * plan.memory.room
        ]
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        within_host = [plan for plan in plans if plan.fits_host]
        return min(within_host or plans, key=lambda plan: plan.memory.needed)
    fastest = min((plan.seconds for plan in fitting), key=lambda seconds: seconds.total)
    least_gain = _GAIN_IF_TIGHT if is_tight else _GAIN_IF_ROOMY
    enough = fastest.total + least_gain * fastest.training
    return next(plan for plan in fitting if plan.seconds.total <= enough)


def _is_known_well(step: Step) -> bool:
    """The plan counts no images, and its peaks are measured only on one rank."""
    return step.layout.ranks == 1 and step.options.vision == "auto"


def _resized(usual: Plan, sizes: tuple[int, ...]) -> list[Plan]:
    """Of the sizes whose largest microbatch is the same, only the one nearest to it."""
    plans = [usual.with_options(microbatch_tokens=size) for size in sizes]
    return [
        min(same, key=lambda plan: abs(plan.step.options.pass_tokens - rows))
        for rows, same in itertools.groupby(plans, lambda plan: plan.step.microbatch_rows)
        if rows != usual.step.microbatch_rows
    ]


def _offloaded(plan: Plan) -> Iterator[Plan]:
    """With enough on the host to work at all, to keep half the activations, and all of them."""
    memory = plan.memory
    most = {"reference": 1, "gradients": int(plan.step.layout.ranks == 1), "optimizer": 1}
    everything = plan.with_options(host_shares=most)
    peaks = {max(memory.least_peak, memory.needed), max(memory.peak, memory.needed)}
    peaks.add(sum(peaks) // len(peaks))
    rooms = {memory.room, everything.memory.room}
    tried: list[dict[str, int]] = [{}]
    for wanted in sorted(peak - room for peak in peaks for room in rooms):
        for first in _GRADIENT_STEPS_FIRST:
            if (steps := _steps_to_free(plan, everything, wanted, first)) not in tried:
                tried.append(steps)
                yield _within_host(plan, steps)


def _steps_to_free(plan: Plan, everything: Plan, wanted: int, first: int) -> dict[str, int]:
    """How many steps of each part must go. Up to `first` of the gradients go before the optimizer.

    The traffic of either hides behind the passes only up to a point.
    """
    steps: dict[str, int] = {}
    order = ("reference", _SHARE_STEPS), ("gradients", first)
    for name, most in (*order, ("optimizer", _SHARE_STEPS), ("gradients", _SHARE_STEPS)):
        size = (everything.memory.host_parts[name] - plan.memory.host_parts[name]) / _SHARE_STEPS
        if size <= 0 or wanted <= 0 or not most:
            continue
        if name == "gradients" and name not in steps:  # those that visit take room too
            wanted += _greatest_growth(plan.step, everything.step)
        before = steps.pop(name, 0)
        steps[name] = min(before + math.ceil(wanted / size), most)
        wanted -= math.floor((steps[name] - before) * size)
    return steps


def _within_host(plan: Plan, steps: dict[str, int]) -> Plan:
    """Lowers the shares by hundredths, the last first, until the host has room."""
    percents = {name: 100 * count // _SHARE_STEPS for name, count in steps.items()}
    while True:
        shares = {name: percent / 100 for name, percent in percents.items() if percent}
        offloaded = plan.with_options(host_shares=shares)
        if offloaded.fits_host or not shares:
            return offloaded
        last = list(shares)[-1]
        excess = offloaded.memory.on_host - plan.hardware.host_gib * GIB
        kept_share = 1 - excess / max(offloaded.memory.host_parts[last], 1)
        percents[last] = max(math.floor(percents[last] * kept_share), 0)


def _greatest_growth(step: Step, offloaded: Step) -> int:
    stages = zip(step.policy, offloaded.policy, strict=True)
    return max(after.memory.activations - before.memory.activations for before, after in stages)
