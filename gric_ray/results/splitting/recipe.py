"""What a split is asked to be: the names and shares of its parts, its grouping and its seed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Self

from gric_ray.errors import InputError
from gric_ray.io import tables

DEFAULT_RATIOS = {"train": 0.8, "val": 0.1, "test": 0.1}

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # it becomes the name of a folder or a file
_MAX_FOLDS = 100


@dataclass(frozen=True)
class Recipe:
    """`shares` are by the name of the split, largest first, and add up to 1."""

    shares: Mapping[str, float]
    group_by: str | None
    seed: int

    @classmethod
    def of(cls, ratios: Mapping[str, float] | None, folds: int | None, group_by: str | None, seed: int) -> Self:
        """Check a split's options. Given both `ratios` and `folds`, the folds divide the largest of the ratios."""
        if not isinstance(seed, Integral):
            raise InputError(f"--seed must be a whole number, not {seed!r}")
        if group_by is not None and not group_by.strip():
            raise InputError("--group-by is empty; it takes a column of a table, or folder")
        if ratios is not None or folds is None:
            shares = _shares(DEFAULT_RATIOS if ratios is None else ratios)
        else:
            shares = {"all": 1.0}
        if folds is not None:
            if not isinstance(folds, Integral) or not 2 <= folds <= _MAX_FOLDS:
                raise InputError(f"--folds must be a whole number from 2 to {_MAX_FOLDS}, not {folds!r}")
            each = shares.pop(next(iter(shares))) / folds
            _require_distinct([*shares, *(names := [f"fold{number + 1}" for number in range(folds)])])
            shares = dict(sorted((dict.fromkeys(names, each) | shares).items(), key=lambda pair: -pair[1]))
        return cls(shares, group_by and group_by.strip(), int(seed))

    @property
    def key(self) -> str:
        """A digest that equal recipes share, in whatever order or unit their ratios were written."""
        shares = sorted((name, f"{share:.6f}") for name, share in self.shares.items())
        return tables.digest_of([shares, self.group_by and self.group_by.lower(), self.seed])


def _shares(ratios: Mapping[str, float]) -> dict[str, float]:
    if len(ratios) < 2:
        raise InputError("--ratios needs two splits or more, such as train=0.8,test=0.2")
    for name, share in ratios.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"a split's name is letters and digits, with _ or - between them, unlike {name!r}")
        if not (isinstance(share, Real) and 0 < share < math.inf):
            raise InputError(f"the share of {name} must be a number above 0, not {share!r}")
    _require_distinct(list(ratios))
    total = math.fsum(ratios.values())
    if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):  # thirds may be written 0.33
        raise InputError(f"--ratios must add up to 1 or to 100, not to {total:g}")
    return {
        name: ratios[name] / total for name in sorted(ratios, key=lambda name: (-ratios[name], name != "val", name))
    }


def _require_distinct(names: list[str]) -> None:
    if len({name.lower() for name in names}) < len(names):
        raise InputError(f"two splits have one name: {', '.join(names)}")
