"""Makes one page of images in each of the review's orders."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.rows import Array
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.open_result import OpenResult
from gric_ray.reviewing.queries import PAGE_ROWS, Row

MAX_FOUND = 600  # by a similarity search that comes in one page


class Page(NamedTuple):
    images: list[Row]
    next: Row | None  # what to add to the query for the following page
    order: str  # the one that was used: score, group, learned or similarity
    note: str | None = None


def by_score(result: OpenResult, asked: Filter, decided: pa.Table, after: tuple[float, str] | None = None) -> Page:
    rows = result.queries.page(asked, decided, after)
    following = {"rank": repr(rows[-1]["rank"]), "tie": rows[-1]["tie"]} if len(rows) == PAGE_ROWS else None
    return Page(rows, following, "group" if asked.by_group else "score")


def learned(
    result: OpenResult, asked: Filter, decided: pa.Table, offset: int, fixed: Callable[[], Page], patience: float | None
) -> Page:
    """Return the `fixed` page where there is nothing to learn: for other findings than strays, or with no decisions."""
    if not asked.by_stray_score or asked.decision not in ("", "none"):
        return fixed()
    order, sets = result.learned_order(asked.part, asked.set), result.queries.sets_of(asked.part, asked.set)
    if not pc.any(pc.is_in(decided["set"], pa.array(sets))).as_py():
        return fixed()
    if problem := order.wait_until_ready(patience):
        return fixed()._replace(note=f"These are ordered by score, not by your decisions: {problem}.")
    hashes = order.hashes(asked, decided, offset + PAGE_ROWS + 1)[offset:]
    following = {"offset": offset + PAGE_ROWS} if len(hashes) > PAGE_ROWS else None
    return Page(order.prepared.rows(hashes[:PAGE_ROWS]), following, "learned")


def like_vector(result: OpenResult, asked: Filter, decided: pa.Table, vector: Array, *, is_paged: bool) -> Page:
    rows = result.search.nearest(asked, decided, vector, PAGE_ROWS if is_paged else MAX_FOUND)
    return Page(rows, {} if is_paged and len(rows) == PAGE_ROWS else None, "similarity")


def like_text(result: OpenResult, asked: Filter, decided: pa.Table, text: str, *, is_paged: bool) -> Page:
    page = like_vector(result, asked, decided, result.search.of_text(text), is_paged=is_paged)
    best = [(row["set"], row["id"]) for row in page.images]
    if best and not asked.without and not result.search.shows(asked.part, best, text):
        return page._replace(note=f"Nothing here is close to “{text}”. These are only the least unlike it.")
    return page
