"""Merges pairwise links into groups of duplicates and into scenes, and picks the best copy of each group."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array

from gric_ray.auditing.duplicate_pairs import SAME_SCENE
from gric_ray.data.rows import Array, hash_ids
from gric_ray.detection.fitting.near_duplicates import components

MEMBER = np.dtype([*((name, np.int64) for name in ("key", "scene", "group", "equals")), ("score", np.float32)])
_MAX_HOPS = 4
_BEST_FIRST = [
    ("group", "ascending"),
    ("is_removed", "ascending"),
    ("faults", "ascending"),
    ("pixels", "descending"),
    ("bytes", "descending"),
]


def members_of(links: Array) -> Array:
    """Assign every linked row to a scene and a duplicate group. Returns `MEMBER` records, sorted by key.

    Each of `scene`, `group` and `equals` (the exact copies) is named by its smallest key. A row may be alone in its
    group. A scene is never cut, so that no split can part two linked images.
    """
    keys, ends = np.unique(np.column_stack([links["a"], links["b"]]), return_inverse=True)
    ends, members = ends.reshape(-1, 2), np.zeros(len(keys), MEMBER)
    if not len(keys):
        return members
    is_exact, is_copy = links["score"] == 1, links["score"] != SAME_SCENE
    equals = _first_with_same(components(ends[is_exact], len(keys)))
    members["key"], members["equals"] = keys, keys[equals]
    members["group"] = keys[_bounded_components(equals[ends[is_copy & ~is_exact]], len(keys))[equals]]
    members["scene"] = keys[_first_with_same(components(ends, len(keys)))]
    np.maximum.at(members["score"], ends, links["score"][:, None])
    return members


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
    """Pick the copy to keep in each group, and return every member's findings on copies and scenes, sorted by key.

    `members` has the columns of `MEMBER`, plus set, id, label, is_removed, faults, pixels and bytes.
    """
    table = members.sort_by([*_BEST_FIRST, ("key", "ascending")])
    best, first_of_scene = (table.take(_first_with_same(table[name].to_numpy())) for name in ("group", "scene"))
    of_copies = {
        "duplicate_group": _group_names(best, ""),
        "duplicate_score": table["score"].cast(pa.float64()),
        "best_set": best["set"],
        "best_id": best["id"],
    }
    has_copy = _differ(table["key"], table["group"])
    findings = {name: pc.if_else(has_copy, column, None) for name, column in of_copies.items()} | {
        "key": table["key"],
        "is_duplicate": pc.not_equal(table["key"], best["key"]),
        "is_exact": pc.equal(table["equals"], best["equals"]),
        "is_label_conflict": _differ(pc.if_else(table["is_removed"], None, table["label"]), table["group"]),
        "scene_group": _group_names(first_of_scene, "scene of "),
        "is_same_scene": _differ(table["group"], table["scene"]),
        "is_leak": _differ(table["set"], table["scene"]),
        "has_copy_in_other_set": _differ(table["set"], table["group"]),
    }
    return pa.table(findings).sort_by("key")


def _differ(values: pa.ChunkedArray, groups: pa.ChunkedArray) -> pa.ChunkedArray:
    """Tell, for each row, whether its group has more than one value. Nulls do not count."""
    counts = pa.table({"group": groups, "value": values}).group_by("group").aggregate([("value", "count_distinct")])
    return pc.greater(counts["value_count_distinct"], 1).take(pc.index_in(groups, counts["group"]))


def _group_names(images: pa.Table, prefix: str) -> pa.Array:
    """Name groups after an image of each, so that a name does not depend on the rest of the collection."""
    names = pc.binary_join_element_wise(images["set"], images["id"], "/").to_pylist()
    return pa.array([f"{number:016x}" for number in hash_ids(prefix + name for name in names).tolist()], pa.string())
