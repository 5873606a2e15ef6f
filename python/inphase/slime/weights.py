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
_CONVERTED = "_torch_dist"  # what their guides add to the name of a folder that they convert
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
    if "critic-load" in s.given:
        _check_critic(s)
    _check_fresh_start(s)
    is_described = any(isinstance(rule_of(name), Describes) for name in s.given)
    if "model" in s.values:
        s.model = ModelSource(s.values["model"], random_weights=True)
        check_model_flags(s, s.model.folder)
        if s.defaults:
            s.defaults["max_new_tokens"] = s.model.info.max_positions
    elif is_described:
        raise InputError("the flags that describe a model need --hf-checkpoint to check them")


def hugging_face_folder(s: Settings, name: str) -> str:
    """The flag's own, the result of its run, or what its Megatron checkpoint was converted from."""
    path = Path(s.parsed(name, like="model"))
    if (path / "config.json").exists():
        return str(path)
    if (path / MARKER).exists():
        if not (path / "model/config.json").exists():
            raise InputError(f"--{name} {path} is an unfinished run; `inphase export` a step of it")
        s.remarks.append(f"--{name} {path} is a run, so its model/ is taken")
        return str(path / "model")
    if not s.is_script:
        raise InputError(f"--{name} {path} is no Hugging Face folder, so give --hf-checkpoint")
    original: str = s.parsed("hf-checkpoint", like="model")
    doubt = _doubt_of_copy(path, original)
    if not doubt:
        if not path.exists():
            s.remarks.append(f"--{name} {path} does not exist, so --hf-checkpoint takes its place")
        if quantization_of(original):
            s.remarks.append(f"--{name} {path} is taken for the widened weights of {original}")
        s.unneeded.append(name)
        return original
    if source := _source_of_conversion(path, original):
        what = f"the widened weights of {source}" if quantization_of(source) else source
        s.remarks.append(f"--{name} {path} stands for {what}, whose name it has")
        return source
    raise InputError(
        f"--{name} {path} is no Hugging Face folder, and may differ from --hf-checkpoint, "
        f"{doubt}; give the Hugging Face folder of these weights in its place"
    )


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
    if s.model and s.model.info.experts and set(targets) & set(_MLP[:2]):
        if set(targets) >= set(_MLP[:2]):
            s.remarks.append("a routed expert's gate and up projections share their adapter's A")
        else:
            advice = "routed experts take gate_proj and up_proj only together"
            s.lacks(f"target-modules {s.word('target-modules')}", advice)
    s.set("lora_targets", targets, "--target-modules")


def _projections(names: str) -> list[str]:
    found = (_PROJECTIONS.get(name, (name,)) for name in names.replace(",", " ").split())
    return list(dict.fromkeys(name for group in found for name in group))


def _was_trained(path: Path) -> bool:
    marker = path / _MEGATRON_MARKER
    return marker.exists() and read_text(str(marker)).strip() != "release"


def _doubt_of_copy(path: Path, original: str) -> str:
    """Why a Megatron checkpoint may hold other weights than `original`. We cannot read it."""
    if _was_trained(path):
        return "as it was saved by training"
    usual = f"{Path(original).name}{_CONVERTED}"
    if path.name.casefold().replace("_", "-") != usual.casefold().replace("_", "-"):
        return f"as it is not named {usual}"
    return ""


def _source_of_conversion(path: Path, original: str) -> str:
    """For MODEL_torch_dist: the folder MODEL, beside it or beside `original`."""
    if _was_trained(path) or not path.name.endswith(_CONVERTED):
        return ""
    for parent in (path.parent, Path(original).parent):
        source = parent / path.name.removesuffix(_CONVERTED)
        if (source / "config.json").exists():
            return str(source)
    return ""


def _check_critic(s: Settings) -> None:
    """It starts from the policy's weights, and resumes with the run."""
    path = s.word("critic-load")
    if path == s.word("critic-save"):
        is_the_start = not Path(path, _MEGATRON_MARKER).exists()
    else:
        is_named = path in map(s.word, ("hf-checkpoint", "ref-load", "load"))
        is_the_start = is_named and hugging_face_folder(s, "critic-load") == s.value("model")
    if not is_the_start:
        s.lacks(f"critic-load {path}", "the critic starts from the policy's folder")


def _check_fresh_start(s: Settings) -> None:
    """These flags bear only on a run that --load resumes."""
    for name in ("finetune", "no-load-optim", "no-load-rng"):
        if name in s.given and "load" in s.given and Path(s.word("load"), MARKER).exists():
            s.lacks(name, "a run resumes whole; to start anew from its model, `inphase export` it")


def _follow_load(s: Settings, load: str) -> None:
    path = Path(load)

    def is_at(other: str | None) -> bool:
        return bool(other) and path.resolve() == Path(str(other)).resolve()

    is_megatron = any((path / name).exists() for name in (_MEGATRON_MARKER, ".metadata"))
    if is_at(s.word("ref-load")):
        s.unneeded.append("load")
    elif _was_trained(path):
        s.lacks(f"load {load}", "it is Megatron's; convert it to a Hugging Face folder")
    elif is_megatron or (path / "config.json").exists():
        start = hugging_face_folder(s, "load")
        has_kl = s.value("kl_coef") or ("use-kl-loss" in s.given and s.value("kl_loss_coef"))
        if has_kl and Path(start).resolve() != Path(s.values.get("model", start)).resolve():
            s.set("reference", s.value("model"), "--ref-load")
        s.values["model"] = start
    elif not is_at(s.values.setdefault("out", load)):
        if (path / MARKER).exists():
            advice = "a run resumes from its own --save; to start from another's, name its model/"
            s.lacks(f"load {load}", advice)
        elif not path.exists():
            s.remarks.append(f"--load {load} does not exist, so the run starts anew, as in slime")
        elif path.is_file() or any(path.iterdir()):
            advice = "give a Hugging Face folder; `inphase export` makes one of a checkpoint"
            s.lacks(f"load {load}", advice)
        s.unneeded.append("load")
