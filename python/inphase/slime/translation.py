"""From a command line of slime's flags to our options."""

import json
import os
from typing import Any

from inphase.config.recipe import read_yaml_object
from inphase.config.schema import flag
from inphase.runtime.messages import say
from inphase.runtime.redaction import without_paths
from inphase.slime import corrections, eval_sets, freezing, layout, rewards, steps, weights
from inphase.slime.command_line import CommandLine, number_or_text
from inphase.slime.flags import FLAGS, SHARED_OPTIONS, rule_of
from inphase.slime.rules import Lacking, Renamed, Sets, Unneeded, Unrecorded, Variable
from inphase.slime.settings import Settings

# Their defaults, where ours differ. They hold on a command line that has --hf-checkpoint.
_DEFAULTS = {
    "apply_chat_template": False,
    "add_bos": False,
    "shuffle": False,
    "group_size": 1,
    "whiten_advantages": False,
    "loss_mean": "sequence",
    "lr": 1e-6,
    "lr_schedule": "linear",
    "seed": 42,
    "save_every": 0,
    "keep_checkpoints": 0,
}
# Each may read what those before it have found.
_STEPS = (
    weights.find_model,
    weights.find_lora,
    steps.find_switched,
    freezing.find_freezing,
    steps.find_images,
    steps.find_batches,
    steps.find_rollout_function,
    steps.find_schedule,
    steps.find_momentum,
    steps.find_sampling,
    steps.find_losses,
    rewards.find_reward,
    rewards.find_teacher,
    corrections.find_correction,
    layout.find_layout,
    layout.find_precision,
    eval_sets.find_eval_sets,
)


def translate(line: CommandLine, own: dict[str, Any], has_recipe: bool) -> dict[str, Any]:
    """`own` are our flags on the same line, as text. Returns all options, parsed.

    It raises one InputError that lists everything that it refuses.
    """
    s = Settings(line)
    s.defaults = dict(_DEFAULTS) if s.is_script and not has_recipe else {}
    with s.gathering():
        own = own | _override_from_config(s)
    for name, value in own.items():
        with s.gathering():
            if value is not None:
                s.set(name, value, flag(name))
    for name, words in s.given.items():
        with s.gathering():
            _apply(s, name, words)
    for step in _STEPS:
        with s.gathering():
            step(s)
    s.raise_refusals()

    if s.defaults:
        s.defaults["eval_temperature"] = s.value("temperature")
    for name in s.given:
        if isinstance(rule := rule_of(name), Variable):
            os.environ[rule.name] = s.word(name)
    _tell(s)
    return s.defaults | s.values | {"hook_args": _hook_args(s)}


def _override_from_config(s: Settings) -> dict[str, Any]:
    """As in slime, a key that is a flag's name replaces the flag. Returns those spelt as ours."""
    if path := s.word("custom-config-path"):
        s.config = read_yaml_object(path)
    for key, value in s.config.items():
        name = key.replace("_", "-")
        if f"disable-{name}" in FLAGS:
            name, value = f"disable-{name}", not value
        if name not in FLAGS:
            continue
        if value is None or value is False:
            s.given.pop(name, None)
            continue
        parts = [] if value is True else value if isinstance(value, list) else [value]
        s.given[name] = [
            json.dumps(x, default=str) if isinstance(x, dict) else str(x) for x in parts
        ]
    return {key: value for key, value in s.config.items() if key in SHARED_OPTIONS}


def _apply(s: Settings, name: str, words: list[str]) -> None:
    match rule_of(name):
        case Renamed(option):
            s.set(option, " ".join(words), f"--{name}")
        case Sets(option, value):
            s.set(option, value, f"--{name}")
        case Lacking(advice, harmless):
            if len(words) != 1 or number_or_text(words[0]) not in map(number_or_text, harmless):
                s.lacks(without_paths(" ".join([name, *words])), advice)
        case Unneeded():
            s.unneeded.append(name)


def _tell(s: Settings) -> None:
    unrecorded = [name for name in s.given if isinstance(rule_of(name), Unrecorded)]
    lists = {
        "not needed here": s.unneeded,
        "not recorded, beyond the run's own metrics and replies": unrecorded,
    }
    for heading, names in lists.items():
        if names:
            say(f"{heading}: {', '.join(f'--{name}' for name in names)}")
    for remark in s.remarks:
        say(remark)


def _hook_args(s: Settings) -> dict[str, Any]:
    """Hooks may read any flag. Those that have an option of ours reach them through it."""
    args: dict[str, Any] = {}
    for name, words in s.given.items():
        if not isinstance(FLAGS.get(name), Renamed | Variable):
            values = [number_or_text(word) for word in words]
            args[name.replace("-", "_")] = values if words[1:] else (*values, True)[0]
    return args | s.config | (s.values.get("hook_args") or {})
