"""Turns the page's filters into SQL. A user's text is only ever passed as a parameter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gric_ray.auditing.ensemble import STRAY_THRESHOLD
from gric_ray.auditing.findings import KINDS
from gric_ray.auditing.quality import FLAGS
from gric_ray.errors import InputError
from gric_ray.results.layout import AUDIT, SCORES

Key = tuple[str, str]  # an image's set and id

_CONDITIONS = {
    SCORES: {"": "true", "flagged": "is_ood", "clean": "NOT is_ood"},
    AUDIT: {"": "true", "flagged": "NOT is_clean", "clean": "is_clean"}
    | {key: f"list_contains(quality, '{key}')" if key in FLAGS else kind.flag for key, kind in KINDS.items()}
    | {"quality": "len(quality) > 0", "duplicate": "duplicate_group IS NOT NULL"},
}
_FLAGGED_ABOVE = {"stray_score": STRAY_THRESHOLD, "label_score": 0.0, "quality_score": 1.0}
_OWN_PREFIX = "column."
_KEY = "set_name || '/' || id"


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


@dataclass(frozen=True)
class Filter:
    """Which images to show. An empty field allows any. `columns` are the user's own, with the value each must have."""

    part: str
    set: str = ""
    kind: str = ""
    label: str = ""
    group: str = ""
    decision: str = ""
    name: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)
    least: float | None = None  # a threshold that takes the place of the kind's flag
    adds_copies: bool = False  # also show the whole group of each image that matches, from any set
    without: tuple[Key, ...] = ()  # images that the page has already

    @classmethod
    def of(cls, asked: Mapping[str, str]) -> Self:
        columns = {key.removeprefix(_OWN_PREFIX): v for key, v in asked.items() if key.startswith(_OWN_PREFIX) and v}
        fields = {key: asked.get(key, "") for key in ("part", "set", "kind", "label", "group", "decision", "name")}
        if fields["kind"] not in _CONDITIONS.get(fields["part"], {}):
            raise InputError(f"There are no findings of the kind {fields['kind']!r} in {fields['part']!r}.")
        chosen = cls(fields.pop("part"), columns=columns, **fields)  # type: ignore[arg-type]
        try:
            return chosen.from_score(float(asked["least"])) if asked.get("least") else chosen
        except ValueError:
            raise InputError(f"The threshold must be a number, not {asked['least']!r}.") from None

    def from_score(self, least: float = -math.inf) -> Self:
        """Select by a threshold instead of by the flag. An audit's threshold is for strays, unless a kind is chosen."""
        kind = self.kind if self.kind in KINDS else "stray" if self.part == AUDIT else ""
        return replace(self, kind=kind, least=least)

    @property
    def whole(self) -> "Filter":
        """All images of the same sets."""
        return Filter(self.part, self.set)

    @property
    def flag(self) -> str:
        if self.kind in ("duplicate", "label_conflict"):
            return "is_duplicate"
        return _CONDITIONS[self.part][self.kind if self.kind in KINDS else "flagged"]

    @property
    def score(self) -> str:
        return "ood_score" if self.part == SCORES else KINDS.get(self.kind, KINDS["stray"]).score

    @property
    def threshold_score(self) -> str:
        """SQL for the score that `least` applies to.

        An audit's flags depend on more than one score. So borderline scores are moved to their flag's side of the
        audit's threshold, which then selects exactly the flagged images.
        """
        if (cut := _FLAGGED_ABOVE.get(self.score)) is None:
            return self.score
        return f"if({self.flag}, greatest({self.score}, {cut} + 1e-9), least({self.score}, {cut}))"

    @property
    def by_group(self) -> bool:
        return self.score == "duplicate_score"

    @property
    def shown_group(self) -> str:
        """SQL for the group that is shown together. An audit by an earlier release has no scenes."""
        return "coalesce(scene_group, duplicate_group)" if self.kind in ("same_scene", "leak") else "duplicate_group"

    @property
    def by_stray_score(self) -> bool:
        return self.score in ("ood_score", "stray_score")

    def order(self) -> tuple[str, str]:
        """Return SQL for a number to sort by, descending, and for a text that breaks ties. Copies stay together."""
        if self.by_group:
            return "0", f"concat({self.shown_group}, best_set, best_id, is_duplicate::INT, {_KEY})"
        flagged_first = " + 1000 * (NOT is_clean)::INT" * (self.part == AUDIT and not self.kind)
        return f"coalesce({self.score}, 0){flagged_first}", _KEY

    def where(self, own_columns: list[str]) -> tuple[str, list[Any]]:
        """Return the SQL condition and its parameters. It refers to the tables `images` and `decided`."""
        if unknown := self.columns.keys() - own_columns:
            raise InputError(f"There is no column {min(unknown)!r}.")
        of_image = "EXISTS (FROM decided d WHERE d.set = set_name AND d.id = images.id"
        in_group = "? IN (stray_group, duplicate_group, scene_group)" if self.part == AUDIT else "stray_group = ?"
        optional: list[tuple[str, Any]] = [
            ("set_name = ?", self.set if self.adds_copies else ""),
            ("label = ?", self.label),
            (in_group, self.group),
            ("contains(lower(id), lower(?))", self.name),
            (f"{of_image} AND d.decision = ?)", self.decision if self.decision != "none" else ""),
            *((f"{quoted(column)}::VARCHAR = ?", value) for column, value in self.columns.items()),
            (f"{self.threshold_score} >= ?", "" if self.least is None else self.least),
        ]
        given = [(sql, value) for sql, value in optional if value != ""]
        conditions = [self._finding, *[f"NOT {of_image})"] * (self.decision == "none"), *(sql for sql, _ in given)]
        where, values = " AND ".join(conditions), [value for _, value in given]
        if self.adds_copies:
            where = f"{self.shown_group} IN (SELECT {self.shown_group} FROM images WHERE {where})"
        if self.without:
            return f"{where} AND {_KEY} NOT IN (SELECT unnest(?))", [*values, list(map("/".join, self.without))]
        return where, values

    @property
    def _finding(self) -> str:
        """SQL for the chosen finding. A threshold may add clean images to it, but none with another finding."""
        finding = _CONDITIONS[self.part][self.kind]
        if self.least is None or self.part == SCORES:
            return finding
        return f"{finding} AND is_duplicate" if self.by_group else f"({finding} OR is_clean) AND {self.score} NOT NULL"
