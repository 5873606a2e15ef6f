"""The `inphase` command: flags from the options' declarations, and one line for an error."""

import argparse
import itertools
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from inphase._engine import Diverged, InputError, OutOfMemory, RanksLost, SharedFailure
from inphase.cli import commands, demo, doctor
from inphase.cli.planning import plan
from inphase.cli.verification import Mismatch, verify
from inphase.config.options import (
    DemoOptions,
    DoctorOptions,
    EvalCommandOptions,
    ExportOptions,
    GenerateOptions,
    ReportOptions,
    VerifyOptions,
)
from inphase.config.plan_options import PlanOptions, plan_options
from inphase.config.recipe import TrainCommandOptions, train_options
from inphase.config.schema import REQUIRED, Option, flag, options_of, parse_values, with_defaults
from inphase.config.serve_options import ServeOptions
from inphase.distributed.ranks import say_once_per_host
from inphase.runs.report import report
from inphase.runtime import startup
from inphase.runtime.messages import brief, say, suggestion
from inphase.slime.command_line import CommandLine, split_flags
from inphase.slime.translation import translate
from inphase.training.job import run_job

_RECIPE = {
    "recipe": {"nargs": "?", "metavar": "RECIPE.yaml", "help": "Options; flags override it."}
}
_MAY_ADD_UP = ("function", "functions", "integers", "names", "texts", "mapping")
_SEVERAL_SETS = {
    "data": "to read several files, give their folder or a glob such as 'sets/*.jsonl'"
    ", or mix them by --data-sets",
    "eval_data": "--eval-sets takes several sets",
}


@dataclass(frozen=True)
class Command:
    summary: str
    options: type
    run: Callable[..., object]  # takes an instance of `options`, and each positional by its name
    positionals: dict[str, dict[str, Any]] = field(default_factory=dict)
    with_recipe: Callable[[str | None, dict[str, Any]], object] | None = None  # makes the options
    optional: tuple[str, ...] = ()  # options that another command requires


COMMANDS = {
    "train": Command(
        "Train a model, or resume a run.",
        TrainCommandOptions,
        run_job,
        _RECIPE,
        train_options,
    ),
    "eval": Command(
        "Print a model's reward or loss on a data set.", EvalCommandOptions, commands.evaluate
    ),
    "generate": Command("Print a model's replies.", GenerateOptions, commands.generate),
    "serve": Command("Answer SGLang's and OpenAI's requests.", ServeOptions, commands.serve),
    "export": Command(
        "Turn a run or one of its checkpoints into a Hugging Face folder.",
        ExportOptions,
        commands.export,
        {"run": {"metavar": "RUN|CHECKPOINT", "help": "Of a run, the latest checkpoint is taken."}},
    ),
    "report": Command(
        "Write one web page of runs' plots and replies.",
        ReportOptions,
        report,
        {"runs": {"nargs": "+", "metavar": "RUN", "help": "One run's folder, or several."}},
    ),
    "verify": Command(
        "Check that a parallel layout trains and samples as one device does.", VerifyOptions, verify
    ),
    "plan": Command(
        "Predict a run's memory, traffic and time under the layouts that fit.",
        PlanOptions,
        plan,
        _RECIPE,
        plan_options,
        optional=("data", "out"),
    ),
    "demo": Command("Train a tiny model by SFT and GRPO, with no download.", DemoOptions, demo.run),
    "doctor": Command(
        "Print versions, devices and the kernels that will run.", DoctorOptions, doctor.run
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        startup.raise_on_ctrl_c()
        _dispatch(sys.argv[1:] if argv is None else list(argv))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python must not flush to it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except SharedFailure as error:
        say_once_per_host(f"inphase: error: {error}")
        return 2
    except (InputError, Diverged, OutOfMemory, RanksLost, Mismatch, OSError) as error:
        say(f"inphase: error: {error}", on_any_rank=True)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def flags(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]

    def parse_strictly(self, argv: list[str]) -> argparse.Namespace:
        """Name an unknown flag first: its value would otherwise be taken for a positional."""
        known = self.flags()
        for word in itertools.takewhile(lambda word: word != "--", argv):
            name = word.partition("=")[0]
            if name.startswith("--") and " " not in name and name not in known:
                raise InputError(f"unknown option {name}{suggestion(name, known)}")
        return self.parse_args(argv)


class _Repeatable(argparse.Action):
    """A later value overrides, as scripts expect, unless it may be meant to add to the earlier one.

    argparse would drop the earlier value silently. `const` is the flag's Option.
    """

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: Any = None) -> None:
        option, earlier = self.const, getattr(namespace, self.dest)
        setattr(namespace, self.dest, value)
        if earlier in (None, value):
            return
        twice = f"{option.flag} is given twice"
        # Only these values are quoted: others may be keys, or URLs that hold one.
        if remedy := _SEVERAL_SETS.get(option.name):
            raise InputError(f"{twice}, as {brief(earlier)} and as {brief(value)}; {remedy}")
        if option.kind in _MAY_ADD_UP or option.name == "prompt":
            raise InputError(f"{twice}; give it once")
        say(f"{twice}, and the last value counts")


def _dispatch(argv: list[str]) -> None:
    top = _Parser(prog="inphase", description="Post-train language models with RL and SFT.")
    subparsers = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summaries = {name: command.summary for name, command in COMMANDS.items()}
    summaries["bench"] = "Measure the speed of training and sampling."
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in summaries.items()
    }
    if not argv or argv[0] in ("-h", "--help"):
        top.print_help()
        return
    name, *rest = argv
    if name not in parsers:
        choices = f"; the commands are {', '.join(parsers)}"
        raise InputError(f"unknown command {name}{suggestion(name, parsers) or choices}")
    parser = parsers[name]
    if name == "bench":
        from inphase.cli import bench

        bench.add_arguments(parser)
        bench.run(parser.parse_strictly(rest))
        return
    command = COMMANDS[name]
    _add_arguments(parser, command)
    line = split_flags(rest, parser.flags()) if name == "train" else CommandLine(rest=rest)
    values = vars(parser.parse_strictly(line.rest))
    positionals = {key: values.pop(key) for key in command.positionals}
    if line.given or line.refusals:
        parsed = translate(line, values, has_recipe=positionals["recipe"] is not None)
    else:
        parsed = parse_values(command.options, values, spell=flag)
    if command.with_recipe:
        command.run(command.with_recipe(positionals["recipe"], parsed))
    else:
        command.run(with_defaults(command.options, parsed), **positionals)


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    words = [parser.prog]
    for name, details in command.positionals.items():
        parser.add_argument(name, **details)
        forms = {"?": "[{}]", "+": "{}...", None: "{}"}
        words.append(forms[details.get("nargs")].format(details["metavar"]))
    options = [
        replace(option, default=None) if name in command.optional else option
        for name, option in options_of(command.options).items()
    ]
    words += [f"{o.flag} {o.placeholder}" for o in options if o.default is REQUIRED]
    parser.usage = " ".join([*words, "[options]"])
    for title, members in itertools.groupby(options, lambda option: option.group):
        group = parser.add_argument_group(title)
        for option in members:
            group.add_argument(option.flag, **_flag_details(option))


def _flag_details(option: Option) -> dict[str, Any]:
    default = "required" if option.default is REQUIRED else f"default: {option.default_text}"
    text = f"{option.help} ({default})".replace("%", "%%")
    if option.kind == "switch":
        return {"action": argparse.BooleanOptionalAction, "help": text}
    return {"action": _Repeatable, "const": option, "metavar": option.placeholder, "help": text}
