"""`inphase bench`: the speed of the real training loop and sampler, on random ids."""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from inphase import _engine
from inphase._engine import InputError, OutOfMemory
from inphase.config.options import LayoutOptions, TrainOptions
from inphase.config.schema import flag, options_of, parse_values, with_defaults
from inphase.distributed.collectives import bus_bandwidths
from inphase.distributed.gpus import describe_links
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import alone, from_first_rank, join, process_groups, rank_count
from inphase.files import read_json_object
from inphase.hf.source import ModelSource
from inphase.planning.machine import as_planned, plan_here
from inphase.planning.memory import GIB
from inphase.planning.sampler_tp import settle_sampler_tp
from inphase.planning.step import Step, Workload
from inphase.runtime.messages import is_first_rank, say
from inphase.training.loop import run_steps
from inphase.training.preference_steps import PreferenceSteps

Figures = dict[str, float]

_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_value_heads",
)
_EXPERTS_OF_35B = {
    "model_type": "qwen3_5_moe_text",
    "tie_word_embeddings": False,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "head_dim": 128,
}
_UNTIED = {"tie_word_embeddings": False}
SHAPES = {
    "qwen3.5-0.8b": _QWEN3_5 | dict(zip(_SIZES, (24, 1024, 3584, 8, 2, 16), strict=True)),
    "qwen3.5-4b": _QWEN3_5 | dict(zip(_SIZES, (32, 2560, 9216, 16, 4, 32), strict=True)),
    "qwen3.5-9b": _QWEN3_5
    | dict(zip(_SIZES, (32, 4096, 12_288, 16, 4, 32), strict=True))
    | _UNTIED,
    # One period of Qwen3.5-35B-A3B, so that it trains on one card.
    "qwen3.5-35b-4-layers": _QWEN3_5
    | dict(zip(_SIZES, (4, 2048, 512, 16, 2, 32), strict=True))
    | _EXPERTS_OF_35B,
    "qwen3.5-35b-a3b": _QWEN3_5
    | dict(zip(_SIZES, (40, 2048, 512, 16, 2, 32), strict=True))
    | _EXPERTS_OF_35B,
    "qwen3-1.7b": _QWEN3 | dict(zip(_SIZES[:-1], (28, 2048, 6144, 16, 8), strict=True)),
    "qwen3-14b": _QWEN3 | dict(zip(_SIZES[:-1], (40, 5120, 17_408, 40, 8), strict=True)) | _UNTIED,
}

WARMUP_STEPS = 2
_BATCH_SIZES = {"train": 16, "decode": 256, "rl": 32, "dpo": 32}
_GROUP_SIZE = 8
_LARGEST = 2**24
_DECODE_STEPS = 128


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _LARGEST:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to {_LARGEST}, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("work", choices=_WORK, help="A step of SFT, of decoding, of GRPO or of DPO.")
    add("--model", default="qwen3.5-0.8b", help=f"A folder, a hub id, or {' or '.join(SHAPES)}.")
    add("--device", choices=("cpu", "cuda"), help="Default: cuda if usable.")
    sizes = "Rows (16), sequences (256), prompts or pairs (32). The default is for each rank."
    add("--batch-size", type=_positive, help=sizes)
    add(
        "--length",
        type=_positive,
        help="Of a row (4096), the context, the longest reply (1024) or a pair's replies (512).",
    )
    add("--prompt-length", type=_positive, help="For rl (256) and dpo (2048).")
    add("--optimizer", help="As in `inphase train`.")
    add("--microbatch-tokens", type=_positive, help="Default: as in `inphase train`.")
    add("--host-shares", help="As in `inphase train`.")
    add(
        "--warmup-steps",
        type=_positive,
        default=WARMUP_STEPS,
        help="Before those timed. Default: 2.",
    )
    add("--shortest", type=_positive, help="For rl: of a reply. Default: a sixteenth of --length.")
    add("--lora-rank", type=_positive, help="Not for decode. Default: train the whole model.")
    add("--exact", action="store_true", help="As in `inphase train`.")
    add("--quantization", help="As in `inphase train`.")
    add("--widen-weights", action="store_true", help="As in `inphase train`.")
    add(
        "--own-weights",
        action="store_true",
        help="Read the model's weights. Random ones are never in a quantised checkpoint's format.",
    )
    add("--no-share-prompts", action="store_true", help="For rl: as in `inphase train`.")
    add("--kl", action="store_true", help="For rl: keep a reference model and its KL term.")
    add("--steps", type=_positive, default=5, help="Timed steps, but for decode. Default: 5.")
    add("--message-mib", type=_positive, default=256, help="Of timed collectives. Default: 256.")
    add("--no-baseline", action="store_true", help="On several ranks: do not time one alone too.")
    for option in options_of(LayoutOptions).values():
        details: dict[str, Any] = {"metavar": option.placeholder}
        if option.kind == "switch":
            details = {"action": "store_true"}
        add(option.flag, help=option.help, **details)


