"""slime's held-out sets, as `--eval-sets` takes them."""

from typing import Any

from inphase._engine import InputError
from inphase.config.recipe import read_yaml_object
from inphase.rewards.graders import from_rm_type
from inphase.runtime.messages import brief

# The keys of their --eval-config, and ours.
_KEYS = {
    "path": "data",
    "rm_type": "reward",
    "custom_rm_path": "reward",
    "n_samples_per_eval_prompt": "samples",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_response_len": "max_new_tokens",
    "input_key": "prompt_key",
    "label_key": "label_key",
    "reward_key": "reward_key",
}


def eval_sets_of(given: dict[str, list[str]]) -> dict[str, dict[str, Any]]:
    flags = {key: given.get(f"eval-{key.replace('_', '-')}") for key in _KEYS}
    shared = {key: words[0] for key, words in flags.items() if words}
    if "eval-config" in given:
        defaults, listed = _read_config(given["eval-config"][0])
        return {name: _ours(shared | defaults | entry) for name, entry in listed.items()}
    words = given.get("eval-prompt-data", [])
    words = ["aime", *words] if len(words) == 1 else words  # their name for a lone file
    if len(words) % 2:
        raise InputError("--eval-prompt-data takes pairs of a name and a path")
    pairs = zip(words[::2], words[1::2], strict=True)
    return {name: _ours(shared | {"path": path}) for name, path in pairs}


def _read_config(path: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    config = read_yaml_object(path)
    try:
        section = config.get("eval", config)
        listed = section["datasets"]
        if isinstance(listed, list):
            listed = {entry.pop("name"): entry for entry in listed}
        sets = {str(name): dict(entry) for name, entry in listed.items()}
        return dict(section.get("defaults") or {}), sets
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} must list eval.datasets, each with a name and a path") from None


def _ours(settings: dict[str, Any]) -> dict[str, Any]:
    if unknown := [key for key in settings if key not in _KEYS]:
        raise InputError(f"--eval-config has {brief(unknown[0])}, which inphase lacks")
    ours = {_KEYS[key]: settings[key] for key in _KEYS if settings.get(key) is not None}
    if isinstance(ours.get("reward"), str):
        ours["reward"] = from_rm_type(ours["reward"])
    if str(ours.get("top_k")) == "-1":
        ours["top_k"] = 0
    return ours
