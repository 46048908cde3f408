"""Finds each image's nearest trusted image, and clusters flagged images into groups that words describe."""

import itertools
import operator
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from gric_ray.data.rows import Array, Batch, Rows, l2_normalise
from gric_ray.detection.detector import Lexicon

MAX_GROUPS = 6
_IMAGES_PER_GROUP = 10
_WORDS_PER_NAME = 3
_MIN_SEPARATION = 0.45


@dataclass(frozen=True)
class Group:
    """Similar flagged images. `words` are those of the lexicon that are nearest to their centre."""

    words: tuple[str, ...]
    share: float
    ids: list[str]  # most typical first
    centre: Array  # the mean of its unit-length embeddings


def fetch(rows: Rows, ids: Collection[str]) -> Batch:
    """Return the rows with these ids, in id order."""
    wanted = frozenset(ids)

    def chosen(batch: Batch) -> list[Batch]:
        return [batch[np.array([id_ in wanted for id_ in batch.ids], dtype=bool)]]

    found = Batch.concatenate(rows.reduce(chosen, operator.add))
    return found[np.unique(found.ids, return_index=True)[1]]


def nearest(trusted: Rows, queries: Array, own_ids: Array) -> Array:
    """Return the id of each query's nearest trusted image by cosine, other than its own in `own_ids`; or None."""
    directions = l2_normalise(queries).astype(np.float32)

    def best(batch: Batch) -> tuple[Array, Array]:
        cosines = np.full((len(directions), len(batch) + 1), -2.0, np.float32)
        cosines[:, 1:] = directions @ batch.features.T / np.linalg.norm(batch.features, axis=1)
        position = {id_: column for column, id_ in enumerate(batch.ids, 1)}
        cosines[np.arange(len(own_ids)), [position.get(id_, 0) for id_ in own_ids]] = -2
        return cosines.max(axis=1), np.array([None, *batch.ids], dtype=object)[cosines.argmax(axis=1)]

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return np.maximum(a[0], b[0]), np.where(a[0] >= b[0], a[1], b[1])

    return trusted.reduce(best, better)[1]


def _separation(a: Array, b: Array) -> float:
    """Return the squared distance between two clusters' centres, over that of their members to their own."""
    within = (len(a) * a.var(axis=0).sum() + len(b) * b.var(axis=0).sum()) / (len(a) + len(b))
    return float(((a.mean(axis=0) - b.mean(axis=0)) ** 2).sum() / max(within, 1e-12))


def groups(flagged: Batch, lexicon: Lexicon | None) -> list[Group]:
    """Cluster images with k-means, largest first. Clusters that are close, or share their nearest words, are merged."""
    from sklearn.cluster import KMeans  # slow to import, and workers import this module

    directions = l2_normalise(flagged.features)
    with warnings.catch_warnings(action="ignore"):  # fewer distinct images than clusters is fine
        count = int(np.clip(len(flagged) // _IMAGES_PER_GROUP, 1, MAX_GROUPS))
        clusters = KMeans(count, n_init=3, random_state=0).fit_predict(directions)

    for first, second in itertools.combinations(np.unique(clusters), 2):
        a, b = directions[clusters == first], directions[clusters == second]
        if len(a) and len(b) and _separation(a, b) < _MIN_SEPARATION:
            clusters[clusters == second] = first

    def words(members: Array) -> tuple[str, ...]:
        if lexicon is None:
            return ()
        order = np.argsort(-(lexicon.embeddings @ directions[members].mean(axis=0)))[: 4 * _WORDS_PER_NAME]
        return tuple(dict.fromkeys(lexicon.words[row] for row in order))[:_WORDS_PER_NAME]

    joined: dict[tuple[str, ...], list[int]] = {}
    for cluster in np.unique(clusters):
        name = words(clusters == cluster)
        twin = next((other for other in joined if name and (other[0] == name[0] or set(other) == set(name))), None)
        joined.setdefault(twin or name or (str(cluster),), []).append(cluster)
    found = []
    for members in (np.isin(clusters, some) for some in joined.values()):
        typical = np.argsort(-(directions[members] @ directions[members].mean(axis=0)))
        found.append(
            Group(
                words(members),
                float(members.mean()),
                flagged.ids[members][typical].tolist(),
                directions[members].mean(axis=0),
            )
        )
    return sorted(found, key=lambda group: -group.share)
