"""Which parallel layouts fit a model and a number of ranks."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from inphase import _engine
from inphase._engine import InputError
from inphase.messages import count
from inphase.options import LayoutOptions

_SUGGESTIONS = 3


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    sp: bool = False
    fsdp: bool = False
    overlap_grad_reduce: bool = False

    @classmethod
    def checked(cls, options: LayoutOptions, ranks: int, model: Path, exact: bool = False) -> Self:
        """Ranks that the options leave over go to DP. A refusal names the nearest that work."""
        tp, cp, pp = options.tp, options.cp, options.pp
        dp, left_over = divmod(ranks, tp * cp * pp)
        layout = cls(dp, tp, cp, pp, options.sp, options.fsdp, options.overlap_grad_reduce)
        if ranks == 1 and left_over:
            raise InputError(
                f"{layout.flags} needs {tp * cp * pp} ranks; start it with "
                f"`torchrun --nproc-per-node {tp * cp * pp} -m inphase train ...`"
            )
        if left_over:
            fault = f"{layout.flags} needs a multiple of {tp * cp * pp} ranks"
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
    def flags(self) -> str:
        sizes = {"tp": self.tp, "cp": self.cp, "pp": self.pp}
        switches = {
            "sp": self.sp,
            "fsdp": self.fsdp,
            "overlap-grad-reduce": self.overlap_grad_reduce,
        }
        words = [f"--{name} {size}" for name, size in sizes.items() if size > 1]
        words += [f"--{name}" for name, is_on in switches.items() if is_on]
        return " ".join(words) or "no layout flags"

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
            pairs = (other.tp, self.tp), (other.cp, self.cp), (other.pp, self.pp)
            return sum(abs(math.log(theirs / ours)) for theirs, ours in pairs)

        others = [
            replace(self, dp=dp, tp=tp, cp=cp, pp=pp, sp=self.sp and tp > 1)
            for dp, tp, cp, pp in factorings(ranks)
        ]
        return sorted(others, key=distance)


def factorings(ranks: int) -> Iterator[tuple[int, int, int, int]]:
    """Every dp, tp, cp and pp whose product is `ranks`."""
    for tp in _divisors(ranks):
        for cp in _divisors(ranks // tp):
            for pp in _divisors(ranks // tp // cp):
                yield ranks // (tp * cp * pp), tp, cp, pp


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
