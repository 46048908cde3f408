"""Decides each image's split. The rows stay in a DuckDB file in the temporary folder, so that any number of them fit.

A *unit* is what must stay whole: a lone image, or all images that a chain of scenes and --group-by values links.
After a box audit, a class's size is its number of boxes, and only an image without any counts as itself.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa

from gric_ray.auditing.stratification import Balance, Group
from gric_ray.data.rows import Array
from gric_ray.detection.fitting.near_duplicates import components
from gric_ray.errors import StorageError, first_line
from gric_ray.results.export.selection import Selection
from gric_ray.results.splitting.assignments import ASSIGNMENTS, read_assignments
from gric_ray.results.splitting.inputs import DETAILS, IMAGES, OBJECTS, details_of, images_of, objects_of
from gric_ray.results.splitting.recipe import Recipe

_BATCH_ROWS = 16_384
_IMPROVED_GROUPS, _IMPROVED_CELLS = 400, 20_000  # the most groups, and groups × classes, that swaps are tried among
_MEMORY_MB, _MAX_MEMORY_MB = 80, 5120
_DATABASE: dict[str, Any] = {
    "threads": 1,  # each one more needs that much memory again
    "allocator_flush_threshold": "8MB",
    "allocator_bulk_deallocation_flush_threshold": "8MB",
    "autoinstall_known_extensions": False,
}

# Long texts become 64-bit keys, so that the joins stay small. Exact copies are one scene even without an audit.
_KEYS = """
    CREATE MACRO key_of(kind, text) AS md5_number_lower(kind || '/' || text);
    CREATE MACRO image_key(source_key, date, id) AS key_of(source_key || '/' || coalesce(date, ''), id);
    CREATE TABLE keyed AS
    SELECT images.rowid AS image, label, is_kept, draw, digest, image_key(source_key, date, images.id) AS key,
        coalesce(key_of('scene', scene), digest) AS scene,
        key_of('value', coalesce(images.value, found.value)) AS value
    FROM images LEFT JOIN (SELECT key_of(set_name, id) AS place, digest, value FROM details) AS found
        ON key_of(set_name, id) = place;
    CREATE TABLE boxes AS
    SELECT images.rowid AS image, objects.label, size FROM objects JOIN images USING (set_name, id) WHERE is_kept
"""
# An unchanged file has its own earlier split. Any other takes that of the same bytes, or else that of its name.
_MEMBERS = """
    CREATE TABLE earlier AS
    SELECT image_key(source_key, date, id) AS key, digest, number AS split, round
    FROM stored JOIN names ON split = name;
    CREATE TABLE by_key AS
    SELECT key, arg_max(split, round) AS split, arg_max_null(digest, round) AS digest FROM earlier GROUP BY key;
    CREATE TABLE by_digest AS
    SELECT digest, arg_max(split, round) AS split FROM earlier WHERE digest IS NOT NULL GROUP BY digest;
    CREATE TABLE classes AS
    SELECT label, row_number() OVER (ORDER BY label) - 1 AS class
    FROM (SELECT label FROM keyed ANTI JOIN boxes USING (image) WHERE is_kept UNION SELECT label FROM boxes);
    CREATE TABLE members AS
    SELECT image, is_kept, class, draw, keyed.digest, coalesce(root, value, scene, keyed.key) AS unit,
        by_key.digest IS NOT DISTINCT FROM keyed.digest AND by_key.split IS NOT NULL AS is_stored,
        if(is_stored, by_key.split, coalesce(by_digest.split, by_key.split)) AS earlier
    FROM keyed
        LEFT JOIN roots ON node = coalesce(value, scene)
        LEFT JOIN classes ON classes.label IS NOT DISTINCT FROM keyed.label
        LEFT JOIN by_key ON by_key.key = keyed.key
        LEFT JOIN by_digest ON by_digest.digest = keyed.digest
