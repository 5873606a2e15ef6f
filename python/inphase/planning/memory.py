"""The bytes that a rank holds while it trains and while it samples."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from inphase import _engine
from inphase._engine import PAGE_TOKENS
from inphase.distributed.layouts import Layout
from inphase.planning.step import Stages, Step

GIB = 2**30
_USABLE_SHARE = 0.95  # the allocator leaves gaps
_EXPANDABLE_GAIN = 0.01  # of a GPU: it leaves fewer with the expandable segments of visiting state
_CACHE_SHARE = 0.8  # of the free memory, which is the most that the sampler takes


@dataclass(frozen=True)
class Sampling:
    layout: Layout
    stages: Stages
    weights: int  # of its own copy, which it has only under FSDP
    cache: int
    sequences: int  # that a replica decodes at once
    spare: int  # what more the cache could take
    peak: int
    least_peak: int  # with a cache for one sequence


@dataclass(frozen=True)
class Memory:
    """Each figure is that of the stage where it is greatest."""

    room: int
    parts: dict[str, int]  # what a run holds of each model
    host_parts: dict[str, int]  # in the order in which they are offloaded
    state: int  # of all models, with one's gradients
    peak: int  # of training, with all activations kept
    least_peak: int  # with every block recomputed
    sampling: Sampling | None
    recomputed_share: float  # of the blocks

    @property
    def on_host(self) -> int:
        return sum(self.host_parts.values())

    @property
    def expected_peak(self) -> int:
        saved = round(self.recomputed_share * (self.peak - self.least_peak))
        return max(self.peak - saved, self.sampling.peak if self.sampling else 0)

    @property
    def needed(self) -> int:
        """The least room in which the run works."""
        training = self.least_peak if self.recomputed_share else self.peak
        return max(training, self.sampling.least_peak if self.sampling else 0)


def usable_bytes(gpu_gib: float) -> int:
    return int(gpu_gib * GIB * _USABLE_SHARE)


def lasting_bytes(step: Step) -> list[int]:
    """What all models hold from step to step, on each stage."""
    return [sum(sizes) for sizes in zip(*_lasting_parts(step).values(), strict=True)]


def sampler_bytes(step: Step) -> list[int]:
    """The sampler's own copy of the weights, on each stage."""
    copies = step.layout.gathers_weights
    return [(stage.memory.weights + stage.memory.quantised) * copies for stage in step.sampler]


def predict_memory(step: Step, gpu_gib: float) -> Memory:
    room, lasting, held = usable_bytes(gpu_gib), _lasting_parts(step), lasting_bytes(step)
    room += int(step.has_visiting_state * _EXPANDABLE_GAIN * gpu_gib * GIB)
    sampling = _sampling(step, held, room) if step.samples else None

    def peak_with(of_pass: Callable[[_engine.StageMemory], int]) -> int:
        """The policy and the critic take turns, and each frees its gradients with its update."""
        learners = [stages for stages in (step.policy, step.critic) if stages]
        passes = [[s.memory.gradients + of_pass(s.memory) for s in stages] for stages in learners]
        return max(_greatest_sum(held, sizes) for sizes in passes)

    def of_learners(size: Callable[[_engine.StageMemory], int]) -> int:
        both = step.policy, step.critic
        return sum(max((size(stage.memory) for stage in stages), default=0) for stages in both)

    # A cache that is small beside the free memory stays through training.
    cache = sampling.cache if sampling and not step.layout.gathers_weights else 0
    kept_cache = cache if cache <= (room - max(held) - cache) / 4 else 0
    parked = _parked_reference(step)
    scoring = max(
        _greatest_sum(held, [s.memory.scoring for s in step.teacher or step.policy]),
        _greatest_sum(
            held, [s.memory.scoring + x for s, x in zip(step.policy, parked, strict=True)]
        ),
    )
    peak = kept_cache + max(peak_with(lambda memory: memory.activations), scoring)
    least = kept_cache + max(peak_with(lambda memory: memory.least_activations), scoring)
    shares = {"all": 1, "none": 0, "auto": min(max(peak - room, 0) / max(peak - least, 1), 1)}

    parts = {name: max(sizes) for name, sizes in lasting.items()}
    parts["policy"] = _greatest_sum(lasting["policy"], [s.memory.gradients for s in step.policy])
    return Memory(
        room=room,
        parts=parts,
        host_parts={
            "reference": max(parked),
            "optimizer": of_learners(lambda memory: memory.optimizer_on_host),
            "gradients": of_learners(lambda memory: memory.gradients_on_host),
        },
        state=peak_with(lambda _: 0),
        peak=peak,
        least_peak=least,
        sampling=sampling,
        recomputed_share=shares[step.options.recompute],
    )


def _lasting_parts(step: Step) -> dict[str, list[int]]:
    """What stays from step to step, on each stage."""

    def with_optimizer(stages: Stages) -> list[int]:
        return [s.memory.weights + s.memory.masters + s.memory.moments for s in stages]

    reference = [
        x - away for x, away in zip(_reference(step), _parked_reference(step), strict=True)
    ]
    is_quantised = step.options.quantization != "none"
    parts = {
        "policy": with_optimizer(step.policy),
        "quantised": [stage.memory.quantised for stage in step.policy if is_quantised],
        "reference": reference if step.has_reference else [],
        "critic": with_optimizer(step.critic),
        "teacher": [stage.memory.weights for stage in step.teacher],
    }
    return {name: sizes for name, sizes in parts.items() if sizes}


def _reference(step: Step) -> list[int]:
    memories = [stage.memory for stage in step.policy]
    is_loaded = bool(step.options.reference)
    sizes = [x.weights + x.quantised if is_loaded else x.reference for x in memories]
    return [size * step.has_reference for size in sizes]


def _parked_reference(step: Step) -> list[int]:
    """FSDP's shards stay on the GPU."""
    is_parked = step.options.device == "cuda" and not step.layout.gathers_weights
    share = (step.options.host_shares or {}).get("reference", 0) * is_parked
    return [round(share * size) for size in _reference(step)]


def _sampling(step: Step, held: list[int], room: int) -> Sampling:
    """The cache has room for every reply at its limit, as far as the budget allows."""
    options, work, layout = step.options, step.work, step.layout.of_sampler()
    memories = [stage.memory for stage in step.sampler]
    weights = sampler_bytes(step)
    before = _greatest_sum(held, weights)
    spare = int((room - before) * _CACHE_SHARE)
    budget = int(options.cache_gib * GIB or spare)

    def bytes_of(tokens: float) -> int:
        return max(m.slot + math.ceil(tokens / PAGE_TOKENS) * m.page for m in memories)

    groups = math.ceil(max(work.prompts, options.over_sampling) / layout.dp)
    sequences = min(options.max_sequences, groups * work.group_size)
    longest = bytes_of(work.longest - 1)
    cache = max(min(sequences * longest, budget), longest)
    if cache < sequences * longest:
        halfway = work.prompt_tokens / work.group_size + work.longest_reply / 2 + PAGE_TOKENS
        sequences = min(sequences, 1 + (cache - longest) // min(bytes_of(halfway), longest))
    prefill = max(memory.scoring for memory in memories)
    least_cache = cache if options.cache_gib else int(longest / _CACHE_SHARE)
    peaks = before + prefill + cache, before + prefill + least_cache
    return Sampling(layout, step.sampler, max(weights), cache, sequences, spare - cache, *peaks)


def _greatest_sum(first: Iterable[int], second: Iterable[int]) -> int:
    return max(one + other for one, other in zip(first, second, strict=True))
