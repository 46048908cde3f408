"""Queries a result's Parquet files with DuckDB. Nothing is loaded ahead, and each page is a top-N scan."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT, SCORES, TRUSTED
from gric_ray.reviewing.filters import Filter, quoted

PAGE_ROWS = 60
_CHOICES, _STOPS, _IMAGES_PER_SIDE = 1000, 200, 8
_SHOWN = {
    SCORES: "is_ood AS flagged, predicted_label AS suggested_label, p_value",
    AUDIT: "NOT is_clean AS flagged, suggested_label, reason, duplicate_group, is_duplicate",
}
# Columns that some results lack.
_OPTIONAL = "SELECT NULL::VARCHAR AS stray_group, NULL::VARCHAR AS path WHERE false"

Row = dict[str, Any]


class ResultQueries:
    """The queries that the page needs. Each takes a filter, and the table of images that have a decision.

    DuckDB takes brackets and stars in a path for a pattern, so it reads links with plain names in the folder `scratch`.
    """

    def __init__(self, folder: ResultFolder, scratch: str) -> None:
        self.parts = folder.manifest.results
        self._linked: dict[tuple[str, str], list[str]] = {}
        settings: dict[str, Any] = {
            "memory_limit": "200MB",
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
        sql = f"FROM (SELECT {self._shown(asked)}, ({rank})::DOUBLE AS rank, {tie} AS tie FROM chosen) {past}"
        values = [after[0], *after] if after else []
        return self._query(asked, decided, f"{sql} ORDER BY rank DESC, tie LIMIT {PAGE_ROWS}", values)

    def among(self, asked: Filter, decided: pa.Table, keys: Sequence[tuple[str, str]]) -> list[Row]:
        """Return the rows of those (set, id) pairs that the filter lets through, in the order given."""
        sql = f"SELECT {self._shown(asked)} FROM chosen WHERE id IN (SELECT unnest(?::VARCHAR[]))"
        found = {(row["set"], row["id"]): row for row in self._query(asked, decided, sql, [[id_ for _, id_ in keys]])}
        return [found[key] for key in keys if key in found]

    def keys(self, asked: Filter, decided: pa.Table, limit: int, least_score: float | None) -> list[Row]:
        sql = f"SELECT set_name AS set, id FROM chosen WHERE ?::DOUBLE IS NULL OR {asked.score} >= ? LIMIT {limit}"
        return self._query(asked, decided, sql, [least_score] * 2)

    def counts(self, asked: Filter, decided: pa.Table) -> Row:
        sql = f"SELECT count(*) AS images, count(*) FILTER ({asked.flag}) AS flagged FROM chosen"
        return self._query(asked, decided, sql)[0]

    def progress(self, asked: Filter, decided: pa.Table) -> list[Row]:
        """Return the decided images, oldest first, with whether each was flagged."""
        joined = f"(SELECT set_name, id, {asked.flag} AS flagged, {asked.score} AS score FROM chosen) c JOIN decided d"
        sql = f"SELECT decision, flagged FROM {joined} ON d.set = c.set_name AND d.id = c.id"
        return self._query(asked, decided, f"{sql} ORDER BY d.place") if len(decided) else []

    def choices(self, asked: Filter, decided: pa.Table, column: str) -> list[str]:
        """Return a column's commonest values, sorted."""
        sql = f"SELECT {quoted(column)}::VARCHAR AS value FROM chosen WHERE {quoted(column)} IS NOT NULL GROUP BY 1"
        return sorted(
            row["value"] for row in self._query(asked, decided, f"{sql} ORDER BY count(*) DESC LIMIT {_CHOICES}")
        )

    def stops(self, asked: Filter, decided: pa.Table) -> Row:
        """Return scores for a slider, worst first and densest there; and `now`, the stop at which the flags end."""
        line = f"(SELECT min({asked.score}) FROM chosen WHERE {asked.flag})"
        sql = f"SELECT count(*) AS images, count(*) FILTER ({asked.score} >= {line}) AS above FROM chosen"
        count, flagged = (max(n, 1) for n in self._query(asked, decided, sql)[0].values())
        ranks = np.unique([*np.geomspace(1, count, _STOPS).round(), flagged])
        sql, shares = f"SELECT quantile_disc({asked.score}, ?) AS stops FROM chosen", 1 - (ranks - 0.5) / count
        return self._query(asked, decided, sql, [shares.tolist()])[0] | {"now": int(np.searchsorted(ranks, flagged))}

    def around(self, asked: Filter, decided: pa.Table, score: float) -> Row:
        """Count the images from `score` up, and return a few on each side of it."""

        def side(condition: str, order: str) -> list[Row]:
            sql = f"SELECT {self._shown(asked)} FROM chosen WHERE {asked.score} {condition} ?"
            return self._query(asked, decided, f"{sql} ORDER BY score {order}, id LIMIT {_IMAGES_PER_SIDE}", [score])

        above = self._query(asked, decided, f"SELECT count(*) AS n FROM chosen WHERE {asked.score} >= ?", [score])
        return {"count": above[0]["n"], "above": side(">=", "ASC")[::-1], "below": side("<", "DESC")}

    def _shown(self, asked: Filter) -> str:
        own = "".join(f"{quoted(column)}::VARCHAR, " for column in self.own_columns(asked.part, asked.set))
        named = f"set_name AS set, id, label, path, stray_group, {asked.score} AS score, {_SHOWN[asked.part]}"
        return f"{named}, [{own}]::VARCHAR[] AS cells"

    def _query(self, asked: Filter, decided: pa.Table, sql: str, values: Iterable[Any] = ()) -> list[Row]:
        """Run `sql`, which selects from `chosen`: the images that the filter lets through."""
        linked = [
            (name, path) for name in self.sets_of(asked.part, asked.set) for path in self._linked[asked.part, name]
        ]
        sets, paths = map(list, zip(*linked, strict=True))
        where, given = asked.where(self.own_columns(asked.part, asked.set))
        source = "read_parquet(?, union_by_name = true, hive_partitioning = false)"
        images = f"SELECT *, (?::VARCHAR[])[file_index::BIGINT + 1] AS set_name FROM {source}"
        with self._database.cursor() as cursor:
            places = pa.array(np.arange(len(decided)))
            cursor.register("decided", decided.select(["set", "id", "decision"]).append_column("place", places))
            cursor.execute(
                f"WITH images AS ({images} UNION ALL BY NAME {_OPTIONAL}), chosen AS (FROM images WHERE {where}) {sql}",
                [sets, paths, *given, *values],
            )
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _link(url: str, path: str) -> None:
    if files.is_local(url):
        os.symlink(url, path)
    else:
        files.write(path, files.read(url))
