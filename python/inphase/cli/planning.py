"""`inphase plan`: the layouts that fit some GPUs, from a model's config alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import PlanOptions
from inphase.distributed.layouts import Layout, divisors, factorings
from inphase.hf.source import ModelSource
from inphase.runtime.messages import count, say, table

_GIB = 2**30
_USABLE_SHARE = 0.95  # the allocator leaves gaps


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    microbatches: int
    plan: _engine.LayoutPlan
    recomputes: bool

    @property
    def sent_bytes(self) -> int:
        sent = self.plan.most_sent_bytes if self.recomputes else self.plan.sent_bytes
        return sum(sent.values())

    @property
    def idle_share(self) -> float:
        """The pipeline bubble: the share of a step that is spent filling and draining."""
        return (self.layout.pp - 1) / (self.microbatches + self.layout.pp - 1)


def plan(options: PlanOptions) -> None:
    source = ModelSource(options.model, random_weights=True)
    room = options.gpu_gib * _GIB * _USABLE_SHARE
    candidates = list(_candidates(source.folder, source.info.experts, room, options))
    fitting = [each for each in candidates if each.plan.least_peak_bytes <= room]
    if not fitting:
        best = min(candidates, key=lambda each: each.plan.least_peak_bytes)
        raise InputError(
            f"no layout fits {count(options.gpus, 'GPU')} of {options.gpu_gib:g} GiB. "
            f"The smallest, with {best.layout.flags}, needs "
            f"{best.plan.least_peak_bytes / _GIB:.1f} GiB; use more GPUs, --lora-rank or a lower "
            "--microbatch-tokens"
        )

    def cost(each: Candidate) -> tuple[bool, bool, int]:
        return each.idle_share > 0.1, each.recomputes, each.sent_bytes

    rows = [["layout", "dp", "state", "peak", "all recomputed", "sent a step", "pipeline idle"]]
    rows += [_describe(each) for each in sorted(fitting, key=cost)[: options.top or None]]
    say(f"{len(fitting)} of {count(len(candidates), 'layout')} fit; sizes are in GiB for each rank")
    print(table(rows))


def _candidates(
    folder: Path, experts: int, room: float, options: PlanOptions
) -> Iterator[Candidate]:
    for dp, tp, cp, pp in factorings(options.gpus):
        # CP is only worth its traffic while a sequence is longer than a microbatch.
        is_too_split = cp > 1 and options.max_length / (cp // 2) <= options.microbatch_tokens
        if tp > options.gpus_per_node or is_too_split:
            continue
        rows = max(options.microbatch_tokens, math.ceil(options.max_length / cp))
        microbatches = math.ceil(options.step_tokens / (dp * cp * rows))
        sharding = (False, True) if dp * cp > 1 else (False,)
        # TP's ranks hold different experts anyway, so only a multiple of TP is worth a flag.
        expert_ranks = [1, *(tp * n for n in divisors(math.gcd(dp * cp, experts // tp or 1))[1:])]
        for fsdp, ep in itertools.product(sharding, expert_ranks):
            layout = Layout(dp, tp, cp, pp, sp=tp > 1, fsdp=fsdp, ep=ep)
            if not layout.fault(folder):
                predicted = _engine.plan_layout(
                    str(folder),
                    layout.for_engine(),
                    dtype=options.dtype,
                    moment_dtype=options.dtype,
                    lora_rank=options.lora_rank,
                    reference=options.kl,
                    microbatch_rows=rows,
                    microbatches=microbatches,
                )
                yield Candidate(layout, microbatches, predicted, predicted.peak_bytes > room)


def _describe(each: Candidate) -> list[str]:
    plan = each.plan
    sizes = plan.state_bytes, plan.peak_bytes, plan.least_peak_bytes, each.sent_bytes
    in_gib = (f"{size / _GIB:.1f}" for size in sizes)
    return [each.layout.flags, str(each.layout.dp), *in_gib, f"{each.idle_share:.0%}"]
