"""slime's lists of parameters to train or freeze, whose patterns are for Megatron's names."""

import re

from inphase import _engine
from inphase._engine import InputError
from inphase.slime.settings import Settings

_OPTIONS = {"only-train-params-name-list": "train_only", "freeze-params-name-list": "freeze"}
_OUTSIDE_LAYERS = {
    "embed_tokens.weight": "embedding.word_embeddings.weight",
    "lm_head.weight": "output_layer.weight",
    "norm.weight": "decoder.final_layernorm.weight",
    "mtp.fc.weight": "mtp.layers.0.eh_proj.weight",
    "mtp.norm.weight": "mtp.layers.0.final_layernorm.weight",
    "mtp.pre_fc_norm_embedding.weight": "mtp.layers.0.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "mtp.layers.0.hnorm.weight",
}
# Applied in order to the rest of a name within a layer.
_WITHIN_LAYER = (
    (r"^self_attn\.(indexer\.)?", "self_attention."),
    (r"^linear_attn", "self_attention.linear_attn"),
    (r"\.[qkv]_proj\b", ".linear_qkv"),
    (r"\.o_proj\b", ".linear_proj"),
    (r"\.(q|kv)_a_proj(_with_mqa)?", r".linear_\1_down_proj"),
    (r"\.(q|kv)_b_proj", r".linear_\1_up_proj"),
    (r"\.(q|kv)_a_layernorm\.weight", r".linear_\1_up_proj.layer_norm_weight"),
    (r"\.(gate_up|gate|up)_proj\b", ".linear_fc1"),
    (r"\.down_proj\b", ".linear_fc2"),
    (r"^mlp\.experts\.(\w+)$", r"mlp.experts.\1.weight0"),
    (r"^mlp\.shared_expert_gate\.weight", "mlp.shared_experts.gate_weight"),
    (r"^mlp\.shared_expert\.", "mlp.shared_experts."),
    (r"^mlp\.gate\.", "mlp.router."),
)


def find_freezing(s: Settings) -> None:
    given = [name for name in _OPTIONS if s.given.get(name)]
    if len(given) > 1:
        raise InputError(f"give only one of --{' and --'.join(given)}")
    if not given:
        return
    name = given[0]
    if s.model is None:
        raise InputError(f"--{name} needs --hf-checkpoint")
    tensors = _engine.tensor_names(str(s.model.folder), bool(s.value("mtp_loss_coef")))
    short = [re.sub(r"^(model\.|language_model\.)+", "", each) for each in tensors]
    is_megatron = s.word("train-backend", "megatron") == "megatron"
    known = set(short)
    theirs = [_megatron_name(each, known) for each in short] if is_megatron else tensors
    chosen: set[str] = set()
    for pattern in s.given[name]:
        try:
            found = {ours for ours, x in zip(tensors, theirs, strict=True) if re.search(pattern, x)}
        except re.error as error:
            raise InputError(f"--{name} {pattern} is no regular expression: {error}") from None
        if not found:
            raise InputError(f"--{name} {pattern} matches no parameter, such as {theirs[2]}")
        chosen |= found
    s.set(_OPTIONS[name], _as_patterns(chosen, tensors), f"--{name}")


def _megatron_name(name: str, known: set[str]) -> str:
    found = re.fullmatch(r"((mtp\.)?layers\.\d+\.)(.*)", name)
    if not found:
        return _OUTSIDE_LAYERS.get(name, name)
    layer, is_mtp, rest = found.groups()
    # Megatron folds a norm into the projection that follows, where there is just one.
    if rest == "input_layernorm.weight":
        if f"{layer}self_attn.k_proj.weight" in known:
            rest = "self_attention.linear_qkv.layer_norm_weight"
        elif f"{layer}linear_attn.A_log" in known:
            rest = f"self_attention.{rest}"
    elif rest == "post_attention_layernorm.weight":
        is_dense = f"{layer}mlp.down_proj.weight" in known
        rest = "mlp.linear_fc1.layer_norm_weight" if is_dense else "pre_mlp_layernorm.weight"
    elif norm := re.fullmatch(r"self_attn\.([qk])_norm\.weight", rest):
        rest = f"self_attention.{norm[1]}_layernorm.weight"
    else:
        for ours, theirs in _WITHIN_LAYER:
            rest = re.sub(ours, theirs, rest)
    return f"{layer}transformer_layer.{rest}" if is_mtp else f"decoder.{layer}{rest}"


def _as_patterns(chosen: set[str], tensors: list[str]) -> list[str]:
    """Whole layers, and tensors that are chosen in every layer, take one pattern each."""

    def in_every_layer(name: str) -> str:
        return re.sub(r"\blayers\.\d+\.", "layers.*.", name)

    def whole_layer(name: str) -> str:
        return re.sub(r"(\blayers\.\d+)\..*", r"\1", name)

    others = [name for name in tensors if name not in chosen]
    too_wide = {form(name) for name in others for form in (in_every_layer, whole_layer)}
    forms = ((in_every_layer(name), whole_layer(name), name) for name in tensors if name in chosen)
    return list(dict.fromkeys(next(x for x in each if x not in too_wide) for each in forms))
