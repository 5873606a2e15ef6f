"""`inphase train --dry-run`: what a run would see and need, without loading a weight."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from inphase import _engine
from inphase.config.options import TrainOptions
from inphase.config.rl_options import ALGORITHMS, is_url
from inphase.config.schema import options_of
from inphase.data.dataset import MOST_ENCODED_AT_ONCE, Dataset, Example
from inphase.distributed.layouts import Layout
from inphase.files import read_json_object
from inphase.hf.source import ModelSource
from inphase.runs.metadata import as_stored
from inphase.runtime.messages import brief, count, printable, table

_SAMPLED_ROWS = 2_000
_GIB = 2**30


@dataclass(frozen=True)
class DryRun:
    options: TrainOptions
    source: ModelSource
    layout: Layout
    data: Dataset

    def report(self) -> str:
        examples = self.data.examples
        if len(examples) > MOST_ENCODED_AT_ONCE:
            examples = [examples[i * len(examples) // _SAMPLED_ROWS] for i in range(_SAMPLED_ROWS)]
        parts = self._example(examples[0]), self._lengths(examples), self._memory(examples)
        return "\n\n".join([*parts, self._precision(), self._settings()])

    @property
    def _imitates(self) -> bool:
        return self.options.algorithm == "sft"

    def _example(self, example: Example) -> str:
        row = example.row
        heading = f"{example.place}, {count(example.length, 'token')}; ⟦these⟧ are trained:"
        if self._imitates:
            runs = itertools.groupby(zip(row.tokens, row.loss_mask, strict=True), lambda t: t[1])
            texts = [(self._text([token for token, _ in run]), on) for on, run in runs]
            shown = "".join(f"⟦{text}⟧" if on else text for text, on in texts)
            return f"{heading}\n\n{shown.rstrip()}"
        reply = f"⟦a sampled reply of up to {count(row.max_new_tokens, 'token')}⟧"
        return f"{heading}\n\n{self._text(row.tokens)}{reply}\n\nLabel: {brief(example.label)}"

    def _text(self, tokens: list[int]) -> str:
        if self.source.tokenizer is None:
            return f" {' '.join(map(str, tokens))} "
        return printable(self.source.tokenizer.decode(tokens), but="\n\t")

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
        options, layout = self.options, self.layout
        lengths = [example.length + example.row.max_new_tokens for example in examples]
        sequences = min(options.batch_size, len(self.data.examples))
        if not self._imitates:
            sequences *= options.group_size
        step_tokens = math.ceil(sequences * fmean(lengths) / (layout.dp * layout.cp))
        # A sequence is never split between microbatches.
        longest = math.ceil(max(lengths) / layout.cp)
        microbatch_tokens = max(min(options.microbatch_tokens, step_tokens), longest)
        plan = _engine.plan_layout(
            str(self.source.folder),
            layout.for_engine(),
            dtype=options.dtype,
            moment_dtype=options.moment_dtype,
            lora_rank=self._lora_rank(),
            reference=not self._imitates and (options.kl_loss_coef or options.kl_coef) > 0,
            microbatch_rows=microbatch_tokens,
            microbatches=math.ceil(step_tokens / microbatch_tokens),
        )
        sizes = {
            "weights, gradients and AdamW's state": plan.state_bytes,
            "peak, with all activations kept": plan.peak_bytes,
            "peak, with every block recomputed": plan.least_peak_bytes,
        }
        lines = [
            f"Estimated GiB for each rank, in {options.dtype}, "
            f"with microbatches of {count(microbatch_tokens, 'token')}:",
            table([(name, f"{size / _GIB:.2f}") for name, size in sizes.items()]),
        ]
        if not self._imitates:
            lines.append("The sampler's caches take the memory that activations give back.")
        if options.algorithm != "sft" and ALGORITHMS[options.algorithm].has_critic:
            lines.append("The critic comes on top, with as much state again.")
        if not self._imitates and options.teacher and not is_url(options.teacher):
            lines.append("The teacher's weights come on top.")
        return "\n".join(lines)

    def _precision(self) -> str:
        options = self.options
        parts = [f"weights and activations in {options.dtype}"]
        if options.quantization != "none":
            parts.append(f"linear layers rounded to {options.quantization}")
        if not self._imitates:
            parts[-1] += ", for sampling and training alike"
        parts.append("master weights and gradients in float32")
        if options.optimizer == "adamw":
            parts.append(f"AdamW's moments in {options.moment_dtype}")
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

    def _lora_rank(self) -> int:
        if self.options.adapter is None:
            return self.options.lora_rank
        path = Path(self.options.adapter) / "adapter_config.json"
        rank = read_json_object(path).get("r")
        if not isinstance(rank, int) or not 0 < rank <= 4096:
            raise _engine.InputError(f'{path}: "r" must be from 1 to 4096, got {brief(rank)}')
        return rank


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
