"""From a command line of slime's flags to our options."""

import itertools
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from inphase._engine import InputError
from inphase.config.recipe import TrainCommandOptions, read_yaml_object
from inphase.config.schema import flag, options_of
from inphase.hf.source import MARKER, ModelSource
from inphase.rewards.graders import from_rm_type
from inphase.runtime.messages import say
from inphase.slime.eval_sets import eval_sets_of
from inphase.slime.flags import (
    FLAGS,
    UNNEEDED_PREFIXES,
    Combined,
    Describes,
    Lacking,
    Renamed,
    Rule,
    Sets,
    Unneeded,
    Variable,
)
from inphase.slime.model_check import check_model_flags

Given = dict[str, list[str]]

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
_SPELLINGS = {
    ("algorithm", "reinforce_plus_plus"): "reinforce++",
    ("algorithm", "reinforce_plus_plus_baseline"): "reinforce++-baseline",
    ("optimizer", "adam"): "adamw",
    ("top_k", "-1"): "0",
}
# Our options that slime reads only beside a switch, and their value if only that is given.
_SWITCHED = {
    "use-kl-loss": ("kl_loss_coef", 0.0),
    "use-opsm": ("opsm_delta", 1e-4),
    "enable-mtp-training": ("mtp_loss_coef", 0.2),
    "use-wandb": ("wandb_project", "inphase"),
}
_STOCK_DISTILLATION = "on_policy_distillation."


def split_flags(argv: list[str], ours: Collection[str]) -> tuple[Given, list[str]]:
    """slime's flags with their values, and the rest of the command line."""
    given: Given = {}
    rest: list[str] = []
    words = list(argv)
    while words:
        word = words.pop(0)
        spelling, has_value, value = word.partition("=")
        rule = _rule_of(spelling[2:]) if word.startswith("--") and spelling not in ours else None
        if rule is None:
            rest.append(word)
            continue
        following = list(itertools.takewhile(lambda each: not each.startswith("--"), words))
        count = _word_count(rule)
        values = [value] if has_value else following[:count]
        if count is not None and len(values) != count:
            raise InputError(f"{spelling} takes {'one value' if count else 'no value'}")
        del words[: 0 if has_value else len(values)]
        if given.get(spelling[2:], values) != values:
            if spelling.endswith("prompt-data"):
                raise InputError(f"{spelling} is given twice, and the first would be left out")
            say(f"{spelling} is given twice, and as in slime the last counts")
        given[spelling[2:]] = values
    return given, rest


def translate(given: Given, own: dict[str, Any], has_recipe: bool) -> dict[str, Any]:
    """`own` are our flags on the same line, as text. Returns all options, parsed."""
    return _Translation(given, own, uses_defaults=not has_recipe).options()


def _rule_of(name: str) -> Rule | None:
    return FLAGS.get(name) or (Unneeded() if name.startswith(UNNEEDED_PREFIXES) else None)


def _word_count(rule: Rule) -> int | None:
    if isinstance(rule, Combined):
        return rule.words
    if isinstance(rule, Renamed):
        return None if rule.option == "stop_token_ids" else 1
    if isinstance(rule, Variable):
        return 1
    return 0 if isinstance(rule, Sets) else None


