"""Merges pairwise links into groups of duplicates, and picks the best copy of each group."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array

from gric_ray.data.rows import Array, hash_ids
from gric_ray.detection.fitting.near_duplicates import components

MEMBER = np.dtype([("key", np.int64), ("group", np.int64), ("equals", np.int64), ("score", np.float32)])
_MAX_HOPS = 4
_BEST_FIRST = [
    ("group", "ascending"),
    ("is_removed", "ascending"),
    ("faults", "ascending"),
    ("pixels", "descending"),
    ("bytes", "descending"),
]


def members_of(links: Array) -> Array:
    """Assign every row that has a copy to a duplicate group. Returns `MEMBER` records, sorted by key.

    `group` is the smallest key in the row's group, and `equals` the smallest key among its exact copies.
    """
    keys, ends = np.unique(np.column_stack([links["a"], links["b"]]), return_inverse=True)
    ends, scores = ends.reshape(-1, 2), np.zeros(len(keys), np.float32)
    if not len(keys):
        return np.zeros(0, MEMBER)
    np.maximum.at(scores, ends, links["score"][:, None])
    equals = _first_with_same(components(ends[links["score"] == 1], len(keys)))
    groups = _bounded_components(equals[ends[links["score"] < 1]], len(keys))[equals]
    members = np.zeros(len(keys), MEMBER)
    members["key"], members["group"], members["equals"], members["score"] = keys, keys[groups], keys[equals], scores
    return members[np.bincount(groups)[groups] > 1]


def _first_with_same(numbers: Array) -> Array:
    """Return, for each element, the index of the first element with the same value."""
    _, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    return np.asarray(firsts[places])


def _bounded_components(pairs: Array, count: int) -> Array:
    """Group linked rows, but cut a long chain of small steps, such as a video's frames, into several groups."""
    groups = _first_with_same(components(pairs, count))
    is_unassigned = np.bincount(groups)[groups] > _MAX_HOPS + 1
    graph = coo_array((np.ones(2 * len(pairs), bool), (pairs.T.ravel(), pairs.T[::-1].ravel())), (count, count)).tocsr()
    for first in np.flatnonzero(is_unassigned).tolist():
        reached = [first] * bool(is_unassigned[first])
        for _ in range(_MAX_HOPS + 1):
            groups[reached], is_unassigned[reached] = first, False
            near = {int(row) for at in reached for row in graph.indices[graph.indptr[at] : graph.indptr[at + 1]]}
            reached = [row for row in near if is_unassigned[row]]
    return groups


def choose_best_copies(members: pa.Table) -> pa.Table:
    """Pick the copy to keep in each group, and return every member's duplicate findings, sorted by key.

    `members` has the columns of `MEMBER`, plus set, id, label, is_removed, faults, pixels and bytes.
    """
    table = members.sort_by([*_BEST_FIRST, ("key", "ascending")])
    best = table.take(_first_with_same(table["group"].to_numpy()))
    counts = table.group_by("group").aggregate([("set", "count_distinct"), ("label", "count_distinct")])
    counts = counts.take(pc.index_in(table["group"], counts["group"]))
    names = pc.binary_join_element_wise(best["set"], best["id"], "/").to_pylist()
    findings = {
        "key": table["key"],
        "duplicate_group": pa.array([f"{number:016x}" for number in hash_ids(names).tolist()], pa.string()),
        "is_duplicate": pc.not_equal(table["key"], best["key"]),
        "duplicate_score": table["score"].cast(pa.float64()),
        "best_set": best["set"],
        "best_id": best["id"],
        "is_leak": pc.greater(counts["set_count_distinct"], 1),
        "is_label_conflict": pc.greater(counts["label_count_distinct"], 1),
        "is_exact": pc.equal(table["equals"], best["equals"]),
    }
    return pa.table(findings).sort_by("key")
