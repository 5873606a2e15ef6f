"""The default of `--sampler-tp`: over how many ranks the sampler splits its weights under FSDP."""

from dataclasses import replace
from pathlib import Path

from inphase._engine import InputError
from inphase.config.options import EvalOptions, GenerateOptions, TrainerOptions, TrainOptions
from inphase.config.schema import options_of, with_defaults
from inphase.distributed.layouts import Layout, divisors
from inphase.distributed.ranks import least_device_bytes
from inphase.planning.memory import GIB, lasting_bytes, sampler_bytes, usable_bytes
from inphase.planning.step import ANY_WORK, Step
from inphase.runtime.messages import count, say

SamplerOptions = TrainerOptions | EvalOptions | GenerateOptions


def settle_sampler_tp(
    layout: Layout,
    options: SamplerOptions,
    model: Path,
    teacher: Path | None = None,
    gpu_gib: float | None = None,
    trains: bool = True,
) -> Layout:
    """For a job that samples, which it tells of the choice.

    Without `gpu_gib` it goes by the least memory of any rank, and all ranks must call it.
    """
    if not _is_open(layout, options):
        return layout
    if gpu_gib is None:
        gpu_gib = least_device_bytes(layout, options.device, options.collective_timeout) / GIB
    step = Step(as_run(options), model, teacher, layout, ANY_WORK)
    layout, weights, left = _choose(step, gpu_gib, trains)
    ranks = layout.sampler_tp or layout.tp
    say(
        f"--sampler-tp is {ranks}: split over {count(ranks, 'rank')}, the sampler's weights take "
        f"{weights / GIB:.1f} GiB of the {max(left, 0) / GIB:.1f} that are left for sampling"
    )
    return layout


def with_sampler_tp(step: Step, gpu_gib: float) -> Step:
    """The same choice for a plan, without a word."""
    if not (step.samples and _is_open(step.layout, step.options)):
        return step
    layout, _, _ = _choose(step, gpu_gib, trains=True)
    return step if layout == step.layout else replace(step, layout=layout)


def _is_open(layout: Layout, options: SamplerOptions) -> bool:
    """Whether there is a choice. Refuses a given value that other options exclude."""
    obstacle = ""
    if options.exact:
        obstacle = "--exact"
    elif options.quantization in ("fp8", "mxfp8"):
        obstacle = "FP8, whose blocks would differ from those of training"
    elif options.speculate not in ("auto", "none"):
        obstacle = f"--speculate {options.speculate}"
    if obstacle and layout.sampler_tp > layout.tp:
        raise InputError(f"--sampler-tp does not go with {obstacle}")
    return layout.gathers_weights and not layout.sampler_tp and not obstacle


def _choose(step: Step, gpu_gib: float, trains: bool) -> tuple[Layout, int, int]:
    """The fewest ranks at which the weights take at most half of what the state leaves.

    Failing that, the most that the model can take. The weights' bytes and the bytes that are left
    come with it, for the stage that has the least to spare.
    """
    layout = step.layout
    held = lasting_bytes(step) if trains else [stage.memory.weights for stage in step.policy]
    left = [usable_bytes(gpu_gib) - size for size in held]
    for replicas in divisors(layout.dp * layout.cp):
        wider = replace(layout, sampler_tp=layout.tp * replicas) if replicas > 1 else layout
        try:
            sizes = sampler_bytes(replace(step, layout=wider) if replicas > 1 else step)
        except InputError:  # TP cannot split the model so
            if replicas == 1:
                raise
            continue
        weights, room = max(zip(sizes, left, strict=True), key=lambda x: 2 * x[0] - x[1])
        best = wider, weights, room
        if 2 * weights <= room:
            break
    return best


def as_run(options: SamplerOptions) -> TrainOptions:
    """Other jobs hold the policy alone, as SFT does."""
    if isinstance(options, TrainOptions):
        return options
    names = vars(options).keys() & options_of(TrainerOptions).keys()
    shared = {name: getattr(options, name) for name in names}
    return with_defaults(TrainOptions, shared | {"data": "", "out": "", "algorithm": "sft"})
