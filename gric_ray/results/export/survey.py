"""Goes through an export's rows before anything is written, to count its classes and to identify the selection."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

from gric_ray.data.vocabulary.classes import quote_labels
from gric_ray.io import tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.samples import Piece, parts_of, pieces_of, rows_of
from gric_ray.results.export.selection import LeftOut, Selection
from gric_ray.wording import counted

_MAX_CLASS_NUMBER = 100_000  # larger numbers are ids, such as a product's


@dataclass
class SetCounts:
    """What a copy takes from one set, and what it leaves out."""

    labels: Counter[str | None] = field(default_factory=Counter)
    parts: Counter[str] = field(default_factory=Counter)
    left_out: LeftOut = field(default_factory=LeftOut)
    incomplete_columns: set[str] = field(default_factory=set)  # the user's columns that lack a value somewhere
    has_subfolders: bool = False  # inside its class folders
    digest: str = ""

    def add(self, other: "SetCounts") -> None:
        self.labels += other.labels
        self.parts += other.parts
        self.left_out.flagged += other.left_out.flagged
        self.left_out.removed += other.left_out.removed
        self.left_out.labels += other.left_out.labels
        self.incomplete_columns |= other.incomplete_columns
        self.has_subfolders |= other.has_subfolders
        self.digest = tables.digest_of([self.digest, other.digest])


@dataclass(frozen=True)
class Classes:
    """The classes of a copy, in the order of their numbers. Every part of the copy shares them."""

    names: Sequence[str]
    given_names: Mapping[str, Mapping[str, str]]  # by set: the names that its source gives its numeric labels

    def name_of(self, set_name: str, label: str | None) -> str | None:
        return label and self.given_names[set_name].get(label, label)

    def number_of(self, set_name: str, label: str | None) -> int:
        """Return a label's number, which is −1 for an image without one."""
        return self._numbers.get(self.name_of(set_name, label), -1)

    @cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(self.names)}


@dataclass(frozen=True)
class Survey:
    """A selection with its counts, by set."""

    selection: Selection
    sets: Mapping[str, SetCounts]
    parallel_map: ParallelMap  # for a format that must go through the rows again before it can accept them

    @classmethod
    def of(cls, selection: Selection, parallel_map: ParallelMap) -> Self:
        sets, pieces = {result.name: SetCounts() for result in selection.sets}, pieces_of(selection)
        for piece, counts in zip(pieces, parallel_map(partial(_count, selection), pieces), strict=True):
            sets[piece.set].add(counts)
        return cls(selection, sets, parallel_map)

    @property
    def digest(self) -> str:
        """A hash that changes with any selected image, its label, its part or a decision on its boxes."""
        sets = ((one.name, one.images.version, self.sets[one.name].digest) for one in self.selection.sets)
        on_boxes = [(name, some) for name, some in self.selection.box_decisions.items() if some]
        return tables.digest_of([*sets, *on_boxes])

    @cached_property
    def classes(self) -> Classes:
        """Number the classes. A source's own numbers are kept, and other classes follow in sorted order."""
        given = {result.name: result.images.class_names for result in self.selection.sets}
        names = [name for some in given.values() for name in some.values()]
        labels = {given[name].get(label, label) for name, some in self.sets.items() for label in some.labels if label}
        numbers = [int(label) for label in labels if label.isdecimal() and label == str(int(label))]
        if not names and numbers and max(numbers) < _MAX_CLASS_NUMBER and 2 * len(numbers) > len(labels):
            names = list(map(str, range(max(numbers) + 1)))
        return Classes(list(dict.fromkeys([*names, *sorted(labels)])), given)

    def notes_on_left_out(self, lost: Counter[str]) -> Iterator[str]:
        """Yield a note on the images of each set that the copy lacks, and on the classes that have none left."""
        for result in self.selection.sets:
            counts = self.sets[result.name]
            causes = {"flagged": counts.left_out.flagged, "removed by a decision": counts.left_out.removed}
            causes |= {"failed": result.record.failed, "gone or changed": lost[result.name]}
            if total := sum(causes.values()):
                listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
                yield f"The copy leaves out {counted(total, 'image')} of the set {result.name}: {listed}."
            if emptied := set(filter(None, counts.left_out.labels.keys() - counts.labels.keys())):
                yield f"The copy of the set {result.name} has no image of these classes: {quote_labels(emptied)}."


def _count(selection: Selection, piece: Piece) -> SetCounts:
    left_out = LeftOut()
    rows = rows_of(selection, piece, left_out)
    ids, labels, parts = rows["id"].to_pylist(), rows["label"].to_pylist(), parts_of(selection, rows)
    has_subfolders = any(id_.count("/") > 1 and id_.startswith(f"{one}/") for id_, one in zip(ids, labels, strict=True))
    incomplete = {name for name in selection.own_columns if rows[name].null_count}
    digest = tables.digest_of([ids, labels, parts])
    return SetCounts(Counter(labels), Counter(parts), left_out, incomplete, has_subfolders, digest)
