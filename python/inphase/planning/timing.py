"""The time of a step, from its products and bytes and the rates of the hardware."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from inphase import _engine
from inphase._engine import PAGE_TOKENS
from inphase.config.plan_options import HardwareOptions
from inphase.distributed.layouts import Layout
from inphase.planning.memory import Memory, Sampling
from inphase.planning.step import Stages, Step

# Fitted to the figures of one H100 in docs/performance.md.
_ACTIVATION_TRIPS = 5.5  # how often a kept byte crosses the memory bus outside GEMMs
_FP8_SPEEDUP = 1.35  # of a GEMM, with the rounding of its operands
_STATE_TRIPS = 1.7  # the time of a decode step's work on a recurrent state, in reads of it
_MICROBATCH_TRIPS = 2.0  # what each microbatch adds, in reads of the trained weights
_BLOCK_SECONDS_OF_A_MICROBATCH = 60e-6  # the ends of its kernels, which do not fill the GPU
_BLOCK_SECONDS = 4e-6  # what a block adds to a decode step, beside its bytes
# Not measured: the same, where the host launches each kernel.
_BLOCK_SECONDS_WITHOUT_GRAPHS = 50e-6

_ATTENTION_BACKWARD = 2.5  # times its forward pass, since it computes the scores again
# The shares of a pass that hide traffic with the host. The blocks' backward passes take 0.6 of it,
# but microbatches differ in size, and whole matrices travel.
_FORWARD_SHARE = 0.28
_HIDING_SHARE = 0.5
_ONE_WAY_GAIN = 1.6  # of the bus to the host, over its rate while both ways are busy
_VISITING_SHARE = 0.85  # of the activations' memory, which the optimizer's state can take over
_OVERLAPPED_BY_FSDP = ("weights", "gradients")


@dataclass(frozen=True)
class Seconds:
    sampling: float
    training: float  # with the passes that only score
    sent_bytes: int  # in training
    idle_share: float  # the pipeline bubble

    @property
    def total(self) -> float:
        return self.sampling + self.training


def predict_time(step: Step, memory: Memory, hardware: HardwareOptions) -> Seconds:
    clock = _Clock(step, hardware, memory.sampling)
    # Each pass that is listed takes all of the step's tokens.
    passes = [clock.update(step.policy, memory.recomputed_share)]
    passes.append(clock.scoring(step.policy, _scoring_passes(step)))
    if step.critic:
        passes += [clock.update(step.critic, memory.recomputed_share), clock.scoring(step.critic)]
    if step.teacher:
        passes.append(clock.scoring(step.teacher))
    idle_share = (step.layout.pp - 1) / (step.microbatches + step.layout.pp - 1)
    return Seconds(
        sampling=clock.sampling(memory.sampling) if memory.sampling else 0,
        training=step.updates * sum(seconds for seconds, _ in passes) / (1 - idle_share),
        sent_bytes=round(step.updates * sum(sent for _, sent in passes)),
        idle_share=idle_share,
    )


def _scoring_passes(step: Step) -> float:
    """The forward passes of the policy and its reference, beside those of the updates."""
    o = step.options
    passes: float = bool(o.balance_loss_coef or o.selection_bias_rate) + bool(o.loss_hook)
    if not step.is_rl:  # KTO also scores mismatched replies, with both models
        return passes + o.has_reference + 2 * (o.algorithm == "kto")
    if not o.use_rollout_logprobs:  # the first update gives its own old log-probabilities
        scores_first = step.has_kl_reward or o.teacher or o.advantage_hook or o.loss_hook
        passes += 1 if scores_first else 1 - 1 / step.updates
    return passes + step.has_reference + bool(o.teacher and o.distill_top_k)


class _Clock:
    def __init__(self, step: Step, hardware: HardwareOptions, sampling: Sampling | None) -> None:
        self._step = step
        self._beside_cache = sampling.spare if sampling else math.inf
        self._hardware = hardware
        self._product_seconds = 2 / (hardware.tflops * 1e12)
        self._byte_seconds = 1 / (hardware.memory_gb_per_s * 1e9)
        self._host_seconds = 1 / (hardware.host_gb_per_s * 1e9)
        work = step.work
        prompt_rows = step.prompt_copies * work.prompt_tokens
        reply_rows = work.group_size * work.reply_tokens
        self._target_share = reply_rows / (prompt_rows + reply_rows) if step.is_rl else 1
        spread = work.reply_spread
        self._longest_reply = work.reply_tokens + spread
        into_reply = (work.reply_tokens + spread**2 / 3 / max(work.reply_tokens, 1)) / 2
        self._reply_context = work.prompt_tokens + into_reply  # the mean over their tokens
        in_prompts = prompt_rows * work.prompt_tokens / 2
        self._context = (in_prompts + reply_rows * self._reply_context) / (prompt_rows + reply_rows)

    def update(self, stages: Stages, recomputed: float) -> tuple[float, float]:
        """The seconds of the slowest stage, and the most bytes that any sends."""
        return _greatest([self._update(stage, recomputed) for stage in stages])

    def scoring(self, stages: Stages, passes: float = 1) -> tuple[float, float]:
        rows, share = self._step.rows, self._target_share
        seconds, sent = _greatest(
            [
                self._with_traffic(
                    rows * (self._blocks(s.work, self._context) + share * self._head(s.work)),
                    s.scoring_sent_bytes,
                )
                for s in stages
            ]
        )
        return passes * seconds, passes * sent

    def sampling(self, sampling: Sampling) -> float:
        """One stage works at a time, so their times add up."""
        work, layout = self._step.work, sampling.layout
        groups = math.ceil(work.prompts / layout.dp)
        tokens = groups * work.group_size * work.reply_tokens
        steps = max(self._longest_reply, tokens / sampling.sequences)
        prefill = sum(self._blocks(stage.work, work.prompt_tokens / 2) for stage in sampling.stages)
        decode = sum(self._decode(stage, layout, tokens / steps) for stage in sampling.stages)
        # Each rank gathers its part under training's TP, and keeps its share of that.
        gathered = sampling.weights * layout.tp / self._step.layout.tp
        gathering = gathered / self._rate("weights", self._step.layout)
        return gathering + groups * work.prompt_tokens * prefill + steps * decode

    def _update(self, stage: _engine.StagePlan, recomputed: float) -> tuple[float, float]:
        work, memory = stage.work, stage.memory
        trained_share = work.trained_products / work.products
        row = (
            (2 + trained_share) * self._matrices(work)
            + (1 + _ATTENTION_BACKWARD) * self._attention(work, self._context)
            + _ACTIVATION_TRIPS * work.kept_bytes * self._byte_seconds
            + (2 + work.trains_head) * self._target_share * self._head(work)
            + recomputed * self._blocks(work, self._context)
            - recomputed * work.output_products * self._product_seconds
        )
        least, most = stage.sent_bytes, stage.most_sent_bytes
        sent = {name: x + recomputed * (most[name] - x) for name, x in least.items()}
        # An expert has too few rows to hide two reads of its weights, and its gradient's update.
        experts = (2 + 4 * trained_share) * work.expert_bytes * self._byte_seconds
        gradients = memory.gradients + memory.gradients_on_host
        each = experts + _MICROBATCH_TRIPS * work.dense_bytes * trained_share * self._byte_seconds
        each += work.blocks * _BLOCK_SECONDS_OF_A_MICROBATCH
        each += 2 * (2 + recomputed) * work.unpacked_bytes * self._byte_seconds  # written and read
        computing = self._step.rows * row + self._step.microbatches * each
        # Gradients cross the bus during each backward pass, which waits if they take longer.
        crossing = self._step.microbatches * memory.gradients_on_host * self._host_seconds
        computing += max(crossing - _HIDING_SHARE * computing, 0)
        seconds, sent_bytes = self._with_traffic(computing, sent)
        # Gradients are cleared, measured and read. Masters and moments are read and written.
        touched = 3 * gradients + 2 * (2 * memory.masters + memory.moments)
        waiting = self._waiting_for_host(memory, recomputed, self._step.microbatch_rows * row)
        return seconds + touched * self._byte_seconds + waiting, sent_bytes

    def _waiting_for_host(
        self, memory: _engine.StageMemory, recomputed: float, last_pass: float
    ) -> float:
        """An update waits for whatever has not taken the place of activations by then."""
        room = (1 - recomputed) * (memory.activations - memory.least_activations)
        staying = min(memory.gradients_on_host, room)
        in_a_pass = _ONE_WAY_GAIN * last_pass / self._host_seconds
        in_time = max(_HIDING_SHARE * in_a_pass - 2 * memory.gradients_on_host, 0)
        if not self._step.samples:  # only a forward pass then hides the state's way back
            in_time = min(in_time, _FORWARD_SHARE * in_a_pass)
        elif not recomputed:  # replies differ in length, so some microbatches leave room earlier
            in_time *= min(self._step.microbatches, 2)
        visiting = min(memory.visiting, _VISITING_SHARE * (room - staying), in_time)
        may_stay = visiting <= _VISITING_SHARE * self._beside_cache
        hidden = staying + visiting * (may_stay and self._step.has_visiting_state)
        return (memory.optimizer_on_host + memory.gradients_on_host - hidden) * self._host_seconds

    def _decode(self, stage: _engine.StagePlan, layout: Layout, batch: float) -> float:
        work, memory = stage.work, stage.memory
        traders = math.lcm(layout.ep, layout.tp) // layout.tp
        chosen_share = 1 - (1 - work.routed_share) ** (batch * traders)
        weights = (work.dense_bytes + chosen_share * work.expert_bytes) * self._byte_seconds
        products = batch * (self._matrices(work) + self._head(work))
        cache = _STATE_TRIPS * memory.slot + memory.page * self._reply_context / PAGE_TOKENS
        block = _BLOCK_SECONDS if self._step.options.cuda_graphs else _BLOCK_SECONDS_WITHOUT_GRAPHS
        block += ((layout.tp > 1) + (traders > 1)) * self._hardware.latency_us * 1e-6
        return max(weights, products) + batch * cache * self._byte_seconds + work.blocks * block

    def _blocks(self, work: _engine.RowWork, context: float) -> float:
        """One row's forward pass."""
        between = _ACTIVATION_TRIPS / 3 * work.kept_bytes * self._byte_seconds
        return self._matrices(work) + self._attention(work, context) + between

    def _matrices(self, work: _engine.RowWork) -> float:
        return (work.products - work.fp8_products * (1 - 1 / _FP8_SPEEDUP)) * self._product_seconds

    def _head(self, work: _engine.RowWork) -> float:
        return work.head_products * self._product_seconds

    def _attention(self, work: _engine.RowWork, context: float) -> float:
        products = sum(x * min(most or context, context) for most, x in work.key_products.items())
        return products * self._product_seconds

    def _with_traffic(self, computing: float, sent: Mapping[str, float]) -> tuple[float, float]:
        layout = self._step.layout
        seconds = {name: size / self._rate(name, layout) for name, size in sent.items()}
        hidden = sum(seconds.pop(name, 0) for name in _OVERLAPPED_BY_FSDP if layout.fsdp)
        return max(computing + sum(seconds.values()), hidden), sum(sent.values())

    def _rate(self, purpose: str, layout: Layout) -> float:
        """Bytes a second in the group that carries this traffic."""
        hardware, axis = self._hardware, purpose.partition("_")[0]
        stage_ranks = layout.ranks // layout.pp
        stride, span = {
            "tp": (1, layout.tp),
            "cp": (layout.tp, layout.tp * layout.cp),
            "ep": (layout.tp, math.lcm(layout.ep, layout.tp)),
            "pp": (stage_ranks, layout.ranks),
        }.get(axis, (layout.tp, stage_ranks))
        if span <= hardware.gpus_per_node:
            return hardware.node_gb_per_s * 1e9
        # A ring leaves a node over the links of all its ranks there. Other traffic has one link.
        links = 1 if axis in ("cp", "ep", "pp") else max(hardware.gpus_per_node // stride, 1)
        return min(hardware.node_gb_per_s, links * hardware.network_gb_per_s) * 1e9


def _greatest(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    return max(first for first, _ in pairs), max(second for _, second in pairs)
