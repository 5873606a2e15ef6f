"""One step of a run under one layout: its tokens, and the engine's plan of each model."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.rl_options import ALGORITHMS
from inphase.distributed.layouts import Layout
from inphase.files import read_json_object
from inphase.runtime.messages import brief

Stages = list[_engine.StagePlan]


@dataclass(frozen=True)
class Workload:
    """The tokens of a step, over all ranks. A row of SFT is a prompt without a reply."""

    prompts: float
    prompt_tokens: float  # the mean
    longest: int  # of a prompt with its reply
    group_size: int = 1
    reply_tokens: float = 0  # the mean
    longest_reply: int = 0

    @property
    def reply_spread(self) -> float:
        """Replies are taken to be spread evenly this far around their mean, within their limit."""
        return max(min(self.reply_tokens, self.longest_reply - self.reply_tokens), 0)

    def with_short_replies(self) -> "Workload":
        reply = min(self.longest_reply, 1)
        longest = self.longest - self.longest_reply + reply
        return replace(self, longest=longest, reply_tokens=reply, longest_reply=reply)


ANY_WORK = Workload(prompts=1, prompt_tokens=1, longest=1)  # where only the state matters


@dataclass(frozen=True)
class Step:
    options: TrainOptions
    model: Path
    teacher_model: Path | None  # unless it is behind a URL
    layout: Layout
    work: Workload
    is_own_loop: bool = False  # of a Trainer

    @property
    def is_rl(self) -> bool:
        return not self.options.is_offline

    @property
    def samples(self) -> bool:
        return self.is_rl and not self.options.has_engines

    @property
    def has_kl_reward(self) -> bool:
        is_read = self.is_rl and "kl_coef" in ALGORITHMS[self.options.algorithm].options
        return is_read and self.options.kl_coef > 0

    @property
    def has_reference(self) -> bool:
        return self.has_kl_reward or (self.is_rl and self.options.kl_loss_coef > 0)

    @property
    def updates(self) -> int:
        return self.options.updates_per_step if self.is_rl else 1

    @property
    def has_visiting_state(self) -> bool:
        """Whether offloaded optimizer state comes to the GPU ahead of each update."""
        return not (self.is_own_loop or self.critic) and self.policy[0].memory.visiting > 0

    @cached_property
    def prompt_copies(self) -> float:
        """How often a group's prompt is trained: at best once in each microbatch of the group."""
        options, work = self.options, self.work
        if not options.share_prompts or self.layout.cp > 1 or options.mtp_loss_coef:
            return work.group_size
        room = options.pass_tokens - work.prompt_tokens
        replies = [work.reply_tokens + n / 8 * work.reply_spread for n in range(-8, 9)]
        at_once = [max(room // max(reply, 1), 1) for reply in replies]
        return statistics.fmean(math.ceil(work.group_size / count) for count in at_once)

    @cached_property
    def rows(self) -> int:
        """The tokens that a rank trains on in one update."""
        work = self.work
        of_group = self.prompt_copies * work.prompt_tokens + work.group_size * work.reply_tokens
        return math.ceil(work.prompts * of_group / (self.layout.dp * self.layout.cp * self.updates))

    @property
    def microbatch_rows(self) -> int:
        """A sequence is never split between microbatches."""
        longest = math.ceil(self.work.longest / self.layout.cp)
        most = self.options.pass_tokens
        if self.work.prompt_tokens == self.work.longest and self.layout.cp == 1:
            most -= most % longest
        return max(min(most, self.rows), longest)

    @property
    def microbatches(self) -> int:
        return math.ceil(self.rows / self.microbatch_rows)

    @cached_property
    def policy(self) -> Stages:
        return self._stages(self.model, self.layout, "policy")

    @cached_property
    def critic(self) -> Stages:
        has_critic = self.is_rl and ALGORITHMS[self.options.algorithm].has_critic
        return self._stages(self.model, self.layout, "critic") if has_critic else []

    @cached_property
    def teacher(self) -> Stages:
        try:
            folder = self.teacher_model
            return self._stages(folder, self.layout, "teacher") if folder else []
        except InputError as error:
            raise InputError(f"--teacher: {error}") from None

    @cached_property
    def sampler(self) -> Stages:
        if not self.layout.gathers_weights:
            return self.policy
        layout = self.layout.of_sampler()
        # Under TP the sampler does not speculate, and so has no MTP head.
        options = replace(self.options, mtp_loss_coef=0.0) if layout.tp > 1 else self.options
        return replace(self, options=options)._stages(self.model, layout, "policy")

    def _stages(self, folder: Path, layout: Layout, role: str) -> Stages:
        on_cpu = SimpleNamespace(**vars(self.options) | {"device": "cpu"} | self._adapter)
        on_gpu = self.options.device == "cuda"
        sizes = self.microbatch_rows, self.microbatches
        return _engine.plan_stages(str(folder), layout.for_engine(), on_cpu, role, on_gpu, *sizes)

    @cached_property
    def _adapter(self) -> dict[str, int]:
        """One that is trained on counts as a new one of its rank."""
        if self.options.adapter is None:
            return {}
        path = Path(self.options.adapter) / "adapter_config.json"
        config = read_json_object(path)
        rank = config.get("r")
        if not isinstance(rank, int) or not 0 < rank <= 4096:
            raise InputError(f'{path}: "r" must be from 1 to 4096, got {brief(rank)}')
        on_experts = bool(config.get("target_parameters"))
        return {"lora_rank": rank, "lora_alpha": rank, "lora_experts": on_experts}
