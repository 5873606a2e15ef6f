"""`inphase train --dry-run`: what a run would see and need, without loading a weight."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.plan_options import GPU_GIB, HardwareOptions
from inphase.config.schema import options_of, with_defaults
from inphase.data.dataset import Dataset, Example
from inphase.data.preferences import PreferenceExample
from inphase.distributed.layouts import Layout
from inphase.hf.images import shortened
from inphase.hf.source import ModelSource
from inphase.planning.advice import HOST_NAMES, why_no_fit
from inphase.planning.disk import checkpoint_bytes, require_disk_room
from inphase.planning.fitting import fitted
from inphase.planning.memory import GIB
from inphase.planning.step import Step
from inphase.runs.metadata import as_stored
from inphase.runtime.messages import brief, count, printable, table
from inphase.training.workload import evenly_spaced, workload_of

_SAMPLED_ROWS = 2_000
_PARTS = {
    "policy": "weights, gradients and AdamW's state",
    "quantised": "quantised copies",
    "reference": "the KL's reference",
    "critic": "the critic, between its updates",
    "teacher": "the teacher",
}


@dataclass(frozen=True)
class DryRun:
    options: TrainOptions
    source: ModelSource
    layout: Layout
    data: Dataset
    teacher: ModelSource | None
    steps: int

    def report(self, reward_trials: Sequence[str]) -> str:
        examples = evenly_spaced(self.data, _SAMPLED_ROWS)
        parts = [self._example(examples[0]), *reward_trials, self._lengths(examples)]
        return "\n\n".join([*parts, self._memory(examples), self._precision(), self._settings()])

    @property
    def _imitates(self) -> bool:
        return self.options.is_offline

    def _example(self, example: Example) -> str:
        if isinstance(example, PreferenceExample):
            return self._preference(example)
        row = example.row
        heading = f"{example.place}, {count(example.length, 'token')}; ⟦these⟧ are trained:"
        if self._imitates:
            runs = itertools.groupby(zip(row.tokens, row.loss_mask, strict=True), lambda t: t[1])
            texts = [(self._text([token for token, _ in run]), on) for on, run in runs]
            shown = "".join(f"⟦{text}⟧" if on else text for text, on in texts)
            return f"{heading}\n\n{shown.rstrip()}"
        reply = f"⟦a sampled reply of up to {count(row.max_new_tokens, 'token')}⟧"
        return f"{heading}\n\n{self._text(row.tokens)}{reply}\n\nLabel: {brief(example.label)}"

    def _preference(self, example: PreferenceExample) -> str:
        kinds = ["chosen", "rejected"]
        if len(example.replies) == 1:
            kinds = ["desirable" if example.desirable else "undesirable"]
        shown = "\n\n".join(
            self._example(replace(reply, place=f"{reply.place}, {kind}"))
            for kind, reply in zip(kinds, example.replies, strict=True)
        )
        if self.options.algorithm == "reward-model":
            return shown.replace("⟦these⟧ are trained:", "the score is read at ⟦this⟧:")
        return shown

    def _text(self, tokens: list[int]) -> str:
        if self.source.tokenizer is None:
            return f" {' '.join(map(str, tokens))} "
        return printable(shortened(self.source.tokenizer.decode(tokens)), but="\n\t")

    def _lengths(self, examples: Sequence[Example]) -> str:
        lengths = [example.length for example in examples]
        if self._imitates:
            columns = {"row": lengths, "trained": [sum(e.row.loss_mask) for e in examples]}
        else:
            columns = {"prompt": lengths, "reply limit": [e.row.max_new_tokens for e in examples]}
        total = len(self.data.examples)
        measured = f"all {count(total, 'row')}"
        if len(examples) < total:
            measured = f"{len(examples):,} evenly spaced rows of the {total:,}"
        rows = [("", "least", "median", "mean", "95%", "most")]
        rows += [(name, *_statistics(values)) for name, values in columns.items()]
        return f"Tokens, over {measured}:\n{table(rows)}"

    def _memory(self, examples: Sequence[Example]) -> str:
        options = self.options
        teacher = self.teacher.folder if self.teacher else None
        work = workload_of(options, self.data, examples)
        given = Step(options, self.source.folder, teacher, self.layout, work)
        plan = fitted(given, with_defaults(HardwareOptions, {"gpus": self.layout.ranks}))
        step, memory = plan.step, plan.memory
        sizes = {_PARTS[name]: size for name, size in memory.parts.items()}
        sizes |= {f"{HOST_NAMES[n]}, on the host": x for n, x in memory.host_parts.items() if x}
        sizes["peak, with all activations kept"] = memory.peak
        sizes["peak, with every block recomputed"] = memory.least_peak
        if sampling := memory.sampling:
            if sampling.weights:
                sizes[f"the sampler's weights, under TP {sampling.layout.tp}"] = sampling.weights
            sizes[f"the sampler's cache, for {sampling.sequences:,} at once"] = sampling.cache
            sizes["peak, while sampling"] = sampling.peak
        heading = (
            f"Estimated GiB for each rank, of {GPU_GIB:g}, in {options.dtype}, "
            f"with microbatches of {count(step.microbatch_rows, 'token')}:"
        )
        lines = [heading, table([(name, f"{x / GIB:.2f}") for name, x in sizes.items()])]
        lines.append(f"A checkpoint takes {checkpoint_bytes(step) / GIB:.2f} GiB of disk.")
        if options.out:
            try:
                require_disk_room(
                    step, Path(options.out), self.steps, self.source.info.parameter_count
                )
            except InputError as refusal:  # the run itself may be on another machine
                lines.append(f"This disk is too small: {refusal}.")
        if not plan.fits:
            lines.append(f"It does not fit: {why_no_fit(given, plan)}.")
        return "\n".join(lines)

    def _precision(self) -> str:
        options = self.options
        parts = [f"weights and activations in {options.dtype}"]
        if options.quantization != "none":
            parts.append(f"linear layers rounded to {options.quantization}")
        if not self._imitates:
            parts[-1] += ", for sampling and training alike"
        parts.append("master weights and gradients in float32")
        if options.optimizer != "sgd":
            owner = "AdamW" if options.optimizer == "adamw" else "Muon"
            parts.append(f"{owner}'s moments in {options.moment_dtype}")
        return f"Precision: {'; '.join(parts)}."

    def _settings(self) -> str:
        """Options that follow from others are shown even if nobody has set them."""
        lines = ["Settings; the others have their fixed defaults:"]
        for name, declared in options_of(TrainOptions).items():
            value = getattr(self.options, name)
            # The hooks' arguments may hold secrets.
            if name != "hook_args" and value not in (declared.default, None, "", ()):
                value = as_stored(value)
                text = json.dumps(value) if isinstance(value, dict | list | bool) else value
                lines.append(f"  {name}: {printable(str(text))}")
        return "\n".join(lines)


def _statistics(values: list[int]) -> tuple[str, str, str, str, str]:
    ordered = sorted(values)
    median, high = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.95))
    return (
        f"{ordered[0]:,}",
        f"{median:,}",
        f"{fmean(ordered):,.1f}",
        f"{high:,}",
        f"{ordered[-1]:,}",
    )
