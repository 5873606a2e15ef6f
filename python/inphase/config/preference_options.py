"""Options for learning from preferences: DPO, KTO and reward models."""

from dataclasses import dataclass

from inphase.config.schema import Derived, option

# By algorithm, the options that it reads.
PREFERENCE_METHODS = {
    "dpo": ("dpo_loss", "beta", "label_smoothing", "simpo_gamma", "sft_loss_coef"),
    "kto": ("beta", "desirable_weight", "undesirable_weight"),
    "reward-model": ("center_rewards_coef",),
}


@dataclass(frozen=True)
class PreferenceOptions:
    """Preferences."""

    dpo_loss: str = option(
        "`sigmoid` is DPO's own. `simpo` has no reference model.",
        "sigmoid",
        choices=("sigmoid", "ipo", "simpo"),
    )
    beta: float = option(
        "Scales the rewards that DPO and KTO imply. A higher one stays nearer the starting model.",
        Derived("2.0 for simpo, else 0.1", lambda o: 2.0 if o["dpo_loss"] == "simpo" else 0.1),
        above=0,
    )
    label_smoothing: float = option(
        "The probability that a pair's order is wrong, as in conservative DPO.",
        0.0,
        at_least=0,
        below=0.5,
    )
    simpo_gamma: float = option("The margin of reward that SimPO aims for.", 0.5, at_least=0)
    sft_loss_coef: float = option(
        "Weight of SFT's loss on the chosen replies, added to DPO's.", 0.0, at_least=0
    )
    desirable_weight: float = option("KTO's weight of a desirable reply.", 1.0, at_least=0)
    undesirable_weight: float = option("KTO's weight of an undesirable reply.", 1.0, at_least=0)
    center_rewards_coef: float = option(
        "Weight of the squared sum of a pair's rewards, which centres a reward model on 0.",
        0.0,
        at_least=0,
    )