"""
# A unit that joins images of several splits goes where most of them are, and on a tie to the largest split.
_UNITS = """
    CREATE TABLE placed AS
    SELECT unit, arg_max(earlier, votes) AS split
    FROM (
        SELECT unit, earlier, sum(if(is_kept, 1e9, 1)) - earlier / 1000 AS votes
        FROM members WHERE earlier IS NOT NULL GROUP BY unit, earlier
    ) GROUP BY unit;
    CREATE TABLE cells AS
    SELECT unit, coalesce(held.class, members.class) AS class, sum(coalesce(size, 1))::BIGINT AS size, min(draw) AS draw
    FROM members LEFT JOIN (FROM boxes JOIN classes USING (label)) AS held USING (image) WHERE is_kept GROUP BY ALL;
    CREATE TABLE free AS
    SELECT unit, sum(size)::BIGINT AS total, min(draw) AS lot FROM cells ANTI JOIN placed USING (unit) GROUP BY unit
"""
# Large groups come first, because small ones can make up for them. The seed reorders those of about one size.
_GROUPS = """
    SELECT unit, class, size FROM cells JOIN free USING (unit) WHERE total > 1
    ORDER BY total * (1 + lot % 1000 / 1000) DESC, lot, unit, class
"""
_SINGLES = """
    INSERT INTO placed
    SELECT unit, split
    FROM (
        SELECT unit, class, row_number() OVER (PARTITION BY class ORDER BY lot, unit) AS place
        FROM cells JOIN free USING (unit) WHERE total = 1
    ) AS singles JOIN quotas ON quotas.class = singles.class AND place > quotas.start AND place <= quotas.stop
"""
_ASSIGNED = """
    CREATE TABLE assigned AS SELECT image, is_kept, digest, is_stored, earlier, split
    FROM members JOIN placed USING (unit);
    CREATE TABLE named AS
    SELECT piece, set_name, source_key, date, id, digest, assigned.is_kept, is_stored,
        now.name AS split, if(earlier != split, before.name, NULL) AS moved_from
    FROM assigned JOIN images ON image = images.rowid
        JOIN names AS now ON now.number = split LEFT JOIN names AS before ON before.number = earlier
