"""slime's held-out sets, as `--eval-sets` takes them."""

from typing import Any

from inphase._engine import InputError
from inphase.config.recipe import read_yaml_object
from inphase.rewards.graders import from_rm_type
from inphase.runtime.messages import brief
from inphase.slime.rewards import asks_remote_teacher
from inphase.slime.settings import Settings

# The keys of their --eval-config, and ours.
_KEYS = {
    "path": "data",
    "rm_type": "reward",
    "custom_rm_path": "reward",
    "custom_generate_function_path": "generate_hook",
    "n_samples_per_eval_prompt": "samples",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_token_ids": "stop_token_ids",
    "stop": "stop",
    "max_response_len": "max_new_tokens",
    "max_prompt_len": "max_prompt_tokens",
    "max_context_len": "max_length",
    "input_key": "prompt_key",
    "label_key": "label_key",
    "reward_key": "reward_key",
    "tool_key": "tool_key",
    "metadata_key": "metadata_key",
    "metadata_overrides": "metadata",
}
_HARMLESS = {"min_new_tokens": 0}


def find_eval_sets(s: Settings) -> None:
    flags = {key: s.word(f"eval-{key.replace('_', '-')}") for key in _KEYS}
    shared = {key: word for key, word in flags.items() if word}
    sets = {name: _ours(s, shared | entry) for name, entry in _listed(s).items()}
    if sets:
        s.set("eval_sets", sets, "--eval-prompt-data")
    elif not s.values.keys() & {"eval_data", "eval_sets"} and s.values.pop("eval_every", None):
        s.unneeded.append("eval-interval")


def _listed(s: Settings) -> dict[str, dict[str, Any]]:
    if "eval-config" in s.given:
        return _read_config(s.word("eval-config"))
    words = s.given.get("eval-prompt-data", [])
    words = ["aime", *words] if len(words) == 1 else words  # their name for a lone file
    if len(words) % 2:
        raise InputError("--eval-prompt-data takes pairs of a name and a path")
    return {name: {"path": path} for name, path in zip(words[::2], words[1::2], strict=True)}


def _read_config(path: str) -> dict[str, dict[str, Any]]:
    config = read_yaml_object(path)
    try:
        section = config.get("eval", config)
        listed = section["datasets"]
        if isinstance(listed, list):
            listed = {entry.pop("name"): entry for entry in listed}
        defaults = dict(section.get("defaults") or {})
        return {str(name): defaults | dict(entry) for name, entry in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} must list eval.datasets, each with a name and a path") from None


def _ours(s: Settings, theirs: dict[str, Any]) -> dict[str, Any]:
    for key, value in theirs.items():
        if key not in _KEYS and value not in (None, _HARMLESS.get(key)):
            s.refusals.append(f"--eval-config has {brief(key)}, which inphase lacks")
    ours = {_KEYS[key]: theirs[key] for key in _KEYS if theirs.get(key) is not None}
    if rm_type := theirs.get("rm_type"):
        # slime puts it into each row's metadata, and a custom reward comes before it.
        if isinstance(metadata := ours.get("metadata", {}), dict):
            ours["metadata"] = {"rm_type": rm_type} | metadata
        custom = "" if asks_remote_teacher(s) else s.word("custom-rm-path")
        ours["reward"] = theirs.get("custom_rm_path") or custom or from_rm_type(str(rm_type))
    if str(ours.get("top_k")) == "-1":
        ours["top_k"] = 0
    return ours
