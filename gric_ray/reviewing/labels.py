"""Lists the classes that an image can be moved to, and matches a typed label to them."""

import difflib
import re
import unicodedata

import pyarrow.compute as pc

from gric_ray.results.layout import AUDIT, ID
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.open_result import OpenResult
from gric_ray.reviewing.queries import Row

_MAX_CLASSES = 100_000


def known_labels(result: OpenResult, part: str, limit: int = _MAX_CLASSES) -> list[str]:
    """Return the labels that a part's images have, are predicted to have, or were given by a decision."""
    queries, labels = result.queries, set(pc.unique(result.decided(part)["label"].drop_null()).to_pylist())
    for name in ("", *{ID} & queries.parts[part].keys()):
        for column in ("label", "suggested_label" if part == AUDIT else "predicted_label"):
            labels.update(queries.choices(Filter(part, name), column, limit))
    return sorted(labels)


def match_label(typed: str, labels: list[str]) -> Row:
    """Return the class that was meant, whatever its case and separators; or else None and some similar ones."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        spellings.setdefault(_plain(label), []).append(label)
    same = [typed] if typed in labels else spellings.get(_plain(typed), [])
    if len(same) == 1:
        return {"label": same[0], "similar": []}
    close = difflib.get_close_matches(_plain(typed), spellings)
    return {"label": None, "similar": [label for plain in close for label in spellings[plain]]}


def _plain(label: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", label).casefold()).strip()
