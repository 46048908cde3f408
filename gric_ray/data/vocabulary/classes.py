"""Matches the labels in the data with the user's class list, and gives each class a name and a superclass."""

import re
import unicodedata
from collections.abc import Collection, Mapping

from gric_ray.data.vocabulary import wordnet
from gric_ray.data.vocabulary.class_lists import ClassList, Entry, read_class_list
from gric_ray.data.vocabulary.prompts import Prompt
from gric_ray.errors import InputError
from gric_ray.io import files, text
from gric_ray.settings import NONE, Settings


def readable(label: str) -> str:
    """Turn a label into plain words: `Golden-Delicious` and `012.GoldenDelicious` both give `golden delicious`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r"^\d+[._]+(?=[^\W\d])", "", label))
    return _normalise(words)


def _normalise(label: str) -> str:
    """Normalise case, separators and Unicode form, so that spellings of one label compare equal."""
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFC", label).lower())).strip()


def match(listed: ClassList, labels: Collection[str], given_names: Mapping[str, str] | None = None) -> dict[str, Entry]:
    """Match labels to class list entries: by exact text, else ignoring case and spacing, else by number.

    Labels without a match are left out. `given_names` are the names that the data's own files give their numeric
    labels.
    """
    exact = {entry.label: entry for entry in listed.entries}
    loose: dict[str, list[Entry]] = {}
    for entry in exact.values():
        loose.setdefault(_normalise(entry.label), []).append(entry)
    by_number = not any(label.isdecimal() for label in exact.keys() & set(labels))
    matched = {}
    for label in labels:
        spellings = (label, label[:9] if wordnet.by_id(label) else "", (given_names or {}).get(label, ""))
        alike = next(filter(None, (loose.get(_normalise(spelling)) for spelling in spellings)), [])
        if found := exact.get(label) or (alike[0] if len(alike) == 1 else None):
            matched[label] = found
        elif by_number and label.isdecimal() and str(int(label)) in listed.numbers:
            matched[label] = listed.numbers[str(int(label))]
    return matched


class Vocabulary:
    """A job's class lists and lexicon of negative words. They are read up front, so a bad file fails early."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._classes = read_class_list(settings.classes) if settings.classes else None
        self._keep = read_class_list(settings.keep_classes) if settings.keep_classes else None
        if self._keep and not self._keep.has_synsets:
            # Line numbers in a subset are not numeric labels, but those in the whole class list may be.
            self._keep = self._keep.numbered_as(self._classes)
        self.notes = [listed.note for listed in (self._classes, self._keep) if listed and listed.note]
        if self._keep is None and self._classes and self._classes.is_preset:
            self._keep = self._classes
        self.lexicon = _read_lexicon(settings.lexicon)

    @property
    def names_classes(self) -> bool:
        return self._classes is not None

    @property
    def drops_classes(self) -> bool:
        return self._keep is not None

    def kept(
        self, name: str, labels: Collection[str], given_names: Mapping[str, str] | None = None
    ) -> frozenset[str] | None:
        """Select the labels of the trusted set `name` that the class lists keep. None means all its images."""
        if self._keep is None or (not labels and self._keep is self._classes):
            return None
        kept = frozenset(match(self._keep, labels, given_names))
        if not kept:
            raise InputError(
                f"no label of the set {name} is in {self._keep.source}; it has {quote_labels(labels) or 'none'}"
            )
        return kept

    def check(self, name: str, labels: Collection[str], given_names: Mapping[str, str] | None = None) -> None:
        """Raise an error if the set `name` has a label that --classes does not list."""
        if self._classes and (unknown := set(labels) - match(self._classes, labels, given_names).keys()):
            raise InputError(
                f"unknown label in the set {name}: {quote_labels(unknown)} not in {self._classes.source}; "
                "list it there, or drop it with --keep-classes"
            )

    def has_names(self, labels: Collection[str], given_names: Mapping[str, str]) -> bool:
        """Tell whether the classes have names, from which prompts can be made."""
        is_listed = self._classes or (self._keep and self._keep.is_preset)
        return bool(is_listed) or not all(given_names.get(label, label).isdecimal() for label in labels)

    def prompts(self, labels: Collection[str], given_names: Mapping[str, str]) -> tuple[Prompt, ...]:
        """Build a prompt for each class, or none at all if the labels are bare numbers without names."""
        if not self.has_names(labels, given_names):
            return ()
        listed = self._classes or (self._keep if self._keep and self._keep.is_preset else None)
        if listed is None:
            entries = {label: Entry(given_names.get(label, label)) for label in sorted(labels)}
        else:
            entries = self._with_unseen(listed, match(listed, sorted(labels), given_names))
        return tuple(self._prompt(label, entry) for label, entry in entries.items())

    def _with_unseen(self, listed: ClassList, seen: dict[str, Entry]) -> dict[str, Entry]:
        """Add the listed classes that have no trusted image, unless --keep-classes leaves them out."""
        numeric = bool(seen) and all(label.isdecimal() and label != entry.label for label, entry in seen.items())
        numeric = numeric and all(listed.numbers.get(str(int(label))) == entry for label, entry in seen.items())
        everything = listed.numbers if numeric else {entry.label: entry for entry in listed.entries}
        used = set(seen.values())
        unseen = {label: entry for label, entry in everything.items() if entry not in used}
        if self._keep is not None and self._keep is not listed:
            unseen = {label: unseen[label] for label in match(self._keep, unseen)}
        if seen and unseen:
            hint = " Its lines are numbered from 0, so check that it has no title line." if numeric else ""
            names = quote_labels([entry.label for entry in unseen.values()])
            self.notes.append(f"{listed.source} has classes with no trusted image: {names}.{hint}")
        return seen | unseen

    def _prompt(self, label: str, entry: Entry) -> Prompt:
        synset = wordnet.by_id(entry.label)
        name = entry.name or (synset.name if synset else readable(entry.label.partition(",")[0]))
        superclass = entry.superclass
        if superclass is None and (sense := synset or wordnet.by_word(name)):
            superclass = sense.parent if sense.parent.lower() != name.lower() else None
        return Prompt.of(label, name, superclass or None, self._settings)


def _read_lexicon(source: str | None) -> list[str]:
    if source is None:
        return wordnet.lexicon()
    if source.lower() == NONE:
        return []
    words = list(dict.fromkeys(text.lines(text.Text.at(files.normalise_path(source)))))
    if not words:
        raise InputError(f"{source} contains no words")
    return words


def quote_labels(labels: Collection[str]) -> str:
    """Quote the first three labels for a message, and count the rest."""
    first = ", ".join(map(repr, sorted(labels)[:3]))
    return f"{first} and {len(labels) - 3} more" if len(labels) > 3 else first
