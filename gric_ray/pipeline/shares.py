"""The pieces in which an audit reads its sets. A row's key is its share's number and its place in that share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gric_ray.decoding.looks import LOOKS_COLUMN
from gric_ray.embeddings.stored import EmbeddingFiles, Failure, in_shares
from gric_ray.fitting.rows import Array, Batch
from gric_ray.sources.columns import Columns


@dataclass(frozen=True)
class Share:
    set_name: str
    number: int
    embeddings: EmbeddingFiles
    columns: Columns
    removed: frozenset[str]  # by a review. They still get their findings, and no jury is fitted on them.

    def read(self) -> tuple[Batch, list[Failure]]:
        batches, failures = zip(*self.embeddings.read(), strict=True)
        return Batch.concatenate(batches), [failure for some in failures for failure in some]

    def keys(self, count: int) -> Array:
        return np.arange(count) + (self.number << 32)

    def span(self, keys: Array) -> slice:
        """Where this share's are among sorted `keys`."""
        return slice(*np.searchsorted(keys, [self.number << 32, self.number + 1 << 32]).tolist())


def shares_of(sets: Mapping[str, EmbeddingFiles], columns: Mapping[str, Columns]) -> list[Share]:
    shares: list[Share] = []
    for name, embeddings in sets.items():
        removed = frozenset(id_ for id_, edit in embeddings.edits.items() if edit is None and not embeddings.is_sifted)
        edits = {id_: edit for id_, edit in embeddings.edits.items() if id_ not in removed}
        for piece in in_shares(columns[name].beside(replace(embeddings, columns=(LOOKS_COLUMN,), edits=edits))):
            shares.append(Share(name, len(shares), piece, columns[name], removed))
    return shares
