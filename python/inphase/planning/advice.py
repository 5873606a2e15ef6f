"""What a run says of its plan, and of what would fit where it does not."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.schema import flag
from inphase.distributed.layouts import Layout
from inphase.planning.fitting import Plan, fitted
from inphase.planning.memory import GIB
from inphase.planning.sampler_tp import with_sampler_tp
from inphase.planning.step import Step
from inphase.runtime.messages import count

HOST_NAMES = {
    "reference": "the KL's reference",
    "optimizer": "the optimizer's state",
    "gradients": "gradients",
}
_LORA_RANK = 16
_MOST_GPUS = 1024

Changes = list[tuple[str, dict[str, Any]]]  # each in words, and as options


def describe(plan: Plan) -> str:
    memory = plan.memory
    parts = [f"microbatches of {count(plan.step.options.pass_tokens, 'token')}"]
    if memory.recomputed_share:
        parts.append(f"about {max(memory.recomputed_share, 0.01):.0%} of the blocks recomputed")
    if sampling := memory.sampling:
        cache = f"{sampling.cache / GIB:.1f} GiB"
        parts.append(f"a cache of up to {cache} for {count(sampling.sequences, 'sequence')}")
    if held := [f"{x / GIB:.1f} GiB of {HOST_NAMES[n]}" for n, x in memory.host_parts.items() if x]:
        parts.append(f"on the host {' and '.join(held)}")
    peak = f"{memory.expected_peak / GIB:.1f} of {plan.hardware.gpu_gib:.1f} GiB"
    return f"memory: {'; '.join(parts)}; the GPU should peak at {peak}"


def why_no_fit(given: Step, plan: Plan) -> str:
    """`plan` is the smallest for `given`."""
    memory, hardware = plan.memory, plan.hardware
    if plan.fits_host:
        reason = f"the run needs {memory.needed / GIB:.1f} GiB of a GPU, which has "
        reason += f"{hardware.gpu_gib:.1f} free"
        if memory.needed <= hardware.gpu_gib * GIB:
            reason += f" and {memory.room / GIB:.1f} after the allocator's gaps"
        if memory.on_host:
            reason += f", even with {memory.on_host / GIB:.1f} on the host"
    else:
        reason = f"the run would keep {memory.on_host / GIB:.1f} GiB on the host, which has "
        reason += f"{hardware.host_gib:.1f} to spare"
    ways = [*_other_options(given, plan), *_more_on_host(given, plan), *_more_gpus(given, plan)]
    return f"{reason}. It would fit {', or '.join(ways)}" if ways else reason


def _other_options(step: Step, plan: Plan) -> Iterator[str]:
    """Of each list of changes, the first that makes the run fit."""
    options = step.options
    for ladder in _without_flags(options), _in_bfloat16(options), _with_frozen_base(options):
        for way, changes in ladder:
            if _fits(replace(step, options=replace(options, **changes)), plan):
                yield way
                break


def _without_flags(options: TrainOptions) -> Changes:
    unset: dict[str, Any] = {"microbatch_tokens": None, "host_shares": None, "recompute": "auto"}
    unset |= {"optimizer_on_host": False, "widen_weights": False}
    unset |= {"cache_gib": 0.0} if options.cache_gib else {}
    flags = [flag(name) for name, value in unset.items() if getattr(options, name) != value]
    return [(f"without {' and '.join(flags)}", unset)] if flags else []


def _in_bfloat16(options: TrainOptions) -> Changes:
    narrow = {"dtype": "bfloat16", "moment_dtype": "bfloat16"}
    if options.device != "cuda":  # in a dry run; only a GPU offloads
        return [("with --device cuda", narrow | {"device": "cuda"})]
    return [("with --dtype bfloat16", narrow)] if options.dtype == "float32" else []


def _with_frozen_base(options: TrainOptions) -> Changes:
    if options.freeze or options.train_only:
        return []
    words, lora = "with", {}
    if not options.has_adapter:
        words += f" --lora-rank {_LORA_RANK}"
        lora = {"lora_rank": _LORA_RANK, "lora_alpha": _LORA_RANK}
    ladder: Changes = [(words, lora)] if lora else []
    return ladder + [
        (f"{words} --quantization {name}", {**lora, "quantization": name})
        for name in ("fp8", "int4")
    ]


def _more_on_host(step: Step, plan: Plan) -> list[str]:
    """Up to twice as much."""
    now = plan.hardware.host_gib
    for gib in sorted({math.ceil(now * factor) for factor in (1.05, 1.1, 1.25, 1.5, 2)}):
        if _fits(step, replace(plan, hardware=replace(plan.hardware, host_gib=gib))):
            return [f"with {gib} GiB to spare on the host"]
    return []


def _more_gpus(step: Step, plan: Plan) -> list[str]:
    for way, layout in _wider_layouts(step.layout, plan.hardware.gpus_per_node):
        is_possible = not layout.fault(step.model, step.options.exact)
        if is_possible and _fits(replace(step, layout=layout), plan):
            return [way]
    return []


def _wider_layouts(layout: Layout, gpus_per_node: int) -> Iterator[tuple[str, Layout]]:
    """Those with the fewest ranks come first."""
    layout, times = replace(layout, sampler_tp=0), 2
    if layout.ranks > 1 and not layout.fsdp:
        yield "with --fsdp", replace(layout, fsdp=True)
    while (ranks := times * layout.ranks) <= _MOST_GPUS:
        words = f"on {ranks} such GPUs with"
        dp, tp, pp = times * layout.dp, times * layout.tp, times * layout.pp
        yield f"{words} --fsdp", replace(layout, dp=dp, fsdp=True)
        if tp <= gpus_per_node:
            yield f"{words} --tp {tp} --sp", replace(layout, tp=tp, sp=True)
        yield f"{words} --pp {pp}", replace(layout, pp=pp)
        times *= 2


def _fits(step: Step, like: Plan) -> bool:
    try:
        return fitted(with_sampler_tp(step, like.hardware.gpu_gib), like.hardware).fits
    except InputError:  # the change does not go with the run's other options
        return False
