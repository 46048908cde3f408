"""Looks up class names and superclasses in WordNet 3.0 (Princeton University).

tools/build_wordnet.py makes the tables.
"""

import functools
import gzip
import re
from pathlib import Path
from typing import NamedTuple

DATA = Path(__file__).parent / "data"

_SYNSET_ID = re.compile(r"n\d{8}(?!\d)")


class Synset(NamedTuple):
    name: str
    parent: str


@functools.cache
def _synsets() -> dict[str, Synset]:
    """Load the synsets, keyed by id and by each unambiguous word."""
    found: dict[str, Synset] = {}
    for line in gzip.decompress((DATA / "wordnet.tsv.gz").read_bytes()).decode().splitlines():
        id_, name, parent, words = line.split("\t")
        found |= dict.fromkeys(filter(None, [id_, *words.split("|")]), Synset(name, parent))
    return found


def by_id(label: str) -> Synset | None:
    """Look up a label that starts with a synset id, such as n02391049 or n02391049_zebra."""
    match = _SYNSET_ID.match(label)
    return _synsets().get(match[0]) if match else None


def by_word(name: str) -> Synset | None:
    """Look up a word, if a photo could show only one of its senses: `zebra`, but not `crane`."""
    return _synsets().get(name.lower())


def lexicon() -> list[str]:
    """Return the default candidates for negative words: common concrete nouns."""
    return (DATA / "lexicon.txt").read_text("utf-8").splitlines()
