"""Answers the threshold dialog: where its slider can stop, and which images lie on each side of a stop."""

import math

import numpy as np
import pyarrow as pa

from gric_ray.results.layout import SCORES
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import NONE_DECIDED, ResultQueries, Row

_STOPS, _IMAGES_PER_SIDE = 200, 8


def slider_stops(queries: ResultQueries, asked: Filter, decided: pa.Table) -> Row:
    """Return scores to stop at, worst first and densest there; and `now`, the stop at which the flags end."""
    asked = asked.from_score()
    count, flagged = queries.counts(asked, decided).values()
    if not count:
        return {"stops": None, "now": 0}
    ranks = np.unique([*np.geomspace(1, count, _STOPS).round(), max(flagged, 1)])
    sql = f"SELECT quantile_disc({asked.threshold_score}, ?) AS stops FROM chosen"
    stops = np.array(queries.rows(asked, decided, sql, [(1 - (ranks - 0.5) / count).tolist()])[0]["stops"])
    if asked.part == SCORES:  # no false-alarm rate can part images that have the same p-value
        rows = queries.rows(asked, decided, "SELECT min(ood_score) AS score FROM chosen GROUP BY p_value ORDER BY 1")
        lowest = np.array([row["score"] for row in rows])
        stops = lowest[np.searchsorted(lowest, stops, side="right") - 1]
    distinct = np.unique(stops)[::-1].tolist()
    return {"stops": distinct, "now": distinct.index(stops[np.searchsorted(ranks, flagged)])}


def around_threshold(queries: ResultQueries, asked: Filter, decided: pa.Table) -> Row:
    """Count the images from the filter's threshold up, and return a few on each side of it.

    For scores, `rate` is the false-alarm rate that flags them, and `flagged_at_rate` is how many it flags in the
    whole sets. That can be more than `count` where filters hide some, or the sets were adapted separately.
    """
    score, every = asked.threshold_score, asked.from_score()

    def side(condition: str, order: str) -> list[Row]:
        sql = f"SELECT {queries.shown(asked)} FROM chosen WHERE {score} {condition} ? ORDER BY {score} {order}, id"
        return queries.rows(every, decided, f"{sql} LIMIT {_IMAGES_PER_SIDE}", [asked.least])

    count = queries.counts(asked, decided)["images"]
    found = {"count": count, "above": side(">=", "ASC")[::-1], "below": side("<", "DESC")}
    if asked.part == SCORES and count:
        p_value = queries.rows(asked, decided, "SELECT max(p_value) AS p FROM chosen")[0]["p"]
        rate = math.ceil(p_value * 1e7) / 1e7  # rounded up, so that the last image stays flagged
        sql = "SELECT count(*) AS n FROM chosen WHERE p_value <= ?"
        found |= {"rate": rate, "flagged_at_rate": queries.rows(asked.whole, NONE_DECIDED, sql, [rate])[0]["n"]}
    return found
