"""Build the WordNet tables that ship in gric_ray/data/vocabulary/data.

usage: python tools/build_wordnet.py /usr/share/wordnet      (WordNet 3.0; Debian: wordnet-base)
"""

import argparse
import gzip
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

DATA = Path(__file__).parents[1] / "gric_ray" / "data" / "vocabulary" / "data"
LEXICON_SIZE = 4000

# WordNet's topic numbers, which it calls lexicographer files.
TOPS, ANIMAL, ARTIFACT, BODY, FOOD, LOCATION, OBJECT, PERSON, PLANT, SUBSTANCE = 3, 5, 6, 8, 13, 15, 17, 18, 20, 27
VISIBLE = {ANIMAL, ARTIFACT, BODY, FOOD, LOCATION, OBJECT, PLANT, SUBSTANCE}
# Lexicon words name groups of pictures in the report, so people get only these neutral words.
PEOPLE = ["person", "man", "woman", "child", "crowd"]
UNFIT = re.compile(r"\b(genus|family|order|class|phylum|division|breast|ghetto|slum)$")


@dataclass
class Synset:
    offset: str
    topic: int
    words: list[str]
    parents: list[str]
    children: int
    is_instance: bool
    is_marked: bool  # slang, slur, trade name and the like


def read_synsets(folder: Path) -> dict[str, Synset]:
    synsets = {}
    for fields in _records(folder / "data.noun"):
        count = int(fields[3], 16)
        start = 5 + 2 * count
        pointers = [fields[start + 4 * i : start + 4 * i + 2] for i in range(int(fields[start - 1]))]
        symbols = [symbol for symbol, _ in pointers]
        synsets[fields[0]] = Synset(
            offset=fields[0],
            topic=int(fields[1]),
            words=[word.replace("_", " ") for word in fields[4 : 4 + 2 * count : 2]],
            parents=[target for symbol, target in pointers if symbol in ("@", "@i")],
            children=symbols.count("~"),
            is_instance="@i" in symbols,
            is_marked=";u" in symbols,
        )
    return synsets


def read_senses(folder: Path) -> dict[str, list[str]]:
    """Map each noun to its synsets, most common sense first."""
    return {f[0].replace("_", " "): f[-int(f[2]) :] for f in _records(folder / "index.noun")}


def read_counts(folder: Path) -> Counter[tuple[str, int]]:
    """Count how often each (noun, sense number) occurs in WordNet's tagged corpus."""
    counts: Counter[tuple[str, int]] = Counter()
    for key, sense, count in _records(folder / "cntlist.rev"):
        word, rest = key.split("%")
        if rest.startswith("1"):
            counts[word.replace("_", " "), int(sense) - 1] += int(count)
    return counts


def _records(path: Path) -> list[list[str]]:
    return [line.split(" | ")[0].split() for line in path.read_text().splitlines() if not line.startswith(" ")]


def clear_sense(word: str, senses: list[Synset], counts: Counter[tuple[str, int]]) -> Synset | None:
    """Pick the sense that a photo of `word` would show, or None if that is ambiguous.

    It is the word's only visible sense, or the one with at least 80% of its visible senses' uses.
    """
    visible = {i: s for i, s in enumerate(senses) if s.topic in VISIBLE | {TOPS} and not s.is_instance}
    if not visible:
        return None
    best = max(visible, key=lambda i: counts[word, i])
    uses = sum(counts[word, i] for i in visible)
    if len(visible) == 1:
        outweighed = best > 0 and counts[word, best] == 0
        return None if outweighed else visible[best]
    return visible[best] if uses >= 3 and counts[word, best] >= 0.8 * uses else None


def lexicon(senses: dict[str, list[Synset]], counts: Counter[tuple[str, int]]) -> list[str]:
    """Choose common concrete nouns, one per synset, ranked by corpus count and by number of hyponyms and senses."""
    ranked = []
    for word, (first, *others) in senses.items():
        concrete = first.topic in VISIBLE and not first.is_instance and not first.is_marked
        if concrete and word == first.words[0] and re.fullmatch(r"[a-z ]{3,}", word) and not UNFIT.search(word):
            rarity = 0.25 if first.topic in (BODY, SUBSTANCE, LOCATION) else 1.0
            ranked.append((-rarity * (2 * counts[word, 0] + first.children + len(others)), len(word), word))
    return list(dict.fromkeys([*PEOPLE, *(word for *_, word in sorted(ranked))]))[:LEXICON_SIZE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet", type=Path)
    folder = parser.parse_args().wordnet
    synsets, counts = read_synsets(folder), read_counts(folder)
    senses = {word: [synsets[offset] for offset in offsets] for word, offsets in read_senses(folder).items()}

    clear_words: dict[str, list[str]] = {}
    for word, its_senses in senses.items():
        if sense := clear_sense(word, its_senses, counts):
            clear_words.setdefault(sense.offset, []).append(word)
    rows = [
        f"n{s.offset}\t{s.words[0]}\t{synsets[s.parents[0]].words[0]}\t{'|'.join(clear_words.get(s.offset, []))}\n"
        for s in synsets.values()
        if s.parents and not s.is_instance
    ]
    (DATA / "wordnet.tsv.gz").write_bytes(gzip.compress("".join(rows).encode(), mtime=0))
    (DATA / "lexicon.txt").write_text("\n".join(lexicon(senses, counts)) + "\n")


if __name__ == "__main__":
    main()