"""


@dataclass(frozen=True)
class ClassCounts:
    """How one class was divided. Its `label` is None for the unlabelled images."""

    label: str | None
    counts: dict[str, int]  # by split
    units: int
    largest_unit: int
    fixed: int  # the images whose split was settled by an earlier command
    counts_boxes: bool = False  # then all these numbers but `units` are of boxes


class Plan:
    """The split of every kept image of a selection. `made` computes one."""

    def __init__(self, database: duckdb.DuckDBPyConnection, recipe: Recipe) -> None:
        self._database, self._recipe = database, recipe
        self._memory_mb, self._answers = _MEMORY_MB, itertools.count()
        self.classes: list[ClassCounts] = []
        database.execute(f"SET enable_progress_bar = false; SET memory_limit = '{_MEMORY_MB}MB'")
        database.execute("PRAGMA disable_checkpoint_on_shutdown")  # nobody opens the file again

    @classmethod
    @contextlib.contextmanager
    def made(cls, selection: Selection, recipe: Recipe) -> Iterator[Self]:
        """Assign the images, keeping the splits that the folder remembers for this recipe. It stores nothing there."""
        folder = selection.folder
        with _scratch_database() as database:
            plan, results = cls(database, recipe), folder.results[selection.part].values()
            plan._load("stored", ASSIGNMENTS, read_assignments(folder.owner.layout.assignments(recipe.key)))
            plan._load("details", DETAILS, (t for one in results for t in details_of(folder, one, recipe.group_by)))
            plan._load("images", IMAGES, images_of(selection, recipe))
            plan._load("objects", OBJECTS, objects_of(selection))
            plan._create("names", name=list(recipe.shares), number=np.arange(len(recipe.shares)))
            plan._run(_KEYS)
            plan._link_scenes_and_values()
            plan._run(_MEMBERS)
            plan._run(_UNITS)
            plan._deal()
            plan._run(_ASSIGNED)
            yield plan

    def without_value(self) -> dict[str, tuple[int, int]]:
        """Return, by set, how many kept images have no --group-by value, and how many there are in all."""
        sql = """
            SELECT set_name, count(*) - count(keyed.value), count(*)
            FROM keyed JOIN images ON image = images.rowid WHERE keyed.is_kept GROUP BY set_name ORDER BY set_name
        """
        return {name: (lacking, total) for name, lacking, total in self._rows(sql)}

    def moves(self, examples: int) -> tuple[int, list[tuple[str, str, str, str]]]:
        """Return how many images have left their earlier split, and a few as set, id, earlier split and new one."""
        ((count,),) = self._rows("SELECT count(*) FROM assigned WHERE earlier != split")
        sql = "SELECT set_name, id, moved_from, split FROM named WHERE moved_from IS NOT NULL"
        return count, list(self._rows(f"{sql} ORDER BY is_kept DESC, set_name, id LIMIT {examples}")) if count else []

    def pieces(self) -> Iterator[pa.Table]:
        """Yield the set_name, id, split and moved_from of the kept images, a table for each file of results."""
        sql = "SELECT piece, set_name, id, split, moved_from FROM named WHERE is_kept ORDER BY piece"
        slices = (
            (piece, table.filter(table["piece"].to_numpy() == piece))
            for table in self._tables(sql)
            for piece in np.unique(table["piece"].to_numpy())
        )
        for _, same in itertools.groupby(slices, lambda one: one[0]):
            yield pa.concat_tables(table for _, table in same).drop_columns("piece")

    def new_assignments(self) -> Iterator[pa.Table]:
        """Yield the rows of `ASSIGNMENTS` that the folder does not have yet."""
        sql = """
            SELECT source_key, date, id, digest, split, (SELECT coalesce(max(round), 0) + 1 FROM stored) AS round
            FROM named WHERE NOT is_stored OR moved_from IS NOT NULL
        """
        return (table.cast(ASSIGNMENTS) for table in self._tables(sql))

    def _link_scenes_and_values(self) -> None:
        """Give one root to the scenes and values that images link. This holds a few numbers for each such link."""
        sql = """
            SELECT DISTINCT scene, value FROM keyed
            WHERE value IS NOT NULL AND scene IN (SELECT scene FROM keyed GROUP BY scene HAVING count(*) > 1)
        """
        links = self._answer(sql).fetchnumpy()
        nodes, ends = np.unique(
            np.column_stack([links["scene"], links["value"]]).astype(np.uint64), return_inverse=True
        )
        numbers = components(ends.reshape(-1, 2), len(nodes))
        self._create("roots", node=nodes, root=nodes[np.unique(numbers, return_index=True)[1]][numbers])

    def _deal(self) -> None:
        """Add every free unit to the table `placed`, and count the classes."""
        sql = """
            SELECT label, sum(size)::BIGINT AS images, count(*) AS units, max(size) AS largest,
                count(*) FILTER (total = 1) AS singles, count(*) FILTER (total > 1) AS groups
            FROM cells JOIN classes USING (class) LEFT JOIN free USING (unit) GROUP BY class, label ORDER BY class
        """
        classes, shares = self._answer(sql).to_arrow_table(), self._recipe.shares
        fixed = np.zeros((len(classes), len(shares)), np.int64)
        for class_, split, size in self._rows(
            "SELECT class, split, sum(size) FROM cells JOIN placed USING (unit) GROUP BY class, split"
        ):
            fixed[class_, split] = size
        totals, singles, groups = (classes[name].to_numpy() for name in ("images", "singles", "groups"))
        balance = Balance(np.array(list(shares.values())), fixed, totals, singles, groups)
        self._deal_groups(balance)
        quotas = balance.deal_singles()
        stops, (class_numbers, splits) = quotas.cumsum(axis=1), np.indices(quotas.shape)
        columns = {"class": class_numbers, "split": splits, "start": stops - quotas, "stop": stops}
        self._create("quotas", **{name: values.ravel() for name, values in columns.items()})
        self._run(_SINGLES)
        of_boxes = {label for (label,) in self._rows("SELECT DISTINCT label FROM boxes")}
        self.classes = [
            ClassCounts(
                row["label"],
                dict(zip(shares, counts, strict=True)),
                row["units"],
                row["largest"],
                sum(old),
                row["label"] in of_boxes,
            )
            for row, counts, old in zip(classes.to_pylist(), balance.counts.tolist(), fixed.tolist(), strict=True)
        ]

    def _deal_groups(self, balance: Balance) -> None:
        """Place the free groups in turn, and then try swaps among the last and smallest of them."""
        most = min(_IMPROVED_GROUPS, _IMPROVED_CELLS // max(len(balance.counts), 1))
        waiting: list[tuple[int, Group, int]] = []
        for unit, cells in itertools.groupby(self._rows(_GROUPS), lambda cell: cell[0]):
            group = [(class_, size) for _, class_, size in cells]
            waiting.append((unit, group, balance.place(group)))
            if len(waiting) == _BATCH_ROWS + most:
                self._place([(unit, split) for unit, _, split in waiting[:_BATCH_ROWS]])
                del waiting[:_BATCH_ROWS]
        first = max(len(waiting) - most, 0)
        splits = [split for *_, split in waiting]
        splits[first:] = balance.improve([group for _, group, _ in waiting[first:]], splits[first:])
        self._place([(unit, split) for (unit, *_), split in zip(waiting, splits, strict=True)])

    def _place(self, units: list[tuple[int, int]]) -> None:
        keys, splits = pa.array([unit for unit, _ in units], pa.uint64()), pa.array([s for _, s in units], pa.int64())
        self._database.from_arrow(pa.table({"unit": keys, "split": splits})).insert_into("placed")

    def _load(self, name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        self._database.from_arrow(schema.empty_table()).create(name)
        for table in tables:
            self._database.from_arrow(table).insert_into(name)

    def _create(self, table: str, /, **columns: Array | list[str]) -> None:
        self._database.from_arrow(pa.table(columns)).create(table)

    def _run(self, script: str) -> None:
        """Run statements. DuckDB spills to disk, but a very large join needs more than its usual memory even so."""
        for statement in script.split(";"):
            while True:
                try:
                    self._database.execute(statement)
                    break
                except duckdb.OutOfMemoryException:
                    if self._memory_mb >= _MAX_MEMORY_MB:
                        raise
                    self._memory_mb *= 2
                    self._database.execute(f"SET memory_limit = '{self._memory_mb}MB'")

    def _answer(self, sql: str) -> duckdb.DuckDBPyRelation:
        """Store a query's rows, so that reading them takes little memory and other statements may run meanwhile."""
        name = f"answer_{next(self._answers)}"
        self._run(f"CREATE TABLE {name} AS {sql}")
        return self._database.cursor().table(name)

    def _tables(self, sql: str) -> Iterator[pa.Table]:
        return map(pa.table, self._answer(sql).to_arrow_reader(_BATCH_ROWS))

    def _rows(self, sql: str) -> Iterator[tuple[Any, ...]]:
        for table in self._tables(sql):
            yield from zip(*(column.to_pylist() for column in table.columns), strict=True)


@contextlib.contextmanager
def _scratch_database() -> Iterator[duckdb.DuckDBPyConnection]:
    with tempfile.TemporaryDirectory(prefix="gric-ray-") as scratch:
        try:
            with duckdb.connect(f"{scratch}/plan.duckdb", config=_DATABASE) as database:
                yield database
        except (duckdb.OperationalError, duckdb.FatalException) as error:  # a full disk comes as either
            raise StorageError(f"cannot work out the split in {tempfile.gettempdir()}: {first_line(error)}") from error
