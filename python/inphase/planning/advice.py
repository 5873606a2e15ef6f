"""What a run says of its plan, and of what would fit where it does not."""

from dataclasses import replace

from inphase._engine import InputError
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
        if memory.on_host:
            reason += f", even with {memory.on_host / GIB:.1f} on the host"
    else:
        reason = f"the run would keep {memory.on_host / GIB:.1f} GiB on the host, which has "
        reason += f"{hardware.host_gib:.1f} to spare"
    ways = [way for way, step in _alternatives(given) if _fits(step, plan)]
    ways += _more_gpus(given, plan)
    return f"{reason}. It would fit {', or '.join(ways)}" if ways else reason


def _alternatives(step: Step) -> list[tuple[str, Step]]:
    options = step.options
    unset = {"microbatch_tokens": None, "host_shares": None, "optimizer_on_host": False}
    unset_all: dict[str, object] = {**unset, "recompute": "auto", "cache_gib": 0.0}
    changed = [
        name for name, x in unset_all.items() if (getattr(options, name) or None) != (x or None)
    ]
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in changed)
    tried: dict[str, dict[str, object]] = {f"without {flags}": unset_all} if changed else {}
    if options.dtype == "float32":
        tried["with --dtype bfloat16"] = {"dtype": "bfloat16", "moment_dtype": "bfloat16"}
    if not (options.lora_rank or options.adapter or options.freeze or options.train_only):
        tried[f"with --lora-rank {_LORA_RANK}"] = {
            "lora_rank": _LORA_RANK,
            "lora_alpha": _LORA_RANK,
        }
    return [
        (way, replace(step, options=replace(options, **changes)))  # type: ignore[arg-type]
        for way, changes in tried.items()
    ]


def _more_gpus(step: Step, plan: Plan) -> list[str]:
    layout = replace(step.layout, fsdp=True, sampler_tp=0)
    while 2 * layout.ranks <= _MOST_GPUS:
        layout = replace(layout, dp=2 * layout.dp)
        if _fits(replace(step, layout=layout), plan):
            return [f"on {layout.ranks} such GPUs with --fsdp"]
    return []


def _fits(step: Step, like: Plan) -> bool:
    try:
        return fitted(with_sampler_tp(step, like.hardware.gpu_gib), like.hardware).fits
    except InputError:  # the change does not go with the run's other options
        return False
