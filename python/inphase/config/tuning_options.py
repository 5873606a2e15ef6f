"""Options for experts, sparse attention and low precision."""

from dataclasses import dataclass

from inphase._engine import INT4_GROUP_SIZE
from inphase.config.schema import option


@dataclass(frozen=True)
class SparsityOptions:
    """Experts and sparse attention."""

    routing_replay: bool = option(
        "Train each token through the experts that it was sampled with.", False
    )
    balance_loss_coef: float | None = option(
        "Weight of the loss that evens out the experts' load. It adds a forward pass.",
        None,
        shown_default="the config's router_aux_loss_coef with output_router_logits, else 0",
        at_least=0,
    )
    selection_bias_rate: float = option(
        "DeepSeek: how far each update moves a router's bias towards an even load. "
        "It needs the same pass.",
        0.0,
        at_least=0,
    )
    indexer_loss_coef: float = option(
        "DeepSeek: weight of the loss that trains the indexers; with 0 they stay as they are.",
        0.0,
        at_least=0,
    )


@dataclass(frozen=True)
class QuantizationOptions:
    """Low precision."""

    quantization: str = option(
        "Round the factors of the linear layers, for sampling and training alike.",
        "none",
        choices=("none", "fp8", "mxfp8", "int4", "int4-experts"),
    )
    int4_group_size: int = option(
        "Neighbouring inputs that share an INT4 scale.", INT4_GROUP_SIZE, at_least=8
    )
