"""Makes a small model of a config, which splits over ranks as the large one does."""

import math
from typing import Any

_SMALL_SIZES = {
    "hidden_size": 64,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "vocab_size": 2000,
}
_LAYERS = 4  # Qwen3.5's period, so that both kinds of layer are there


def shrink(config: dict[str, Any], tp: int, pp: int) -> dict[str, Any]:
    """The numbers of heads stay as they are."""
    nested = isinstance(config.get("text_config"), dict)
    text = dict(config["text_config"] if nested else config)
    layers = min(text["num_hidden_layers"], _LAYERS * math.ceil(pp / _LAYERS))
    text |= _SMALL_SIZES | {"num_hidden_layers": layers, "intermediate_size": 48 * tp}
    # With this deviation a layer's output is as large as its input, so that every weight matters.
    text["initializer_range"] = _SMALL_SIZES["hidden_size"] ** -0.5
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][:layers]
    return config | {"text_config": text} if nested else text
