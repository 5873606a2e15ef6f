"""Recipes: YAML files whose keys are the options of `inphase train`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.rl_options import is_url
from inphase.config.schema import Option, option, options_of, with_defaults
from inphase.files import read_text
from inphase.files.locations import under
from inphase.runtime.limits import MAX_NESTING, MAX_RECIPE_LENGTH, TOO_DEEP
from inphase.runtime.messages import suggestion

_OPTION_KEY = re.compile(r"^[\w-]+[ \xa0]*:[ \xa0]*", re.MULTILINE)


@dataclass(frozen=True)
class _DryRunOptions:
    """Checking."""

    dry_run: bool = option(
        "Show a rendered row with its trained tokens marked, its label's and an empty reply's "
        "rewards, the rows' lengths, the memory needed and the settings, and stop. "
        "It loads no weights, writes nothing, and needs no `--out`.",
        False,
    )
    gpus: int | None = option(
        "The ranks that a dry run plans for, outside `torchrun`.",
        None,
        at_least=1,
        at_most=2**16,
        shown_default="the least that the layout needs",
    )


@dataclass(frozen=True)
class TrainCommandOptions(TrainOptions, _DryRunOptions):
    """A run's options, and those of the command that no run remembers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus and not self.dry_run:
            raise InputError("--gpus is for --dry-run; a run gets its ranks from torchrun")


def train_options(recipe: str | None, given: Mapping[str, Any]) -> TrainCommandOptions:
    """A recipe's options, overridden by parsed flags or keywords."""
    values = {} if recipe is None else read_recipe(recipe)
    # Both say how long to train, so giving either overrides both.
    if "steps" in given or "epochs" in given:
        values.pop("steps", None)
        values.pop("epochs", None)
    if "data" in given or "data_sets" in given:  # and likewise what to train on
        values.pop("data", None)
        values.pop("data_sets", None)
    values |= given
    if values.get("data_sets"):
        values.setdefault("data", "")
    if values.get("dry_run"):
        values.setdefault("out", "")
    return with_defaults(TrainCommandOptions, values)


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML lets Python's own errors through for a scalar such as the date 2026-13-01."""
        try:
            return super().construct_object(node, deep)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            problem = f"this is no {node.tag.rpartition(':')[2]}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


# PyYAML's own rule wants a point and a signed exponent, and takes 1e-6 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_yaml_object(path: str) -> dict[str, Any]:
    """Any other YAML file of settings, under a recipe's limits."""
    with _parsed_yaml(path, "name") as (loader, root):
        return {str(key): value for key, value in loader.construct_document(root).items()}


def read_recipe(path: str) -> dict[str, Any]:
    known = options_of(TrainCommandOptions)
    lines: dict[str, int] = {}
    values: dict[str, Any] = {}
    with _parsed_yaml(path, "option") as (loader, root):
        for key, node in root.value:
            line = key.start_mark.line + 1
            name = str(key.value).strip().lstrip("-").replace("-", "_")
            if name not in known:
                hint = suggestion(name, known)
                raise InputError(f"{path}:{line}: unknown option {key.value}{hint}")
            if name in lines:
                raise InputError(f"{path}:{line}: {name} is already set on line {lines[name]}")
            lines[name] = line
            if node.tag == "tag:yaml.org,2002:null":
                continue
            # Scalars are parsed as flags are. YAML would read 1e-6 as text, and 010 as 8.
            is_scalar = isinstance(node, yaml.ScalarNode)
            raw = node.value if is_scalar else loader.construct_object(node, deep=True)
            value = known[name].parse(raw, f"{path}:{line}: {name}")
            values[name] = _beside_recipe(known[name], value, os.path.dirname(path))
    return values


@contextmanager
def _parsed_yaml(path: str, noun: str) -> Iterator[tuple[_Loader, yaml.MappingNode]]:
    """The file's root node. PyYAML's errors within the block are given the file and line."""
    text = read_text(path, MAX_RECIPE_LENGTH)
    # YAML takes a no-break space, as in text copied from a web page, for part of a word.
    text = _OPTION_KEY.sub(lambda found: found[0].replace("\xa0", " "), text)
    try:
        loader = _Loader(text)
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise InputError(f"{path} must be made of lines of the form `{noun}: value`")
        _check_expansion(path, root)
        yield loader, root
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"{path}: the YAML is {TOO_DEEP}") from None


def _check_expansion(path: str, root: yaml.Node) -> None:
    """With aliases, a few lines can stand for billions of values, or for themselves."""
    level = [root]
    length = 0
    for _ in range(MAX_NESTING + 1):
        below: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                below += [each for pair in node.value for each in pair]
            elif isinstance(node, yaml.SequenceNode):
                below += node.value
            length += len(node.value)
            if length > MAX_RECIPE_LENGTH:
                raise InputError(
                    f"{path}: with its aliases written out, the recipe is longer than the limit "
                    f"of {MAX_RECIPE_LENGTH:,} characters"
                )
        level = below
    if level:
        raise InputError(f"{path}: the YAML is {TOO_DEEP}")


def _beside_recipe(declared: Option, value: Any, folder: str) -> Any:
    """Inputs are looked for beside the recipe first. A run is written where the user is."""
    if declared.name in ("data_sets", "eval_sets"):
        return {name: _set_beside_recipe(settings, folder) for name, settings in value.items()}
    if declared.kind == "functions" and isinstance(value, dict):
        return {name: _term_beside_recipe(declared, each, folder) for name, each in value.items()}
    is_written = declared.name in ("out", "save_hf")
    names_a_file = declared.kind in ("path", "function", "functions") and isinstance(value, str)
    if not names_a_file or is_written or is_url(value):
        return value
    file = value if declared.kind == "path" else value.rpartition(":")[0]
    found = file and os.path.exists(os.path.join(folder, file))
    if not found and declared.name in ("data", "eval_data"):
        return under(folder, value) or value
    return os.path.join(folder, value) if found else value


def _term_beside_recipe(declared: Option, term: Any, folder: str) -> Any:
    if isinstance(term, dict) and isinstance(choice := term.get(declared.name), str):
        return term | {declared.name: _beside_recipe(declared, choice, folder)}
    return _beside_recipe(declared, term, folder) if isinstance(term, str) else term


def _set_beside_recipe(settings: Any, folder: str) -> Any:
    known = options_of(TrainOptions)
    if isinstance(settings, str):
        return _beside_recipe(known["data"], settings, folder)
    names = ("data", "reward", "environment", "agent", "generate_hook")
    for name in names if isinstance(settings, dict) else ():
        if isinstance(settings.get(name), str | dict):
            settings[name] = _beside_recipe(known[name], settings[name], folder)
    return settings
