"""Splits sets into partitions, each of which one task scores or audits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.data.decoding.image_stats import STATS_COLUMN
from gric_ray.data.embeddings.stored import FEW_ROWS, EmbeddingFiles, Failure, partitions_of
from gric_ray.data.rows import Array, Batch
from gric_ray.data.sources.columns import Columns


@dataclass(frozen=True)
class Partition:
    """Some of one set's embeddings. In an audit, a row's key is made of `number` and its place in the partition."""

    set_name: str
    number: int
    embeddings: EmbeddingFiles
    columns: Columns
    removed: frozenset[str] = frozenset()  # by a decision. They are still audited, but nothing is fitted on them.

    def read(self) -> tuple[Batch, list[Failure]]:
        batches, failures = zip(*replace(self.embeddings, batch_rows=FEW_ROWS).read(), strict=True)
        return Batch.concatenate(batches), [failure for some in failures for failure in some]

    def keys(self, count: int) -> Array:
        return np.arange(count) + (self.number << 32)

    def span(self, keys: Array) -> slice:
        """Return where this partition's keys are among sorted `keys`."""
        return slice(*np.searchsorted(keys, [self.number << 32, self.number + 1 << 32]).tolist())


def score_partitions(name: str, embeddings: EmbeddingFiles, columns: Columns) -> list[Partition]:
    """Split one set for scoring."""
    pieces = partitions_of(columns.added_to(embeddings))
    return [Partition(name, number, piece, columns) for number, piece in enumerate(pieces)]


def audit_partitions(sets: Mapping[str, EmbeddingFiles], columns: Mapping[str, Columns]) -> list[Partition]:
    """Split the sets of an audit, and number the partitions across all of them."""
    partitions: list[Partition] = []
    for name, embeddings in sets.items():
        removed = frozenset(
            id_ for id_, edit in embeddings.edits.items() if edit is None and not embeddings.is_filtered
        )
        edits = {id_: edit for id_, edit in embeddings.edits.items() if id_ not in removed}
        for piece in partitions_of(columns[name].added_to(replace(embeddings, columns=(STATS_COLUMN,), edits=edits))):
            partitions.append(Partition(name, len(partitions), piece, columns[name], removed))
    return partitions