def run(args: argparse.Namespace) -> None:
    """Print the figures as one line of JSON."""
    setting = {"work": args.work, "model": args.model}
    with _model_folder(args.model, args.own_weights) as folder:
        options, ranks = _options(folder, args), rank_count()
        _engine.check_device(options.device)
        layout = Layout.checked(options, ranks, Path(folder), options.exact)
        size = _engine.inspect_model(folder, random_weights=True).parameter_count
        batch = args.batch_size or _BATCH_SIZES[args.work] * ranks
        if args.work == "decode" and batch < layout.dp * layout.cp:
            raise InputError(f"--batch-size {batch} leaves a replica without a sequence")
        if args.work in ("rl", "decode"):
            kl_loss_coef = 0.01 if args.kl else 0.0
            planned = _options(folder, args, kl_loss_coef=kl_loss_coef)
            layout = settle_sampler_tp(layout, planned, Path(folder), trains=args.work == "rl")
        with_muon = options.optimizer == "muon"
        with join(layout, options.device, options.collective_timeout, size, with_muon) as mesh:
            figures = _WORK[args.work](_Bench(folder, args, batch, layout, mesh))
            setting["device"] = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
            if ranks > 1:
                setting["ranks"] = describe_links(mesh, options.device)
                setting["layout"] = f"DP {layout.dp} with {layout.flags}"
                groups = process_groups(layout, options.device, options.collective_timeout)
                rates = bus_bandwidths(groups, options.device, args.message_mib * 2**20)
                figures |= {f"bus_gb_per_s/{name}": rate / 1e9 for name, rate in rates.items()}
            if ranks > 1 and not args.no_baseline:
                one = _Bench(folder, args, max(batch // ranks, 1), Layout(), _engine.Mesh())
                figures |= from_first_rank(mesh, lambda: _scaling(one, args.work, figures, ranks))
    if is_first_rank():
        print(json.dumps(setting | {name: float(f"{x:.4g}") for name, x in figures.items()}))


def _scaling(one: "_Bench", work: str, figures: Figures, ranks: int) -> Figures:
    """Times one rank alone on its share of the batch. A scaling of 1 means that nothing is lost."""
    try:
        with alone():
            rate = _WORK[work](one)["tokens_per_s"]
    except (OutOfMemory, InputError) as error:
        say(f"one rank cannot do this alone, so there is no figure of scaling ({error})")
        return {}
    return {"one_rank_tokens_per_s": rate, "scaling": figures["tokens_per_s"] / (ranks * rate)}


def _options(folder: str, args: argparse.Namespace, **values: Any) -> TrainOptions:
    names = ["device", "microbatch_tokens", "lora_rank", "exact", "quantization", "optimizer"]
    names += ["widen_weights", "host_shares"]
    flags = {name: x for name in [*names, *options_of(LayoutOptions)] if (x := getattr(args, name))}
    given = parse_values(TrainOptions, flags, spell=flag)
    fixed: dict[str, Any] = {"model": folder, "data": "", "out": "", "reward": ""}
    fixed["random_weights"] = not args.own_weights
    return with_defaults(TrainOptions, fixed | values | given)


@contextmanager
def _model_folder(model: str, own_weights: bool) -> Iterator[str]:
    if model not in SHAPES:
        source = ModelSource(model, random_weights=not own_weights)
        source.fetch_weights()
        config = read_json_object(source.folder / "config.json")
        if not own_weights and "quantization_config" in config | (config.get("text_config") or {}):
            say(f"{model} is quantised, and random weights are not; --own-weights times its own")
        yield str(source.folder)
        return
    if own_weights:
        raise InputError(f"--own-weights needs a folder or a hub id, and {model} is only a shape")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPES[model]))
        yield folder


