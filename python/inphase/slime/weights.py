"""Which weights a script starts from, and which of them it trains."""

from pathlib import Path

from inphase._engine import InputError
from inphase.files import read_json_object, read_text
from inphase.hf.source import MARKER, ModelSource
from inphase.slime.flags import rule_of
from inphase.slime.model_check import check_model_flags
from inphase.slime.rules import Describes
from inphase.slime.settings import Settings

# In a Megatron checkpoint. It holds the step, or "release" for a conversion of other weights.
_MEGATRON_MARKER = "latest_checkpointed_iteration.txt"
_MLP = ("gate_proj", "up_proj", "down_proj")
_PROJECTIONS = {
    "all-linear": ("q_proj", "k_proj", "v_proj", "o_proj", *_MLP),
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_q": ("q_proj",),
    "linear_k": ("k_proj",),
    "linear_v": ("v_proj",),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc1_gate": ("gate_proj",),
    "linear_fc1_up": ("up_proj",),
    "linear_fc2": ("down_proj",),
}


def find_model(s: Settings) -> None:
    """slime starts from --load, or else from --ref-load, which is also its reference."""
    if "ref-load" in s.given:
        with s.gathering():
            s.values["model"] = hugging_face_folder(s, "ref-load")
    if "load" in s.given:
        _follow_load(s, s.parsed("load", like="out"))
    is_described = any(isinstance(rule_of(name), Describes) for name in s.given)
    if "model" in s.values:
        s.model = ModelSource(s.values["model"], random_weights=True)
        check_model_flags(s, s.model.folder)
        if s.defaults:
            s.defaults["max_new_tokens"] = s.model.info.max_positions
    elif is_described:
        raise InputError("the flags that describe a model need --hf-checkpoint to check them")


def hugging_face_folder(s: Settings, name: str) -> str:
    """The flag's own, or --hf-checkpoint if the flag names Megatron's copy of that."""
    path = Path(s.parsed(name, like="model"))
    if (path / "config.json").exists():
        return str(path)
    if not s.is_script:
        raise InputError(f"--{name} {path} is no Hugging Face folder, so give --hf-checkpoint")
    original: str = s.parsed("hf-checkpoint", like="model")
    if doubt := _doubt_of_copy(path, original):
        raise InputError(
            f"--{name} {path} is no Hugging Face folder, and may differ from --hf-checkpoint, "
            f"{doubt}; give the Hugging Face folder of these weights in its place"
        )
    if not path.exists():
        s.remarks.append(f"--{name} {path} does not exist, so --hf-checkpoint takes its place")
    s.unneeded.append(name)
    return original


def quantization_of(model: str) -> str:
    """The method by which a model's weights are stored, or nothing."""
    path = Path(model, "config.json")  # read as it is, since we need not be able to load it
    if not path.exists():
        path = ModelSource(model, random_weights=True).folder / "config.json"
    config = read_json_object(path)
    scheme = (config | (config.get("text_config") or {})).get("quantization_config") or {}
    return str(scheme.get("quant_method", ""))


def find_lora(s: Settings) -> None:
    if s.is_script and (s.values.get("adapter") or not s.values.get("lora_rank")):
        idle = [name for name in ("lora_rank", "lora_alpha") if s.values.pop(name, None)]
        idle += [name for name in ("target-modules", "exclude-modules") if name in s.given]
        s.unneeded += [name.replace("_", "-") for name in idle]
        return
    if s.defaults:
        s.defaults["lora_alpha"] = 16.0
    if "target-modules" not in s.given:
        if "exclude-modules" in s.given:
            raise InputError("--exclude-modules needs --target-modules")
        return
    excluded = _projections(s.word("exclude-modules"))
    targets = [name for name in _projections(s.word("target-modules")) if name not in excluded]
    if s.model and s.model.info.experts and set(targets) & set(_MLP):
        advice = f"routed experts take no adapter, so add --exclude-modules {','.join(_MLP)}"
        s.lacks(f"target-modules {s.word('target-modules')}", advice)
    s.set("lora_targets", targets, "--target-modules")


def _projections(names: str) -> list[str]:
    found = (_PROJECTIONS.get(name, (name,)) for name in names.replace(",", " ").split())
    return list(dict.fromkeys(name for group in found for name in group))


def _doubt_of_copy(path: Path, original: str) -> str:
    """Why a Megatron checkpoint may hold other weights than `original`. We cannot read it."""
    if quantization_of(original):
        return "which is quantised"
    if not path.exists():  # nothing has been converted, and nothing needs to be
        return ""
    marker = path / _MEGATRON_MARKER
    if marker.exists() and read_text(str(marker)).strip() != "release":
        return "as it was saved by training"
    if path.name != f"{Path(original).name}_torch_dist":
        return f"as it is not named {Path(original).name}_torch_dist"
    return ""


def _follow_load(s: Settings, load: str) -> None:
    path = Path(load)

    def is_at(other: str | None) -> bool:
        return bool(other) and path.resolve() == Path(str(other)).resolve()

    if (path / "config.json").exists():
        has_kl = s.value("kl_coef") or ("use-kl-loss" in s.given and s.value("kl_loss_coef"))
        if has_kl and not is_at(s.values.get("model")):
            s.lacks(f"load {load}", "the reference of the KL is the starting model")
        s.values["model"] = load
    elif is_at(s.word("ref-load")):
        s.unneeded.append("load")
    elif (path / _MEGATRON_MARKER).exists():
        s.lacks(f"load {load}", "it is Megatron's; convert it to a Hugging Face folder")
    elif not is_at(s.values.setdefault("out", load)):
        if (path / MARKER).exists():
            advice = "a run resumes from its own --save; to start from another's, name its model/"
            s.lacks(f"load {load}", advice)
        s.unneeded.append("load")
