"""Picks what the report shows of an audit: a few images of each kind of finding."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.findings import KINDS
from gric_ray.auditing.quality import FLAGS
from gric_ray.reporting.pictures import thumbnails
from gric_ray.results.folder import ResultSet
from gric_ray.results.records import AuditRecord

_CARDS, _CARDS_PER_QUALITY_FLAG = 18, 3
_SHOWN = ["id", "reason", "is_duplicate", "best_set", "best_id"]


def gather_audit(results: Mapping[str, ResultSet], audits: Mapping[str, AuditRecord]) -> dict[str, Any]:
    """Return the variables of the audit's template."""
    worst = _worst(results)
    worst["quality"] = list({(card["set"], card["id"]): card for flag in FLAGS for card in worst[flag]}.values())
    wanted = defaultdict[str, set[str]](set)
    for card in (card for cards in worst.values() for card in cards):
        wanted[card["set"]].add(card["id"])
        if card["is_duplicate"]:
            wanted[card["best_set"]].add(card["best_id"])
    pictures = {}
    for name, record in audits.items():
        pictures[name] = thumbnails(results[name], wanted[name].union(*(g.examples for g in record.groups or ())))
    counts = {kind: sum(record.findings.get(kind, 0) for record in audits.values()) for kind in KINDS}
    unjudged = ("stray", "wrong_label", "label_conflict") if all(record.boxes for record in audits.values()) else ()
    parts = [
        {"kind": kind, "title": KINDS[kind].title, "count": counts[kind], "cards": worst[kind]}
        for kind in KINDS
        if kind not in FLAGS and (kind != "leak" or len(audits) > 1) and kind not in unjudged
    ]
    quality_counts = [f"{counts[flag]:,} {KINDS[flag].title.lower()}" for flag in FLAGS if counts[flag]]
    return {"parts": parts, "pictures": pictures, "quality_counts": quality_counts}


def _worst(results: Mapping[str, ResultSet]) -> dict[str, list[dict[str, Any]]]:
    """Choose each kind's cards: the least certain copies, which are the ones to check, and else the worst images."""
    best: dict[str, pa.Table] = {}
    for name, result in results.items():
        for table in result.tables():
            for key, kind in KINDS.items():
                flags, is_copy = kind.among(table), kind.score == "duplicate_score"
                shown = flags & np.asarray(table["is_duplicate"]) if key in ("duplicate", "label_conflict") else flags
                if key == "leak":  # a best copy is shown beside its duplicate
                    shown = flags & np.asarray(pc.or_(table["is_duplicate"], pc.is_null(table["duplicate_group"])))
                if key == "stray":
                    shown = flags | np.asarray(pc.and_(table["is_clean"], pc.greater(table["stray_score"], 1)))
                more = {"set": pa.repeat(name, len(table)), "is_flagged": flags}
                more["rank"] = pc.multiply(table[kind.score], 1 if is_copy else -1)
                if key == "same_scene":  # so that the shots of a scene stand side by side
                    more["rank"] = table["scene_group"] if flags.any() else pa.nulls(len(table), pa.string())
                rows = pa.table({column: table[column] for column in _SHOWN} | more).filter(shown)
                rows = pa.concat_tables([rows, *([best[key]] if key in best else [])])
                order = [("is_flagged", "descending"), ("rank", "ascending"), ("id", "ascending")]
                best[key] = rows.sort_by(order)[: _CARDS_PER_QUALITY_FLAG if key in FLAGS else _CARDS].combine_chunks()
    return {key: table.to_pylist() for key, table in best.items()}