class Hooks:
    """Serves the same rows at every step, with a reward that varies within each group."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows
        self.preference_step: Callable[[], Figures] | None = None
        self._verdicts: list[_engine.Verdict] = []
        self.steps: list[Figures] = []

    def rows(self, indices: list[int]) -> list[Any]:
        return [self._rows[index] for index in indices]

    def submit(self, group: _engine.Group) -> None:
        grades = [_engine.Grade(sample.reply.tokens[0] % 2) for sample in group.samples]
        self._verdicts.append(_engine.Verdict(group.id, grades))

    def verdicts(self, awaited: list[int]) -> list[_engine.Verdict]:
        ready, self._verdicts = self._verdicts, []
        return ready

    def after_step(self, step: int, metrics: Figures) -> None:
        self.steps.append(metrics)

    def should_stop(self) -> bool:
        return False


def time_decode_step(
    model: _engine.Model, vocab_size: int, batch: int, context: int, is_split: bool = False
) -> float:
    """In seconds. Sequences share nothing, and their context averages `context` while timed."""
    lead = 16 if is_split else 8
    prompt_length = context - lead - _DECODE_STEPS // 2
    if prompt_length < 1:
        raise InputError(f"--length must be above {context - prompt_length} for decode")
    steps, draw = lead + _DECODE_STEPS + 1, random.Random(0).choices
    rows = [_engine.Row(draw(range(vocab_size), k=prompt_length), (), steps) for _ in range(batch)]

    # The sampler asks whether to stop at each step, in pace with the device. Under TP or PP it
    # asks at every 16th.
    times: list[float] = []

    def note_time() -> bool:
        times.append(time.perf_counter())
        return False

    model.generate(rows, _engine.SamplingOptions(max_sequences=batch), note_time)
    if model.sampler_stats()["decode_steps"] != steps:
        raise InputError(f"{batch} sequences do not fit in memory at once; lower --batch-size")
    stride = round((lead + _DECODE_STEPS) / (len(times) - 1))
    first, last = (times[step // stride] for step in (lead, lead + _DECODE_STEPS))
    return (last - first) / _DECODE_STEPS


class _Bench:
    def __init__(
        self, folder: str, args: argparse.Namespace, batch: int, layout: Layout, mesh: _engine.Mesh
    ) -> None:
        self._batch = batch
        self._layout = layout
        self._mesh = mesh
        self._folder = folder
        self._args = args
        self._random = random.Random(0)
        self._vocabulary = range(_engine.inspect_model(folder, random_weights=True).vocab_size)

    def train(self) -> Figures:
        rows, length = self._batch, self._args.length or 4096
        # A row's last token is only a target, so `length` tokens go through the model.
        medians = self._steps(
            [self._row(length + 1) for _ in range(rows)],
            Workload(rows, length, length),
            algorithm="sft",
        )
        return {"tokens_per_s": rows * length / medians["step_time"], **medians}

    def rl(self) -> Figures:
        """The groups' reply lengths are spread evenly from the shortest to the longest."""
        args = self._args
        prompts, longest = self._batch, args.length or 1024
        shortest = args.shortest or max(longest // 16, 1)
        if shortest > longest:
            raise InputError(f"--shortest {shortest} is above --length {longest}")
        gap = (longest - shortest) / max(prompts - 1, 1)
        rows = [
            self._row(args.prompt_length or 256, round(shortest + n * gap)) for n in range(prompts)
        ]
        kl_loss_coef = 0.01 if args.kl else 0.0
        shares = not args.no_share_prompts
        prompt, reply = len(rows[0].tokens), statistics.fmean(row.max_new_tokens for row in rows)
        work = Workload(prompts, prompt, prompt + longest, _GROUP_SIZE, reply, longest)
        medians = self._steps(rows, work, kl_loss_coef=kl_loss_coef, share_prompts=shares)
        sampled = _GROUP_SIZE * sum(row.max_new_tokens for row in rows)
        return {"tokens_per_s": sampled / medians["step_time"], **medians}

    def dpo(self) -> Figures:
        """A step's time includes the reference's pass. A pair's prompt counts for both replies."""
        prompt, reply = self._args.prompt_length or 2048, self._args.length or 512
        mask = [0] * prompt + [1] * reply

        def pair(start: list[int]) -> _engine.Preference:
            replies = (self._row(reply).tokens for _ in range(2))
            return _engine.Preference([_engine.Row(start + each, mask) for each in replies])

        pairs = [pair(self._row(prompt).tokens) for _ in range(self._batch)]
        packed = prompt + 2 * reply
        medians = self._steps(pairs, Workload(len(pairs), packed, packed), algorithm="dpo")
        return {"tokens_per_s": 2 * len(pairs) * len(mask) / medians["step_time"], **medians}

    def decode(self) -> Figures:
        options = _options(self._folder, self._args)
        tuning = _engine.Tuning(quantization=options.quantization, widens=options.widen_weights)
        seed = 0 if options.random_weights else None
        model = _engine.Model(
            self._folder, options.device, options.dtype, seed, options.exact, "", tuning, self._mesh
        )
        is_split = options.tp * options.pp > 1 or options.fsdp
        context = self._args.length or 1024
        step_time = time_decode_step(model, len(self._vocabulary), self._batch, context, is_split)
        return {"tokens_per_s": self._batch / step_time, "step_ms": 1000 * step_time}

    def _row(self, length: int, max_new_tokens: int = 0) -> _engine.Row:
        return _engine.Row(self._random.choices(self._vocabulary, k=length), (), max_new_tokens)

    def _steps(self, rows: list[Any], work: Workload, **values: Any) -> Figures:
        """The medians of the `perf/` metrics over the timed steps."""
        options = _options(self._folder, self._args, batch_size=len(rows), **values)
        plan = plan_here(Step(options, Path(self._folder), None, self._layout, work))
        options = as_planned(options, plan)
        sampling = _engine.SamplingOptions(group_size=_GROUP_SIZE, speculate=options.speculate)
        steps = self._args.warmup_steps + self._args.steps
        hooks = Hooks(rows)
        run = _engine.Run(
            self._folder, "", options, sampling, steps, len(rows), "", mesh=self._mesh
        )
        if options.algorithm == "dpo":
            hooks.preference_step = PreferenceSteps(run, hooks.rows, hooks.should_stop).step
        run_steps(run, hooks)
        timed = hooks.steps[self._args.warmup_steps :]
        names = [name for name in timed[0] if name.startswith("perf/")]
        medians = {n.removeprefix("perf/"): statistics.median(s[n] for s in timed) for n in names}
        if options.device == "cuda":
            medians["planned_peak_gib"] = plan.memory.expected_peak / GIB
            medians["planned_step_time"] = plan.seconds.total
        return medians


_WORK: dict[str, Callable[[_Bench], Figures]] = {
    "train": _Bench.train,
    "decode": _Bench.decode,
    "rl": _Bench.rl,
    "dpo": _Bench.dpo,
}
