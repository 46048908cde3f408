"""Remembers where each file went in the copy, on disk, so that the source's tables can be rewritten row by row."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.annotations.image_tables import normalised
from gric_ray.data.sources.side_files import stem_of


class Placement(NamedTuple):
    """A file of a set, under one `key` by which a table may know it, with its path in its part of the copy."""

    set: str
    key: str
    part: str
    id: str  # its path in the source
    name: str
    new_label: str | None = None  # None unless a decision changed it


class Placements:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[Self]:
        with contextlib.closing(sqlite3.connect("")) as database:  # SQLite spills this one to a temporary file
            database.execute("CREATE TABLE places (source, key, part, id, name, new_label)")
            database.execute("CREATE INDEX by_key ON places (source, key)")
            yield cls(database)

    def add(self, placements: Iterable[Placement]) -> None:
        self._database.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?)", placements)

    def find(self, set_name: str, part: str, *keys: str) -> list[Placement]:
        """Return the files of a part that have the first of `keys` that any has."""
        query = "SELECT * FROM places WHERE source = ? AND key = ? AND part = ?"
        found = (self._database.execute(query, (set_name, key, part)).fetchall() for key in keys)
        return [Placement(*row) for row in next(filter(None, found), ())]


def annotation_key(scope: str, name: str, split: str | None = None) -> str:
    """Return the key of the image that a table's entry describes. No id looks like it."""
    return "//" + json.dumps([scope, normalised(name), split])


def stem_key(path: str) -> str:
    """Return the key by which VOC's and Darknet's lists know an image: its file's name without the suffix."""
    name = path.rpartition("/")[2]
    return "///" + (stem_of(name) if is_image_by_name(name) else name)
