"""slime's functions for off-policy corrections, as our options."""

from typing import Any

from inphase._engine import InputError
from inphase.config.schema import flag
from inphase.slime.settings import Settings

_FIRST_KEYS = ("mis_level", "mis_mode", "mis_lower_bound", "mis_upper_bound")


def find_correction(s: Settings) -> None:
    function = s.word("custom-tis-function-path", "vanilla_tis_function")
    name = function.rpartition(".")[2]
    if "use-tis" not in s.given:
        if "use-rs" in s.given:
            s.remarks.append("--use-rs has no effect without --use-tis, as in slime")
        return
    found: dict[str, Any] = {}
    if name.startswith("compute_mis_weights"):
        found = _mis_options(s)
    elif name in ("vanilla_tis_function", "icepop_function"):
        found = {
            "correction": "mask" if name == "icepop_function" else "clip",
            "correction_low": s.word("tis-clip-low", "0"),
            "correction_high": s.word("tis-clip", "2"),
        }
    else:
        s.lacks(f"custom-tis-function-path {function}", "see --correction and --loss-hook")
    for option, value in found.items():
        s.set(option, value, f"the correction's {flag(option)}")


def _mis_options(s: Settings) -> dict[str, Any]:
    """From the settings of slime's example for masked importance sampling."""
    _rename_first_keys(s)
    mode = s.word("tis-mode", "truncate")
    high = s.parsed("tis-upper-bound", "correction_high") if "tis-upper-bound" in s.given else 2.0
    low = s.word("tis-lower-bound") or 1 / high
    found = {
        "correction": "clip" if mode == "truncate" else mode,
        "correction_level": s.word("tis-level", "token"),
        "correction_low": 0 if mode == "truncate" else low,
        "correction_high": high,
        "correction_normalize": "tis-batch-normalize" in s.given,
    }
    if veto := s.config.get("mis_veto_threshold"):
        found["veto_below"] = veto
        if s.value("entropy_coef") or s.value("kl_loss_coef"):
            advice = "a veto here drops the KL and entropy terms too, as rs_veto_threshold does"
            s.lacks("custom-config-path with mis_veto_threshold", advice)
    if "use-rs" in s.given:
        found |= {
            "reject": s.word("rs-level", "token"),
            "reject_low": s.word("rs-lower-bound") or low,
            "reject_high": s.word("rs-upper-bound") or high,
            "veto_below": s.word("rs-veto-threshold", "0"),
        }
    return found


def _rename_first_keys(s: Settings) -> None:
    """The example's first version called its settings mis_ in place of tis_."""
    for key, value in s.config.items():
        if not key.startswith("mis_") or key == "mis_veto_threshold" or value is None:
            continue
        if key not in _FIRST_KEYS:
            raise InputError(f"--custom-config-path has the unknown key {key}")
        name = key.replace("mis_", "tis_").replace("_", "-")
        if s.given.setdefault(name, [str(value)]) != [str(value)]:
            raise InputError(f"{key} in --custom-config-path contradicts --{name}")
