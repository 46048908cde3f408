"""Turns the page's filters into SQL. A user's text is only ever passed as a parameter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gric_ray.auditing.findings import KINDS
from gric_ray.auditing.quality import FLAGS
from gric_ray.errors import InputError
from gric_ray.results.layout import AUDIT, SCORES

_CONDITIONS = {
    SCORES: {"": "true", "flagged": "is_ood", "clean": "NOT is_ood"},
    AUDIT: {"": "true", "flagged": "NOT is_clean", "clean": "is_clean"}
    | {key: f"list_contains(quality, '{key}')" if key in FLAGS else kind.flag for key, kind in KINDS.items()}
    | {"quality": "len(quality) > 0", "duplicate": "duplicate_group IS NOT NULL"},
}
_OWN_PREFIX = "column."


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
    ignores_flag: bool = False  # the kind then only says which score counts

    @classmethod
    def of(cls, asked: Mapping[str, str]) -> Self:
        columns = {key.removeprefix(_OWN_PREFIX): v for key, v in asked.items() if key.startswith(_OWN_PREFIX) and v}
        fields = {key: asked.get(key, "") for key in ("part", "set", "kind", "label", "group", "decision", "name")}
        if fields["kind"] not in _CONDITIONS.get(fields["part"], {}):
            raise InputError(f"There are no findings of the kind {fields['kind']!r} in {fields['part']!r}.")
        return cls(**fields, columns=columns, ignores_flag="least" in asked)

    @property
    def flag(self) -> str:
        if self.by_group:
            return "is_duplicate"
        return _CONDITIONS[self.part][self.kind if self.kind in KINDS else "flagged"]

    @property
    def score(self) -> str:
        return "ood_score" if self.part == SCORES else KINDS.get(self.kind, KINDS["stray"]).score

    @property
    def by_group(self) -> bool:
        return self.score == "duplicate_score"

    def order(self) -> tuple[str, str]:
        """Return SQL for a number to sort by, descending, and for a text that breaks ties. Copies stay together."""
        key = "set_name || '/' || id"
        if self.by_group:
            return "0", f"duplicate_group || is_duplicate::INT || {key}"
        flagged_first = " + 1000 * (NOT is_clean)::INT" * (self.part == AUDIT and not self.kind)
        return f"coalesce({self.score}, 0){flagged_first}", key

    def where(self, own_columns: list[str]) -> tuple[str, list[Any]]:
        """Return the SQL condition and its parameters. It refers to the tables `images` and `decided`."""
        if unknown := self.columns.keys() - own_columns:
            raise InputError(f"There is no column {min(unknown)!r}.")
        of_image = "EXISTS (FROM decided d WHERE d.set = set_name AND d.id = images.id"
        in_group = "? IN (stray_group, duplicate_group)" if self.part == AUDIT else "stray_group = ?"
        asked = [
            ("label = ?", self.label),
            (in_group, self.group),
            ("contains(lower(id), lower(?))", self.name),
            (f"{of_image} AND d.decision = ?)", self.decision if self.decision != "none" else ""),
            *((f"{quoted(column)}::VARCHAR = ?", value) for column, value in self.columns.items()),
        ]
        conditions = [
            f"{self.score} IS NOT NULL" if self.ignores_flag else _CONDITIONS[self.part][self.kind],
            *[f"NOT {of_image})"] * (self.decision == "none"),
        ]
        return " AND ".join(conditions + [sql for sql, value in asked if value]), [value for _, value in asked if value]
