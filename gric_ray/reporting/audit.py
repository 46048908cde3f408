"""Picks what the report shows of an audit: a few images of each kind of finding."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.findings import KINDS
from gric_ray.auditing.quality import FLAGS
from gric_ray.reporting.pictures import paths_of, thumbnails
from gric_ray.results.audits import read_findings
from gric_ray.results.folder import Output, Record
from gric_ray.results.images import Images

_CARDS, _A_SPOIL = 18, 3
_SHOWN = ["id", "reason", "is_duplicate", "best_set", "best_id"]


def gather_audit(output: Output, audits: dict[str, Record]) -> dict[str, Any]:
    worst = _worst(output, audits)
    worst["quality"] = list({(card["set"], card["id"]): card for flag in FLAGS for card in worst[flag]}.values())
    wanted = defaultdict[str, set[str]](set)
    for card in (card for cards in worst.values() for card in cards):
        wanted[card["set"]].add(card["id"])
        if card["is_duplicate"]:
            wanted[card["best_set"]].add(card["best_id"])
    pictures = {}
    for name, record in audits.items():
        ids = wanted[name].union(*(group["examples"] for group in record["groups"]))
        pictures[name] = thumbnails(
            Images.of(output, name, record), paths_of(output.folder("audit", name), record, ids)
        )
    counts = {kind: sum(record["findings"][kind] for record in audits.values()) for kind in KINDS}
    parts = [
        {"kind": kind, "title": KINDS[kind].title, "count": counts[kind], "cards": worst[kind]}
        for kind in KINDS
        if kind not in FLAGS and (kind != "leak" or len(audits) > 1)
    ]
    spoils = [f"{counts[flag]:,} {KINDS[flag].title.lower()}" for flag in FLAGS if counts[flag]]
    return {"parts": parts, "pictures": pictures, "spoils": spoils}


def _worst(output: Output, audits: dict[str, Record]) -> dict[str, list[dict[str, Any]]]:
    """Of copies it takes the least certain, which are the ones to check; of strays also the next after the flagged."""
    best: dict[str, pa.Table] = {}
    for name in audits:
        for table in read_findings(output, name):
            for key, kind in KINDS.items():
                flags, is_copy = kind.among(table), kind.score == "duplicate_score"
                shown = flags & np.asarray(table["is_duplicate"]) if is_copy else flags
                if key == "stray":
                    shown = flags | np.asarray(pc.and_(table["is_clean"], pc.greater(table["stray_score"], 1)))
                more = {"set": pa.repeat(name, len(table)), "is_flagged": flags}
                more["rank"] = pc.multiply(table[kind.score], 1 if is_copy else -1)
                rows = pa.table({column: table[column] for column in _SHOWN} | more).filter(shown)
                rows = pa.concat_tables([rows, *([best[key]] if key in best else [])])
                order = [("is_flagged", "descending"), ("rank", "ascending"), ("id", "ascending")]
                best[key] = rows.sort_by(order)[: _A_SPOIL if key in FLAGS else _CARDS].combine_chunks()
    return {key: table.to_pylist() for key, table in best.items()}
