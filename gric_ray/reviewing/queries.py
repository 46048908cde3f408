"""Queries a result's Parquet files with DuckDB. Nothing is loaded ahead, and each page is a top-N scan."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from gric_ray.data.rows import Array
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT, SCORES, TRUSTED
from gric_ray.reviewing.filters import Filter, Key, quoted

PAGE_ROWS = 60
HASH = "hash(set_name, id)"  # stands for an image wherever millions of ids would take too much memory
NONE_DECIDED = pa.schema(dict.fromkeys(["set", "id", "decision"], pa.string())).empty_table()

_CHOICES, _STREAMED_ROWS = 1000, 8192
_SHOWN = {
    SCORES: "is_ood AS flagged, predicted_label AS suggested_label, p_value",
    AUDIT: "NOT is_clean AS flagged, suggested_label, reason, duplicate_group, is_duplicate, scene_group",
}
# Columns that some results lack.
_OPTIONAL = """
    SELECT NULL::VARCHAR AS stray_group, NULL::VARCHAR AS path, NULL::VARCHAR AS scene_group, false AS is_same_scene
    WHERE false
"""

Row = dict[str, Any]


class ResultQueries:
    """The queries that the page needs. Each takes a filter, and the table of images that have a decision.

    DuckDB takes brackets and stars in a path for a pattern, so it reads links with plain names in the folder `scratch`.
    """

    def __init__(self, folder: ResultFolder, scratch: str) -> None:
        self.parts = folder.manifest.results
        self._linked: dict[tuple[str, str], list[str]] = {}
        self._counts: dict[str, Row] = {}  # by filter
        settings: dict[str, Any] = {
            "memory_limit": "200MB",
            # Without these three, DuckDB keeps some 80 MB more between queries.
            "allocator_flush_threshold": "8MB",
            "allocator_bulk_deallocation_flush_threshold": "8MB",
            "enable_external_file_cache": False,
            "threads": min(os.cpu_count() or 1, 4),
            "temp_directory": f"{scratch}/spill",
        }
        self._database = duckdb.connect(config=settings | {"autoinstall_known_extensions": False})
        for number, (part, name) in enumerate((part, name) for part, sets in self.parts.items() for name in sets):
            urls = tables.parts(folder.layout.of_set(part, name))
            self._linked[part, name] = [f"{scratch}/{number}-{at}.parquet" for at in range(len(urls))]
            pairs = zip(urls, self._linked[part, name], strict=True)
            list(files.map_requests(folder.root, lambda pair: _link(*pair), pairs))

    def sets_of(self, part: str, name: str = "") -> list[str]:
        """Return the set `name`; or without one, all audited sets or all scored sets but the trusted ones."""
        sets = self.parts.get(part, {})
        if not sets or (name and name not in sets):
            raise InputError(f"This folder has no set {name!r} in {part!r}.")
        return [name] if name else [name for name in sets if part == AUDIT or name not in TRUSTED] or list(sets)

    def own_columns(self, part: str, name: str = "") -> list[str]:
        return list(dict.fromkeys(c for one in self.sets_of(part, name) for c in self.parts[part][one].columns))

    def page(self, asked: Filter, decided: pa.Table, after: tuple[float, str] | None) -> list[Row]:
        """Return the next rows `after` a rank and tie-breaker."""
        rank, tie = asked.order()
        past = "WHERE rank < ? OR (rank = ? AND tie > ?)" if after else ""
        sql = f"FROM (SELECT {self.shown(asked)}, ({rank})::DOUBLE AS rank, {tie} AS tie FROM chosen) {past}"
        values = [after[0], *after] if after else []
        return self.rows(asked, decided, f"{sql} ORDER BY rank DESC, tie LIMIT {PAGE_ROWS}", values)

    def among(self, asked: Filter, keys: Sequence[Key]) -> list[Row]:
        """Return the rows of these images, in the order given. The filter only chooses the part and the columns."""
        sql = f"SELECT {self.shown(asked)} FROM chosen WHERE id IN (SELECT unnest(?::VARCHAR[]))"
        rows = self.rows(
            Filter(asked.part, "" if asked.by_group else asked.set), NONE_DECIDED, sql, [[id_ for _, id_ in keys]]
        )
        found = {(row["set"], row["id"]): row for row in rows}
        return [found[key] for key in keys if key in found]

    def with_hashes(self, asked: Filter, hashes: Array) -> list[Row]:
        """Return the rows of the images that have these values of HASH, in the order given."""
        sql = f"SELECT {self.shown(asked)}, {HASH} AS hash FROM chosen WHERE hash IN (SELECT unnest(?::UBIGINT[]))"
        found = {row.pop("hash"): row for row in self.rows(asked, NONE_DECIDED, sql, [hashes.tolist()])}
        return [found[number] for number in hashes.tolist()]

    def as_json(self, asked: Filter) -> Iterator[tuple[Array, list[bytes]]]:
        """Yield the HASH and the row of every image, a few thousand at a time."""
        sql = f"SELECT hash(set, id), encode(to_json(shown)) FROM (SELECT {self.shown(asked)} FROM chosen) shown"
        with self._executed(asked, NONE_DECIDED, sql, ()) as cursor:
            while some := cursor.fetchmany(_STREAMED_ROWS):
                yield np.array([number for number, _ in some], np.uint64), [row for _, row in some]

    def hashes(self, keys: pa.Table) -> Array:
        """Return the HASH of each row of a table with the columns `set` and `id`."""
        with self._database.cursor() as cursor:
            cursor.register("keys", keys.select(["set", "id"]).rename_columns(["set_name", "id"]))
            return np.asarray(cursor.execute(f"SELECT {HASH} AS hash FROM keys").fetchnumpy()["hash"], np.uint64)

    def hashes_in(self, name: str, ids: Array) -> Array:
        """Return the HASH of each of one set's ids."""
        return self.hashes(pa.table({"set": pa.repeat(name, len(ids)), "id": pa.array(ids, pa.string())}))

    def hashes_of(self, keys: Sequence[Key]) -> Array:
        return self.hashes(pa.Table.from_pylist([{"set": name, "id": id_} for name, id_ in keys], NONE_DECIDED.schema))

    def keys(self, asked: Filter, decided: pa.Table, limit: int) -> list[Row]:
        """Return what the page must know of each image to decide on many at once."""
        sql = f"SELECT set_name AS set, id, {_SHOWN[asked.part]} FROM chosen LIMIT {limit}"
        return self.rows(asked, decided, sql)

    def counts(self, asked: Filter, decided: pa.Table) -> Row:
        """Count the images and the flagged ones. The page asks after each decision, which changes few such counts."""
        if asked.decision or (found := self._counts.get(repr(asked))) is None:
            sql = f"SELECT count(*) AS images, count(*) FILTER ({asked.flag}) AS flagged FROM chosen"
            found = self._counts[repr(asked)] = self.rows(asked, decided, sql)[0]
        return found

    def progress(self, asked: Filter, decided: pa.Table) -> list[Row]:
        """Return the decided images, oldest first, with whether each was flagged."""
        joined = f"(SELECT set_name, id, {asked.flag} AS flagged, {asked.score} AS score FROM chosen) c JOIN decided d"
        sql = f"SELECT decision, flagged FROM {joined} ON d.set = c.set_name AND d.id = c.id"
        return self.rows(asked, decided, f"{sql} ORDER BY d.place") if len(decided) else []

    def choices(self, asked: Filter, column: str, limit: int = _CHOICES) -> list[str]:
        """Return a column's commonest values, sorted."""
        sql = f"SELECT {quoted(column)}::VARCHAR AS value FROM chosen WHERE {quoted(column)} IS NOT NULL GROUP BY 1"
        rows = self.rows(asked, NONE_DECIDED, f"{sql} ORDER BY count(*) DESC LIMIT {limit}")
        return sorted(row["value"] for row in rows)

    def shown(self, asked: Filter) -> str:
        """Return SQL for the columns that the page shows of an image."""
        own = "".join(f"{quoted(column)}::VARCHAR, " for column in self.own_columns(asked.part, asked.set))
        named = f"set_name AS set, id, label, path, stray_group, {asked.score} AS score, {_SHOWN[asked.part]}"
        return f"{named}, [{own}]::VARCHAR[] AS cells"

    def rows(self, asked: Filter, decided: pa.Table, sql: str, values: Iterable[Any] = ()) -> list[Row]:
        """Run `sql`, which selects from `chosen`: the images that the filter lets through."""
        with self._executed(asked, decided, sql, values) as cursor:
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def arrays(self, asked: Filter, sql: str) -> list[Array]:
        """Do the same for a long answer without nulls, and return its columns."""
        with self._executed(asked, NONE_DECIDED, sql, ()) as cursor:
            return [np.asarray(column) for column in cursor.fetchnumpy().values()]

    @contextmanager
    def _executed(
        self, asked: Filter, decided: pa.Table, sql: str, values: Iterable[Any]
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        names = self.sets_of(asked.part, "" if asked.adds_copies else asked.set)
        linked = [(name, path) for name in names for path in self._linked[asked.part, name]]
        sets, paths = map(list, zip(*linked, strict=True))
        where, given = asked.where(self.own_columns(asked.part, asked.set))
        source = "read_parquet(?, union_by_name = true, hive_partitioning = false)"
        images = f"SELECT *, (?::VARCHAR[])[file_index::BIGINT + 1] AS set_name FROM {source}"
        named = f"images AS NOT MATERIALIZED ({images} UNION ALL BY NAME {_OPTIONAL})"
        with self._database.cursor() as cursor:
            places = pa.array(np.arange(len(decided)))
            cursor.register("decided", decided.select(["set", "id", "decision"]).append_column("place", places))
            yield cursor.execute(
                f"WITH {named}, chosen AS (FROM images WHERE {where}) {sql}", [sets, paths, *given, *values]
            )


def _link(url: str, path: str) -> None:
    if files.is_local(url):
        os.symlink(url, path)
    else:
        files.write(path, files.read(url))
