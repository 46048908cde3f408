"""Tells how a set's files differ from the trusted ones in size, format, compression, brightness, sharpness or colour.

Such a change points to a new camera or a new step in a pipeline, rather than to new content. It is reported only if it
is both too consistent for chance and large enough to matter.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from gric_ray.data.decoding.file_measures import FileMeasures
from gric_ray.data.rows import Array

SAMPLE_FILES = 200  # of each set
ALPHA = 0.001  # the significance level of each test
MIN_SHARE = 0.25  # a change in only some files must affect at least this share of the set


class _Rule(NamedTuple):
    """How one number is compared. Its median must move by more than `relative` times the trusted one, plus `fixed`."""

    measure: str
    relative: float
    fixed: float
    digits: int | None


_RULES = {
    "size": _Rule("size", 0.1, 0, None),
    "quality": _Rule("compression", 0, 4, None),
    "brightness": _Rule("brightness", 0.1, 1, None),
    "sharpness": _Rule("sharpness", 0.2, 0.01, 2),
    "saturation": _Rule("colour", 0.25, 0.02, 2),
    "red": _Rule("colour", 0.08, 0, 2),
    "blue": _Rule("colour", 0.08, 0, 2),
}
_CONTENT_INDEPENDENT = ("size", "quality")  # so a change in only some files is telling too
_COLOURS = {"saturation": "saturation", "red": "red/green", "blue": "blue/green"}
_WORDS = {  # for a lower value, for a higher one, and the values
    "size": ("smaller", "larger", "{now} px, was {trusted}"),
    "compression": ("more compressed", "less compressed", "JPEG quality {now}, was {trusted}"),
    "brightness": ("darker", "brighter", "mean brightness {now}, was {trusted}"),
    "sharpness": ("blurrier", "sharper", "sharpness {now}, was {trusted}"),
    "format": ("in another format", "in another format", "{now}, was {trusted}"),
    "colour": ("different in colour", "different in colour", "{now}, was {trusted}"),
}


@dataclass(frozen=True)
class Change:
    """A measure that has moved, with its typical value among the `trusted` files and `now`.

    The values are numbers, or text such as "PNG" for format and "saturation 0.41" for colour. `share` is set if half
    the files or fewer have changed.
    """

    measure: str
    trusted: float | str
    now: float | str
    share: float | None = None

    def __str__(self) -> str:
        lower, higher, values = _WORDS[self.measure]
        word = higher if isinstance(self.now, str) or self.now > float(self.trusted) else lower
        trusted = str(self.trusted).split()[-1] if self.measure == "colour" else self.trusted  # its name comes once
        return f"{word} ({values.format(now=self.now, trusted=trusted)})"


@dataclass(frozen=True)
class FileSample:
    """The `FileMeasures` of some files of a set, by column. A detector keeps those of its trusted set."""

    formats: tuple[str, ...]
    numbers: dict[str, Array]

    @classmethod
    def of(cls, files: Sequence[FileMeasures]) -> Self:
        """Collect the measures. Each column is sorted, so that the order of the files makes no difference."""
        columns = {name: np.array([getattr(file, name) for file in files], np.float32) for name in _RULES}
        numbers = {name: np.sort(values[np.isfinite(values)]) for name, values in columns.items()}
        return cls(tuple(sorted(file.format for file in files)), numbers)

    def changes_since(self, trusted: "FileSample") -> tuple[Change, ...]:
        """Compare this sample with the trusted one. Each measure is reported at most once."""
        found = [_new_format(trusted.formats, self.formats)]
        for name, rule in _RULES.items():
            before, now = trusted.numbers[name], self.numbers[name]
            if len(before) and len(now) and (moved := _moved(before, now, rule, in_part=name in _CONTENT_INDEPENDENT)):
                values = (round(float(value), rule.digits) for value in (np.median(before), moved[0]))
                was, is_now = (f"{_COLOURS[name]} {value}" if name in _COLOURS else value for value in values)
                found.append(Change(rule.measure, was, is_now, moved[1]))
        first: dict[str, Change] = {}
        for change in filter(None, found):
            first.setdefault(change.measure, change)
        return tuple(first.values())


def describe(changes: Sequence[Change]) -> str:
    """Put changes in words, such as "These files are smaller (192 px, was 256) and darker (…)."."""
    return " ".join(_sentences(changes))


def _sentences(changes: Sequence[Change]) -> Iterator[str]:
    for share in dict.fromkeys(change.share for change in changes):
        *others, last = (str(change) for change in changes if change.share == share)
        subject = f"About {share:.0%} of these files" if share else "These files"
        yield f"{subject} are {', '.join(others)}{' and ' * bool(others)}{last}."


def _moved(trusted: Array, now: Array, rule: _Rule, *, in_part: bool) -> tuple[float, float | None] | None:
    """Return a measure's new median, with the share of the files that have it if that is not most; or None."""
    median = np.median(trusted)
    margin = rule.relative * median + rule.fixed
    if abs(np.median(now) - median) > margin and _rank_test(trusted, now) <= ALPHA:
        return float(np.median(now)), None
    low, high = np.quantile(trusted, [0.02, 0.98]) + np.array([-margin, margin])
    for was_beyond, is_beyond in ((trusted < low, now < low), (trusted > high, now > high)) if in_part else ():
        if _has_become_common(was_beyond, is_beyond):
            return float(np.median(now[is_beyond])), _share(is_beyond)
    return None


def _new_format(trusted: Sequence[str], now: Sequence[str]) -> Change | None:
    for name, _ in Counter(now).most_common():
        if _has_become_common(np.array(trusted) == name, has_it := np.array(now) == name):
            usual = Counter(other for other in trusted if other != name).most_common(1)[0][0]
            return Change("format", usual, name, _share(has_it))
    return None


def _has_become_common(trusted: Array, now: Array) -> bool:
    """Tell whether far more files have some property now, given a boolean for each file (Fisher's exact test)."""
    if now.mean() - trusted.mean() < MIN_SHARE:
        return False
    from scipy.stats import hypergeom  # slow to import

    return bool(hypergeom.sf(now.sum() - 1, len(trusted) + len(now), trusted.sum() + now.sum(), len(now)) <= ALPHA)


def _rank_test(trusted: Array, now: Array) -> float:
    """Return the two-sided p-value of the Mann-Whitney test."""
    from scipy.stats import mannwhitneyu  # slow to import

    return float(mannwhitneyu(trusted, now).pvalue)


def _share(has_changed: Array) -> float | None:
    """Round the share of changed files to a tenth, as it comes from a sample. None stands for most of them."""
    share = round(float(has_changed.mean()), 1)
    return share if share <= 0.5 else None
