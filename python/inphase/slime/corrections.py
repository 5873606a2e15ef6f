"""slime's functions for off-policy corrections, as our options."""

from typing import Any

from inphase._engine import InputError
from inphase.config.schema import flag
from inphase.slime.settings import Settings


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
    if stale := [key for key in s.config if key.startswith("mis_")]:
        raise InputError(f"--custom-config-path has {stale[0]}; slime now spells it tis_ or rs_")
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
    if "use-rs" in s.given:
        found |= {
            "reject": s.word("rs-level", "token"),
            "reject_low": s.word("rs-lower-bound") or low,
            "reject_high": s.word("rs-upper-bound") or high,
            "veto_below": s.word("rs-veto-threshold", "0"),
        }
    return found
