"""Compacts a shard's stored rows into a few part files with at most one row per image, and counts them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.stored import Part
from gric_ray.data.rows import UNLABELLED, Array
from gric_ray.data.sources.base import Index, LabelCounts
from gric_ray.io import files, tables
from gric_ray.results.checkpoints.matching import STALE, RowMatcher, unreadable_mask
from gric_ray.results.checkpoints.store import SetStore, ShardFiles, StoredFile
from gric_ray.results.failures import cause

PART_ROWS = 8192  # smaller parts of a shard are merged until they have this many rows


@dataclass(frozen=True, slots=True)
class ShardStatus:
    """The stored files and image counts of one shard after compaction.

    `missing` counts all images without a row, including those that are not wanted this time.
    """

    shard_files: ShardFiles
    parts: tuple[Part, ...] = ()
    wanted: int = 0
    done: int = 0
    missing: int = 0
    unreadable: int = 0

    @property
    def pending(self) -> int:
        return self.wanted - self.done


@dataclass(frozen=True)
class Compacted:
    """The result of compacting a shard. `set_aside` counts, by label, the embeddings that matched no image in it."""

    status: ShardStatus
    label_counts: LabelCounts = field(default_factory=LabelCounts)
    failures: Counter[str] = field(default_factory=Counter)
    set_aside: Counter[str] = field(default_factory=Counter)


def compact(
    store: SetStore,
    key: str,
    index: Index,
    shard_files: ShardFiles,
    keep: frozenset[str] | None,
    *,
    keep_transient: bool,
) -> Compacted:
    """Rewrite a shard's part files to match its listing: merge small ones, drop duplicates and set stale rows aside.

    New parts are written before old ones are deleted, so it is safe to interrupt and run again. Transient errors count
    as done only with `keep_transient`, as when this job wrote them, so that a rerun tries those images again.
    """
    matcher, aside = RowMatcher(index.items, store.decoder_signature, keep), Counter[str]()

    def set_aside(rows: pa.Table) -> None:
        store.write_embeddings(key, rows, aside=True)
        aside.update(rows["label"].fill_null(UNLABELLED).to_pylist())

    embeddings = dict(_compact_embeddings(store, key, matcher, shard_files.embeddings, set_aside))
    errors, failures = _compact_errors(store, key, matcher, shard_files.errors, keep_transient)
    status = ShardStatus(
        ShardFiles(list(embeddings), errors),
        tuple(Part(*part, part.url.rpartition("/")[2], ((0, 0, rows),)) for part, rows in embeddings.items()),
        wanted=int(matcher.wanted.sum()),
        done=int((matcher.wanted & matcher.done).sum()),
        missing=int((~matcher.done).sum()),
        unreadable=int((unreadable_mask(index.items) & ~matcher.done).sum()),
    )
    return Compacted(status, index.label_counts, failures, aside)


def _compact_embeddings(
    store: SetStore, key: str, matcher: RowMatcher, parts: list[StoredFile], set_aside: Callable[[pa.Table], None]
) -> Iterator[tuple[StoredFile, int]]:
    """Compact the embedding files, and yield each remaining file with its row count.

    The largest files are matched first, since one may be the merge of the others from an interrupted run.
    """
    groups: list[list[tuple[StoredFile, Array, bool]]] = [[]]
    rows = 0
    for part in sorted(parts, key=lambda part: (-part.size, part.url)):
        positions, is_unchanged = matcher.embeddings(part)
        if rows >= PART_ROWS:
            groups.append([])
            rows = 0
        groups[-1].append((part, positions, is_unchanged))
        rows += int((positions >= 0).sum())

    written: set[str] = set()
    for group in groups:
        if len(group) == 1 and group[0][2]:
            yield group[0][0], len(group[0][1])
            continue
        kept, kept_positions = [], []
        for part, positions, _ in (entry for entry in group if entry[0].url not in written):
            table = tables.read_unless_damaged(*part) if len(positions) else None
            if table is None:  # damaged, so its images are encoded again
                matcher.done[positions[positions >= 0]] = False
                continue
            if (positions == STALE).any():
                set_aside(table.filter(positions == STALE))
            kept.append(table.filter(positions >= 0))
            kept_positions.append(positions[positions >= 0])
        if sum(map(len, kept)):
            merged = _as_listed(
                pa.concat_tables(kept, promote_options="default"), np.concatenate(kept_positions), matcher.items
            )
            new = store.write_embeddings(key, merged)
            written.add(new.url)
            yield new, len(merged)
        list(files.map_requests(store.embeddings, files.remove, {part.url for part, *_ in group} - written))


def _as_listed(rows: pa.Table, positions: Array, items: pa.Table) -> pa.Table:
    """Put rows in the listing's order, with its ids, labels and fingerprints.

    The row of an unreadable file keeps its stored fingerprint, since the listing has no valid one for it.
    """
    order = np.argsort(positions)
    rows, listed = rows.take(order), items.take(positions[order])
    fingerprints = pc.if_else(unreadable_mask(listed), rows[FINGERPRINT], listed[FINGERPRINT])
    stored = dict(zip(rows.column_names, rows.columns, strict=True))
    return pa.table(stored | {"id": listed["id"], "label": listed["label"], FINGERPRINT: fingerprints})


def _compact_errors(
    store: SetStore, key: str, matcher: RowMatcher, parts: list[StoredFile], keep_transient: bool
) -> tuple[list[StoredFile], Counter[str]]:
    """Merge the error rows that still apply into one file. Returns the files, and the failures by cause."""
    kept, dropped = [], 0
    for part in parts:
        positions, rows = matcher.errors(part, keep_transient=keep_transient)
        dropped += rows is None or bool((positions < 0).any())
        if rows is not None and (matched := positions >= 0).any():
            listed = matcher.items.select(["id", FINGERPRINT]).take(positions[matched])
            kept.append(listed.append_column("reason", rows["reason"].filter(matched)))
            salts = rows[FINGERPRINT].filter(matched).to_numpy() ^ listed[FINGERPRINT].to_numpy()
            dropped += not np.isin(salts, [store.decoder_signature, ~store.decoder_signature]).all()
    failures = Counter(cause(reason) for table in kept for reason in table["reason"].to_pylist())
    if len(parts) < 2 and not dropped:
        return parts, failures
    remaining = [store.write_errors(key, pa.concat_tables(kept).sort_by("id"))] if kept else []
    list(
        files.map_requests(store.errors, files.remove, {part.url for part in parts} - {part.url for part in remaining})
    )
    return remaining, failures
