"""Which parallel layouts fit a model and a number of ranks."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import LayoutOptions
from inphase.runtime.messages import count

_SUGGESTIONS = 3
_CHOSEN_AXES = ("tp", "cp", "pp", "ep")


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    sp: bool = False
    fsdp: bool = False
    overlap_grad_reduce: bool = False
    ep: int = 1
    sampler_tp: int = 0  # 0 leaves it at `tp`

    @classmethod
    def checked(cls, options: LayoutOptions, ranks: int, model: Path, exact: bool = False) -> Self:
        """Ranks that the options leave over go to DP. A refusal names the nearest that work."""
        tp, cp, pp = options.tp, options.cp, options.pp
        dp = ranks // (tp * cp * pp)
        switches = options.sp, options.fsdp, options.overlap_grad_reduce
        layout = cls(dp, tp, cp, pp, *switches, ep=options.ep, sampler_tp=options.sampler_tp or 0)
        least = least_ranks(options)
        if ranks == 1 and least > 1:
            raise InputError(
                f"{layout.flags} needs {least} ranks; start it with "
                f"`torchrun --nproc-per-node {least} -m inphase ...`, or `... SCRIPT.py`"
            )
        if ranks % least:
            fault = f"{layout.flags} needs a multiple of {least} ranks"
        else:
            fault = layout.fault(model, exact)
        if not fault:
            return layout
        if ranks == 1:
            raise InputError(fault)
        working = (other for other in layout._others(ranks) if not other.fault(model, exact))
        nearest = [other.flags for other, _ in zip(working, range(_SUGGESTIONS), strict=False)]
        raise InputError(f"{fault}. The nearest on {count(ranks, 'rank')}: {'; '.join(nearest)}")

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.cp * self.pp

    @property
    def flags(self) -> str:
        sizes = {axis: getattr(self, axis) for axis in _CHOSEN_AXES}
        sizes["sampler-tp"] = self.sampler_tp
        switches = {
            "sp": self.sp,
            "fsdp": self.fsdp,
            "overlap-grad-reduce": self.overlap_grad_reduce,
        }
        words = [f"--{name} {size}" for name, size in sizes.items() if size > 1]
        words += [f"--{name}" for name, is_on in switches.items() if is_on]
        return " ".join(words) or "no layout flags"

    @property
    def gathers_weights(self) -> bool:
        """Whether a rank must gather a copy of the weights in order to sample."""
        return self.fsdp and self.dp * self.cp > 1

    def of_sampler(self) -> "Layout":
        """The same ranks as they sample. Refuses a `sampler_tp` that does not fit them."""
        self.for_engine().groups_of(0)
        tp = self.sampler_tp or self.tp
        return Layout(self.ranks // self.pp // tp, tp, pp=self.pp, ep=self.ep)

    def for_engine(self) -> _engine.Layout:
        return _engine.Layout(**asdict(self))

    def fault(self, model: Path, exact: bool = False) -> str:
        """Why this layout cannot run the model, or nothing."""
        if self.sp and self.tp == 1:
            return "--sp needs --tp above 1"
        try:
            _engine.check_layout(str(model), self.for_engine(), exact)
        except InputError as error:
            return str(error)
        return ""

    def _others(self, ranks: int) -> list[Self]:
        def distance(other: Self) -> float:
            ratios = (getattr(other, axis) / getattr(self, axis) for axis in _CHOSEN_AXES)
            of_sampler = (other.sampler_tp or 1) / (self.sampler_tp or 1)
            return sum(abs(math.log(ratio)) for ratio in (*ratios, of_sampler))

        others = [
            replace(
                self, dp=dp, tp=tp, cp=cp, pp=pp, ep=ep, sp=self.sp and tp > 1, sampler_tp=sampler
            )
            for dp, tp, cp, pp in factorings(ranks)
            for ep in (divisors(dp * cp * tp) if self.ep > 1 else [1])
            for sampler in (divisors(dp * cp * tp) if self.sampler_tp else [0])
        ]
        return sorted(others, key=distance)


def least_ranks(options: LayoutOptions) -> int:
    return math.lcm(options.tp * options.cp, options.ep) * options.pp


def factorings(ranks: int) -> Iterator[tuple[int, int, int, int]]:
    """Every dp, tp, cp and pp whose product is `ranks`."""
    for tp in divisors(ranks):
        for cp in divisors(ranks // tp):
            for pp in divisors(ranks // tp // cp):
                yield ranks // (tp * cp * pp), tp, cp, pp


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
