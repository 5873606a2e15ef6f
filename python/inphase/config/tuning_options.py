"""Options for experts, sparse attention and low precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inphase._engine import INT4_GROUP_SIZE, InputError
from inphase.config.adapter_base import base_records
from inphase.config.schema import Derived, flag, option, options_of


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


def _as_adapters_were_trained(name: str, plain: object) -> Derived:
    def compute(options: Mapping[str, Any]) -> object:
        trained = {
            options_of(QuantizationOptions)[name].parse(record.get(name, plain), f"{file}: {name}")
            for file, record in base_records(options).items()
            if name in record or name == "quantization"  # only INT4 has a group size
        }
        if len(trained) > 1:
            values = " and ".join(sorted(map(str, trained)))
            raise InputError(
                f"the adapters were trained with {flag(name)} {values}, but share one model; "
                f"serve them apart, or choose one with {flag(name)}"
            )
        return trained.pop() if trained else plain

    return Derived(f"as an adapter was trained, else {plain}", compute)


@dataclass(frozen=True)
class QuantizationOptions:
    """Low precision."""

    quantization: str = option(
        "Round the factors of the linear layers, for sampling and training alike.",
        _as_adapters_were_trained("quantization", "none"),
        choices=("none", "fp8", "mxfp8", "int4", "int4-experts"),
    )
    int4_group_size: int = option(
        "Neighbouring inputs that share an INT4 scale.",
        _as_adapters_were_trained("int4_group_size", INT4_GROUP_SIZE),
        at_least=8,
    )
