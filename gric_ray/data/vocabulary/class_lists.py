"""Reads the class list that --classes or --keep-classes names: a table, one name per line, or a preset."""

import re
from dataclasses import dataclass, replace

from gric_ray.data.vocabulary.wordnet import DATA
from gric_ray.errors import InputError
from gric_ray.io import files, text

PRESETS = ("imagenet-1k", "imagenet-10", "imagenet-20", "imagenet-100")

_COLUMNS = {
    "label": ("label", "labels", "classid", "wnid", "synset", "id", "index", "class", "classname", "name"),
    "name": ("name", "classname", "class"),
    "superclass": ("superclass", "supercategory", "parent"),
}


@dataclass(frozen=True)
class Entry:
    """One class in a class list. A `superclass` of "" means none on purpose; None means that WordNet decides."""

    label: str
    name: str | None = None
    superclass: str | None = None


@dataclass(frozen=True)
class ClassList:
    """A parsed class list. If it gives no labels of its own, `numbers` maps each numeric label to its entry."""

    source: str
    entries: list[Entry]
    numbers: dict[str, Entry]
    has_synsets: bool = False
    note: str | None = None

    def numbered_as(self, whole: "ClassList | None") -> "ClassList":
        """Give this subset of classes the numeric labels that they have in the `whole` list."""
        own = {entry.label: entry for entry in self.entries}
        numbers = {n: own[entry.label] for n, entry in (whole.numbers if whole else {}).items() if entry.label in own}
        return replace(self, numbers=numbers)

    @property
    def is_preset(self) -> bool:
        return self.source in PRESETS


def preset(name: str) -> list[str]:
    """Return the WordNet synset ids of a built-in class list."""
    return (DATA / f"{name}.txt").read_text().split()


def read_class_list(source: str) -> ClassList:
    """Read a class list from a file, or by the name of a preset."""
    if source.lower() in PRESETS:
        return _of_synsets(source.lower(), [Entry(id_) for id_ in preset(source.lower())])
    url = files.normalise_path(source)
    contents = text.Text.at(url)
    rows = text.table(contents, _COLUMNS, required="label")
    entries = [_from_line(line) for line in text.lines(contents)] if rows is None else [_from_row(url, r) for r in rows]
    if not entries:
        raise InputError(f"{url} names no classes")
    if all(re.fullmatch(r"n\d{8}", entry.label) for entry in entries):
        return _of_synsets(url, entries)
    if rows is not None:
        first = {entry.label: entry for entry in reversed(entries)}
        if clash := next((entry for entry in entries if entry != first[entry.label]), None):
            raise InputError(f"{url} describes the label {clash.label!r} twice, in different ways")
    # A table that has names and labels has said what the labels are; only a plain list counts from 0.
    numbers = {} if any(entry.name for entry in entries) else {str(n): entry for n, entry in enumerate(entries)}
    skipped = list(text.lines(contents))[: -len(entries)]
    is_doubtful = len(skipped) > 1 and skipped[-1].lower() in _COLUMNS["label"]
    note = f"In {url}, {skipped[-1]!r} is read as a heading, and what is above it as a title." if is_doubtful else None
    return ClassList(url, entries, numbers, note=note)


def _of_synsets(source: str, entries: list[Entry]) -> ClassList:
    """Build a class list from synset ids. Numeric labels index all 1,000 ImageNet classes, whichever are listed."""
    numbers = {id_: str(number) for number, id_ in enumerate(preset("imagenet-1k"))}
    return ClassList(source, entries, {numbers[e.label]: e for e in entries if e.label in numbers}, has_synsets=True)


def _from_row(url: str, row: dict[str, str]) -> Entry:
    if not row["label"]:
        raise InputError(f"{url} has a row with no label: {', '.join(filter(None, row.values()))}")
    name = row.get("name")
    return Entry(row["label"], name if name and name != row["label"] else None, row.get("superclass"))


def _from_line(line: str) -> Entry:
    """Parse one line: a bare label, or ImageNet's form `n01440764 tench, Tinca tinca`."""
    match = re.fullmatch(r"(n\d{8})[\s,;]+([^,]+).*", line)
    return Entry(match[1], match[2].strip()) if match else Entry(line)
