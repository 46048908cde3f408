"""Leaves each image of a shard with at most one row, in few parts, and counts what is there."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray import files
from gric_ray.embeddings.stored import Part
from gric_ray.files import tables
from gric_ray.fitting.rows import UNLABELLED, Array
from gric_ray.sources.base import Census, Index
from gric_ray.storage.claims import STALE, Claims, unreadable_among
from gric_ray.storage.failures import cause
from gric_ray.storage.store import Holding, SetStore, StoredFile

PART_ROWS = 8192  # smaller parts of a shard are joined until they have as many


@dataclass(frozen=True, slots=True)
class Tally:
    """One shard after settling. `lacking` also counts images that are not wanted this time."""

    holding: Holding
    parts: tuple[Part, ...] = ()
    wanted: int = 0
    done: int = 0
    lacking: int = 0
    unreadable: int = 0

    @property
    def pending(self) -> int:
        return self.wanted - self.done


@dataclass(frozen=True)
class Settled:
    """`set_aside` counts, by label, the embeddings that no image of the shard had a use for."""

    tally: Tally
    census: Census = field(default_factory=Census)
    failures: Counter[str] = field(default_factory=Counter)
    set_aside: Counter[str] = field(default_factory=Counter)


def settle(
    store: SetStore, key: str, index: Index, holding: Holding, keep: frozenset[str] | None, *, passing_too: bool
) -> Settled:
    """New parts are written before old ones go, so this may be cut short and run again.

    Error rows that may pass stand only with `passing_too`, as when this job wrote them.
    """
    claims, aside = Claims(index.items, store.attempt, keep), Counter[str]()

    def set_aside(rows: pa.Table) -> None:
        store.write_embeddings(key, rows, aside=True)
        aside.update(rows["label"].fill_null(UNLABELLED).to_pylist())

    embeddings = dict(_settle_embeddings(store, key, claims, holding.embeddings, set_aside))
    errors, failures = _settle_errors(store, key, claims, holding.errors, passing_too)
    tally = Tally(
        Holding(list(embeddings), errors),
        tuple(Part(*part, part.url.rpartition("/")[2], ((0, 0, rows),)) for part, rows in embeddings.items()),
        wanted=int(claims.wanted.sum()),
        done=int((claims.wanted & claims.done).sum()),
        lacking=int((~claims.done).sum()),
        unreadable=int((unreadable_among(index.items) & ~claims.done).sum()),
    )
    return Settled(tally, index.census, failures, aside)


def _settle_embeddings(
    store: SetStore, key: str, claims: Claims, parts: list[StoredFile], set_aside: Callable[[pa.Table], None]
) -> Iterator[tuple[StoredFile, int]]:
    """Each part that is left, with its rows. The largest claim first: one may be the join of the others."""
    groups: list[list[tuple[StoredFile, Array, bool]]] = [[]]
    rows = 0
    for part in sorted(parts, key=lambda part: (-part.size, part.url)):
        positions, stays = claims.embeddings(part)
        if rows >= PART_ROWS:
            groups.append([])
            rows = 0
        groups[-1].append((part, positions, stays))
        rows += int((positions >= 0).sum())

    written: set[str] = set()
    for group in groups:
        if len(group) == 1 and group[0][2]:
            yield group[0][0], len(group[0][1])
            continue
        kept, places = [], []
        for part, positions, _ in (entry for entry in group if entry[0].url not in written):
            table = tables.read_own(*part) if len(positions) else None
            if table is None:  # damaged, so its images are done again
                claims.done[positions[positions >= 0]] = False
                continue
            if (positions == STALE).any():
                set_aside(table.filter(positions == STALE))
            kept.append(table.filter(positions >= 0))
            places.append(positions[positions >= 0])
        if sum(map(len, kept)):
            joined = _as_listed(pa.concat_tables(kept, promote_options="default"), np.concatenate(places), claims.items)
            new = store.write_embeddings(key, joined)
            written.add(new.url)
            yield new, len(joined)
        list(files.map_at(store.embeddings, files.remove, {part.url for part, *_ in group} - written))


def _as_listed(rows: pa.Table, positions: Array, items: pa.Table) -> pa.Table:
    """In the listing's order, with its labels and stamps. An unreadable file has no stamp to give."""
    order = np.argsort(positions)
    rows, listed = rows.take(order), items.take(positions[order])
    stamps = pc.if_else(unreadable_among(listed), rows["stamp"], listed["stamp"])
    stored = dict(zip(rows.column_names, rows.columns, strict=True))
    return pa.table(stored | {"id": listed["id"], "label": listed["label"], "stamp": stamps})


def _settle_errors(
    store: SetStore, key: str, claims: Claims, parts: list[StoredFile], passing_too: bool
) -> tuple[list[StoredFile], Counter[str]]:
    kept, dropped = [], 0
    for part in parts:
        positions, rows = claims.errors(part, passing_too=passing_too)
        dropped += rows is None or bool((positions < 0).any())
        if rows is not None and (standing := positions >= 0).any():
            listed = claims.items.select(["id", "stamp"]).take(positions[standing])
            kept.append(listed.append_column("reason", rows["reason"].filter(standing)))
            marks = rows["stamp"].filter(standing).to_numpy() ^ listed["stamp"].to_numpy()
            dropped += not np.isin(marks, [store.attempt, ~store.attempt]).all()
    failures = Counter(cause(reason) for table in kept for reason in table["reason"].to_pylist())
    if len(parts) < 2 and not dropped:
        return parts, failures
    left = [store.write_errors(key, pa.concat_tables(kept).sort_by("id"))] if kept else []
    list(files.map_at(store.errors, files.remove, {part.url for part in parts} - {part.url for part in left}))
    return left, failures
