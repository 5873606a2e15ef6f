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
_LARGER_MICROBATCHES = 16_384, 32_768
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
        return min(plans, key=lambda plan: (not plan.fits_host, plan.memory.needed))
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
    memory, found = plan.memory, []
    for wanted in (max(memory.least_peak, memory.needed), max(memory.peak, memory.needed)):
        shares = _shares_for(plan, wanted - memory.room)
        if any(shares.values()) and shares not in found:
            found.append(shares)
            yield plan.with_options(host_shares=shares)


def _shares_for(plan: Plan, wanted: int) -> dict[str, float]:
    """To free that many bytes as far as the host has room, with the least traffic first."""
    step, everything = plan.step, plan.with_options(host_shares=_most_shares(plan.step))
    host_room = plan.hardware.host_gib * GIB - plan.memory.on_host
    shares = {}
    for name, most in everything.memory.host_parts.items():
        size = most - plan.memory.host_parts[name]
        if name == "gradients":  # those that visit take room too
            wanted += wanted > 0 and _greatest_growth(step, everything.step)
        if size > 0 and wanted > 0:
            # Whole tensors move, so a share may come out a little larger than was asked for.
            most_steps = (
                _SHARE_STEPS if size <= host_room else host_room / size * _SHARE_STEPS - 0.5
            )
            steps = min(math.ceil(wanted / size * _SHARE_STEPS), math.floor(most_steps))
            shares[name] = min(max(steps, 0) / _SHARE_STEPS, 1)
            wanted -= round(shares[name] * size)
            host_room -= shares[name] * size
    return {name: share for name, share in shares.items() if share > 0}


def _most_shares(step: Step) -> dict[str, float]:
    return {"reference": 1, "optimizer": 1, "gradients": int(step.layout.ranks == 1)}


def _greatest_growth(step: Step, offloaded: Step) -> int:
    stages = zip(step.policy, offloaded.policy, strict=True)
    return max(after.memory.activations - before.memory.activations for before, after in stages)
