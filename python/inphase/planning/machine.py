"""Fits a job to the machine that it has started on, before it loads a weight."""

from dataclasses import replace
from typing import TypeVar

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainerOptions
from inphase.config.plan_options import HardwareOptions
from inphase.config.schema import with_defaults
from inphase.distributed.ranks import least_device_bytes, least_of_ranks, ranks_on_this_host
from inphase.planning.advice import describe, why_no_fit
from inphase.planning.fitting import Plan, fitted
from inphase.planning.memory import GIB, predict_memory
from inphase.planning.step import Step
from inphase.runtime.messages import say

Options = TypeVar("Options", bound=TrainerOptions)

_HOST_BYTES_OF_A_RANK = 8 * GIB  # for Python, rows, rewards and the tensor that is being saved


def plan_here(step: Step, other_bytes: int = 0, may_grow: bool = True) -> Plan:
    """Says what it chose, and refuses what cannot fit. All ranks must call it.

    `other_bytes` of the device go to what the plan does not count.
    """
    hardware = _hardware(step, other_bytes)
    plan = fitted(step, hardware, may_grow)
    if step.options.device != "cuda":
        _require_room_on_cpu(plan)
        return plan
    if not plan.fits:
        # A refusal must be sure: it leaves no margin, and counts on no reply reaching its limit.
        sure = replace(step, work=step.work.with_short_replies())
        least = fitted(sure, hardware, may_grow)
        if least.memory.needed > hardware.gpu_gib * GIB or not least.fits_host:
            raise InputError(why_no_fit(sure, least))
        say(f"memory may run out: {why_no_fit(step, plan)}")
    say(describe(plan))
    return plan


def as_planned(options: Options, plan: Plan) -> Options:
    chosen = plan.step.options
    return replace(
        options, microbatch_tokens=chosen.microbatch_tokens, host_shares=chosen.host_shares
    )


def _hardware(step: Step, other_bytes: int) -> HardwareOptions:
    """In whole half GiB, so that the same command makes the same choice again."""
    layout, options = step.layout, step.options
    group = layout, options.device, options.collective_timeout
    host = _engine.available_host_bytes() // ranks_on_this_host() - _HOST_BYTES_OF_A_RANK
    device = least_device_bytes(*group)
    if layout.ranks == 1 and options.device == "cuda":  # it may be shared with another program
        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        device = torch.cuda.mem_get_info()[0] + unused
    sizes = {"gpu_gib": device - other_bytes, "host_gib": least_of_ranks(host, *group)}
    in_gib = {name: max(size // (GIB // 2) / 2, 0) for name, size in sizes.items()}
    return with_defaults(HardwareOptions, in_gib | {"gpus": layout.ranks})


def _require_room_on_cpu(plan: Plan) -> None:
    """Only the state is known well there."""
    total = plan.hardware.gpu_gib
    state = predict_memory(plan.step, total).state / GIB
    if state > total + 0.5:
        way = "" if plan.step.options.has_adapter else "--lora-rank, "
        raise InputError(
            f"the weights, gradients and optimizer's state take {state:.1f} GiB, and this machine "
            f"has {total:.1f} for a rank; use {way}a smaller model or GPUs"
        )