class _Translation:
    def __init__(self, given: Given, own: dict[str, Any], uses_defaults: bool) -> None:
        self._given = given
        self._is_script = "hf-checkpoint" in given
        self._defaults = dict(_DEFAULTS) if self._is_script and uses_defaults else {}
        self._known = options_of(TrainCommandOptions)
        self._values: dict[str, Any] = {}
        self._set_by: dict[str, str] = {}
        self._unneeded: list[str] = []
        for name, value in own.items():
            if value is not None:
                self._set(name, value, flag(name))
        path = self._word("custom-config-path")
        self._config = read_yaml_object(path) if path else {}

    def options(self) -> dict[str, Any]:
        for name, words in self._given.items():
            self._apply(name, words)
        self._find_model()
        self._find_switched()
        self._find_batches()
        self._find_reward()
        self._find_loss()
        self._find_correction()
        self._find_layout_and_precision()
        if sets := eval_sets_of(self._given):
            self._set("eval_sets", sets, "--eval-prompt-data")
        elif self._values.pop("eval_every", None):
            self._unneeded.append("eval-interval")
        if self._defaults:
            self._defaults["eval_temperature"] = self._value("temperature")
        self._values["hook_args"] = self._hook_args()
        if self._unneeded:
            say(f"not needed here: {', '.join(f'--{name}' for name in self._unneeded)}")
        return self._defaults | self._values

    def _word(self, name: str, default: str = "") -> str:
        return self._given.get(name, [default])[0]

    def _value(self, option: str) -> Any:
        return (self._defaults | self._values).get(option, self._known[option].default)

    def _parse(self, like: str, name: str) -> Any:
        return self._known[like].parse(self._word(name), f"--{name}")

    def _set(self, option: str, value: Any, by: str) -> None:
        value = _SPELLINGS.get((option, value), value) if isinstance(value, str) else value
        value = self._known[option].parse(value, by)
        if self._values.get(option, value) != value:
            raise InputError(f"{by} contradicts {self._set_by[option]}")
        self._values[option], self._set_by[option] = value, by

    def _apply(self, name: str, words: list[str]) -> None:
        match _rule_of(name):
            case Renamed(option):
                self._set(option, " ".join(words), f"--{name}")
            case Sets(option, value):
                self._set(option, value, f"--{name}")
            case Variable(variable):
                os.environ[variable] = words[0]
            case Lacking(advice, harmless):
                if not (
                    len(words) == 1 and _number_or_text(words[0]) in map(_number_or_text, harmless)
                ):
                    _refuse(" ".join([name, *words]), advice)
            case Unneeded():
                self._unneeded.append(name)

    def _find_model(self) -> None:
        """slime starts from --load, or else from --ref-load, which is also its reference."""
        if "load" in self._given:
            self._values.setdefault("out", self._parse("out", "load"))
        start = Path(self._word("ref-load"))
        if "ref-load" in self._given and (start / "config.json").exists():
            self._values["model"] = str(start)
        elif "ref-load" in self._given:
            self._unneeded.append("ref-load")
        if "load" in self._given:
            self._check_load(Path(self._word("load")), start)
        is_described = any(isinstance(FLAGS.get(name), Describes) for name in self._given)
        if "model" in self._values and (is_described or self._defaults):
            source = ModelSource(self._values["model"], random_weights=True)
            if unchecked := check_model_flags(self._given, source.folder):
                names = ", ".join(f"--{name}" for name in unchecked)
                say(f"not checked, as config.json has no such entry, and without effect: {names}")
            if self._defaults:
                self._defaults["max_new_tokens"] = source.info.max_positions
        elif is_described:
            raise InputError("the flags that describe a model need --hf-checkpoint to check them")

    def _check_load(self, load: Path, start: Path) -> None:
        def is_at(other: Any) -> bool:
            return load.resolve() == Path(other).resolve()

        holds_weights = any(
            (load / name).exists()
            for name in (MARKER, "config.json", "latest_checkpointed_iteration.txt")
        )
        if is_at(self._values["out"]):
            return
        if holds_weights and not is_at(start) and not is_at(self._values.get("model", "")):
            _refuse(
                f"load {load}",
                "a run resumes from its own --save; to start from other weights, "
                "pass them as a Hugging Face folder to --hf-checkpoint",
            )
        self._unneeded.append("load")

    def _find_switched(self) -> None:
        for switch, (option, value) in _SWITCHED.items():
            if switch in self._given:
                self._values.setdefault(option, value)
            elif self._is_script and self._values.pop(option, None):
                say(f"{flag(option)} has no effect without --{switch}, as in slime")
        if "rollout-seed" in self._given:
            self._values.setdefault("seed", self._parse("seed", "rollout-seed"))

    def _find_batches(self) -> None:
        if "global-batch-size" in self._given:
            size = self._parse("batch_size", "global-batch-size")
            replies = self._value("batch_size") * self._value("group_size")
            if replies % size:
                raise InputError(
                    f"--global-batch-size {size} does not divide the {replies} samples"
                )
            self._set("updates_per_step", replies // size, "--global-batch-size")
        if "lr-warmup-iters" in self._given:  # they count updates
            updates = self._parse("warmup_steps", "lr-warmup-iters")
            steps = math.ceil(updates / self._value("updates_per_step"))
            self._set("warmup_steps", steps, "--lr-warmup-iters")

    def _find_reward(self) -> None:
        function, rm_type = self._word("custom-rm-path"), self._word("rm-type")
        post_process = self._word("custom-reward-post-process-path")
        if _STOCK_DISTILLATION in function and _STOCK_DISTILLATION in post_process:
            self._set("teacher", self._url(), "--rm-url")
            self._values["algorithm"] = "distill"
            return
        if "use-opd" in self._given:
            if not (teacher := self._word("opd-teacher-load")):
                _refuse("use-opd", "pass the teacher's folder or its /generate URL to --teacher")
            self._set("teacher", teacher, "--opd-teacher-load")
        if post_process:
            self._set("post_process_hook", post_process, "--custom-reward-post-process-path")
        if function:
            self._set("reward", function, "--custom-rm-path")
        elif rm_type == "remote_rm":
            self._set("reward", self._url(), "--rm-url")
        elif rm_type in ("ifbench", "random"):
            _refuse(f"rm-type {rm_type}", "pass it as a function to --custom-rm-path")
        elif rm_type:
            self._set("reward", from_rm_type(rm_type), "--rm-type")

    def _url(self) -> str:
        if not self._word("rm-url").startswith(("http://", "https://")):
            raise InputError("this reward needs --rm-url, with the server's URL")
        return self._word("rm-url")

    def _find_loss(self) -> None:
        rollout = self._word("rollout-function-path")
        loss = self._word("loss-type", "policy_loss")
        is_sft = rollout.endswith(".rollout.sft_rollout.generate_rollout")
        if rollout and not is_sft and not rollout.endswith(".sglang_rollout.generate_rollout"):
            _refuse(f"rollout-function-path {rollout}", "use --custom-generate-function-path")
        if loss == "custom_loss" and not is_sft:
            hook = self._word("custom-loss-function-path")
            self._set("loss_hook", hook, "--custom-loss-function-path")
        elif loss != ("sft_loss" if is_sft else "policy_loss"):
            _refuse(f"loss-type {loss}", "slime's SFT needs its sft_rollout and sft_loss together")
        if is_sft:
            if self._values.pop("updates_per_step", 1) > 1:
                _refuse("global-batch-size", "for SFT, make it equal --rollout-batch-size")
            self._values["algorithm"] = "sft"
            self._defaults = self._defaults and self._defaults | {"group_size": 8}

    def _find_correction(self) -> None:
        function = self._word("custom-tis-function-path", "vanilla_tis_function")
        if "use-tis" not in self._given and not self._config.get("use_tis"):
            return
        name = function.rpartition(".")[2]
        if name.startswith("compute_mis_weights"):
            found = _mis_options(self._config)
        elif name in ("vanilla_tis_function", "icepop_function"):
            found = {
                "correction": "mask" if name == "icepop_function" else "clip",
                "correction_low": self._word("tis-clip-low", "0"),
                "correction_high": self._word("tis-clip", "2"),
            }
        else:
            _refuse(f"custom-tis-function-path {function}", "see --correction and --loss-hook")
        for option, value in found.items():
            self._set(option, value, f"the correction's {flag(option)}")

    def _find_layout_and_precision(self) -> None:
        if "sequence-parallel" in self._given and self._value("tp") > 1:
            self._set("sp", True, "--sequence-parallel")
        if "fp8-format" in self._given:
            recipe = self._word("fp8-recipe", "delayed")
            if self._word("fp8-format") != "e4m3" or recipe not in ("blockwise", "mxfp8"):
                _refuse(f"fp8-recipe {recipe}", "FP8 is e4m3, with the recipe blockwise or mxfp8")
            self._set("quantization", "fp8" if recipe == "blockwise" else recipe, "--fp8-recipe")
        if os.environ.get("OPEN_TRAINING_INT4_FAKE_QAT_FLAG") == "1":
            by = "OPEN_TRAINING_INT4_GROUP_SIZE"
            self._set("quantization", "int4-experts", "OPEN_TRAINING_INT4_FAKE_QAT_FLAG")
            self._set("int4_group_size", os.environ.get(by, "128"), by)

    def _hook_args(self) -> dict[str, Any]:
        """Hooks may read any flag. Those that have an option of ours reach them through it."""
        args: dict[str, Any] = {}
        for name, words in self._given.items():
            if not isinstance(FLAGS.get(name), Renamed | Variable):
                values = [_number_or_text(word) for word in words]
                args[name.replace("-", "_")] = values if words[1:] else (*values, True)[0]
        return args | self._config | (self._values.get("hook_args") or {})


def _mis_options(config: dict[str, Any]) -> dict[str, Any]:
    """From the settings of slime's example for masked importance sampling."""
    if stale := [key for key in config if key.startswith("mis_")]:
        raise InputError(f"--custom-config-path has {stale[0]}; slime now spells it tis_ or rs_")
    mode, high = config.get("tis_mode", "truncate"), config.get("tis_upper_bound") or 2.0
    low = config.get("tis_lower_bound")
    low = 1 / float(high) if low is None else low
    found = {
        "correction": "clip" if mode == "truncate" else mode,
        "correction_level": config.get("tis_level", "token"),
        "correction_low": 0 if mode == "truncate" else low,
        "correction_high": high,
        "correction_normalize": config.get("tis_batch_normalize", False),
    }
    if config.get("use_rs"):
        bounds = config.get("rs_lower_bound"), config.get("rs_upper_bound")
        found |= {
            "reject": config.get("rs_level", "token"),
            "reject_low": low if bounds[0] is None else bounds[0],
            "reject_high": bounds[1] or high,
            "veto_below": config.get("rs_veto_threshold") or 0,
        }
    return found


def _number_or_text(word: str) -> float | str:
    try:
        number = float(word)
    except ValueError:
        return word
    return int(number) if number.is_integer() else number if math.isfinite(number) else word


def _refuse(flag_text: str, advice: str) -> NoReturn:
    ending = f"; {advice}" if advice else ""
    raise InputError(f"--{flag_text} would change the result, and inphase lacks it{ending}")
