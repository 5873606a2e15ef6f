"""`inphase plan`: the layouts that fit some GPUs, from a run's options and its models' configs."""

import itertools
import math
from collections.abc import Iterator

from inphase._engine import InputError
from inphase.config.plan_options import PlanOptions
from inphase.config.rl_options import is_url
from inphase.distributed.layouts import Layout, divisors, factorings
from inphase.hf.source import ModelSource
from inphase.planning.advice import why_no_fit
from inphase.planning.fitting import Plan, fitted
from inphase.planning.memory import GIB
from inphase.planning.sampler_tp import with_sampler_tp
from inphase.planning.step import Step, Workload
from inphase.runtime.messages import count, say, table

_PROMPT_TOKENS = 512
_ROW_TOKENS = 4096


def plan(options: PlanOptions) -> None:
    found = candidates(options)
    fitting = [each for each in found if each.fits]
    if not fitting:
        best = min(found, key=lambda each: each.memory.needed)
        open_choices = {x: getattr(options, x) for x in ("microbatch_tokens", "host_shares")}
        raise InputError(
            f"no layout fits {count(options.gpus, 'GPU')} of {options.gpu_gib:g} GiB. "
            f"The smallest has {best.step.layout.flags}, and "
            f"{why_no_fit(best.with_options(**open_choices).step, best)}"
        )
    fitting.sort(key=lambda each: each.seconds.total)
    rows = [_columns(each) for each in fitting[: options.top or None]]
    for line in _assumptions(options, fitting[0].step):
        say(line)
    say(f"{len(fitting)} of {count(len(found), 'layout')} fit; sizes are in GiB for each rank")
    print(table([list(rows[0]), *(list(row.values()) for row in rows)]))


def candidates(options: PlanOptions) -> list[Plan]:
    """Every layout that the models can take. If there is none, it says why the first fails."""
    source = ModelSource(options.model, True, may_score=options.algorithm == "reward-model")
    options = source.completed(options)
    teacher = None
    if not options.is_offline and options.teacher and not is_url(options.teacher):
        teacher = ModelSource(options.teacher, random_weights=True).folder
    work = _workload(options)
    found, faults = [], []
    for layout in _layouts(options, source.info.experts, work.longest):
        step = Step(options, source.folder, teacher, layout, work)
        try:
            if fault := layout.fault(source.folder, options.exact):
                raise InputError(fault)
            found.append(fitted(with_sampler_tp(step, options.gpu_gib), options))
        except InputError as error:
            faults.append(str(error))
    if not found:
        gpus = count(options.gpus, "GPU")
        raise InputError(faults[0] if faults else f"the layout's flags do not divide {gpus}")
    return found


def _workload(options: PlanOptions) -> Workload:
    if options.is_offline:
        replies = (options.reply_tokens or 0) * (1 if options.algorithm in ("sft", "kto") else 2)
        mean = (options.prompt_tokens or (_PROMPT_TOKENS if replies else 0)) + replies
        longest = options.max_length or max(mean, _ROW_TOKENS)
        row = min(mean or longest, longest)
        rows = options.step_tokens / row if options.step_tokens else options.batch_size
        return Workload(rows, row, longest)
    prompt = options.prompt_tokens or min(_PROMPT_TOKENS, options.max_prompt_tokens or 2**31)
    longest = max(options.max_prompt_tokens or 0, prompt) + options.max_new_tokens
    longest = min(longest, options.max_length or longest)
    if prompt >= longest:
        raise InputError(f"--prompt-tokens {prompt} leaves no reply within --max-length {longest}")
    limit = min(options.max_new_tokens, longest - prompt)
    reply = options.reply_tokens or limit / 2
    if reply > limit:
        raise InputError(f"--reply-tokens {reply} is above the {limit} that a reply may have")
    of_group = options.group_size * (prompt + reply)
    prompts = options.step_tokens / of_group if options.step_tokens else options.batch_size
    return Workload(prompts, prompt, longest, options.group_size, reply, limit)


def _layouts(options: PlanOptions, experts: int, longest: int) -> Iterator[Layout]:
    """A flag of the layout that is given holds in all of them."""
    given = options.tp, options.cp, options.pp
    for dp, tp, cp, pp in factorings(options.gpus):
        if any(asked not in (None, size) for asked, size in zip(given, (tp, cp, pp), strict=True)):
            continue
        # CP is only worth its traffic while a sequence is longer than a microbatch.
        is_too_split = cp > (options.cp or 1) and longest / (cp // 2) <= options.pass_tokens
        if tp > max(options.gpus_per_node, options.tp or 1) or is_too_split:
            continue
        sharding = (False, True) if dp * cp > 1 and options.fsdp is None else (bool(options.fsdp),)
        # TP's ranks hold different experts anyway, so only a multiple of TP is worth a flag.
        spreads = [1, *(tp * n for n in divisors(math.gcd(dp * cp, experts // tp or 1))[1:])]
        for fsdp, ep in itertools.product(sharding, [options.ep] if options.ep else spreads):
            switches = tp > 1 and options.sp is not False, fsdp, options.overlap_grad_reduce
            yield Layout(dp, tp, cp, pp, *switches, ep, options.sampler_tp or 0)


def _assumptions(options: PlanOptions, step: Step) -> Iterator[str]:
    work = step.work
    tokens = f"{work.prompts:,.0f} rows of {work.prompt_tokens:,.0f} tokens"
    if step.is_rl:
        tokens += f", with {work.group_size} replies of {work.reply_tokens:,.0f} to each"
    yield f"{options.algorithm}, in steps of {tokens}"
    yield (
        f"times assume {options.tflops:g} TFLOP/s, {options.latency_us:g} us for a collective, and "
        f"in GB/s {options.memory_gb_per_s:g} in memory, {options.node_gb_per_s:g} within a node, "
        f"{options.network_gb_per_s:g} between nodes and {options.host_gb_per_s:g} to the host"
    )
    if step.is_rl and not step.samples:
        yield "the engines sample on GPUs of their own, which are not counted"


def _columns(each: Plan) -> dict[str, str]:
    layout, memory, seconds = each.step.layout, each.memory, each.seconds
    others = {name: size for name, size in memory.parts.items() if name != "policy"}
    sizes = {"state": memory.parts["policy"], **others}
    sizes |= {"on host": memory.on_host, "peak": memory.peak, "all recomputed": memory.least_peak}
    times = {"step": seconds.total}
    if memory.sampling:
        sizes |= {"sampler": memory.sampling.weights, "cache": memory.sampling.cache}
        sizes["sampling peak"] = memory.sampling.peak
        times = {"sampling": seconds.sampling} | times
    return {
        "layout": layout.flags,
        "dp": str(layout.dp),
        "microbatch": str(each.step.options.pass_tokens),
        **{name: f"{size / GIB:.1f}" for name, size in sizes.items()},
        "sent a step": f"{seconds.sent_bytes / GIB:.1f}",
        "pipeline idle": f"{seconds.idle_share:.0%}",
        **{name: f"{x:,.{max(2 - int(math.log10(x)), 0)}f} s" for name, x in times.items()},
    }
