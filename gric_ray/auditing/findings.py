"""Builds an audit's findings table: a row for each image, with every score and flag and the reasons in words."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing import quality
from gric_ray.auditing.ensemble import STRAY_THRESHOLD, AuditScores, FoldEnsemble
from gric_ray.data.rows import UNLABELLED, Array, Batch

_TEXT, _NUMBER, _FLAG = pa.string(), pa.float64(), pa.bool_()
FINDINGS = pa.schema(
    {
        "id": _TEXT,
        "label": _TEXT,
        "is_clean": _FLAG,
        "reason": _TEXT,
        "stray_score": _NUMBER,
        "is_stray": _FLAG,
        "stray_group": _TEXT,
        "label_score": _NUMBER,
        "is_wrong_label": _FLAG,
        "suggested_label": _TEXT,
        "duplicate_group": _TEXT,
        "duplicate_score": _NUMBER,
        "is_duplicate": _FLAG,
        "best_set": _TEXT,
        "best_id": _TEXT,
        "scene_group": _TEXT,
        "is_same_scene": _FLAG,
        "is_leak": _FLAG,
        "is_label_conflict": _FLAG,
        "quality": pa.list_(_TEXT),
        "quality_score": _NUMBER,
    }
)
SCENE_COLUMNS = ("scene_group", "is_same_scene")


def name_in_findings(users_column: str) -> str:
    """Rename a kept column that clashes with a scene column. It cannot be refused, as earlier releases accept it."""
    return f"source_{users_column}" if users_column.lower() in SCENE_COLUMNS else users_column


@dataclass(frozen=True)
class Kind:
    """A kind of finding, and the columns that hold its flag and its score."""

    title: str
    flag: str  # a column, or an entry of `quality`
    score: str

    def among(self, table: pa.Table) -> Array:
        """Return a mask of the table's rows that have this finding."""
        if self.flag not in (*quality.FLAGS, "quality"):
            # An audit by an earlier release may lack the column.
            return np.asarray(table[self.flag]) if self.flag in table.column_names else np.zeros(len(table), bool)
        entries = table["quality"].combine_chunks()
        rows = np.asarray(pc.list_parent_indices(entries))
        chosen = rows if self.flag == "quality" else rows[np.asarray(pc.equal(entries.flatten(), self.flag))]
        return np.bincount(chosen, minlength=len(table)) > 0


KINDS = {
    "stray": Kind("Strays", "is_stray", "stray_score"),
    "wrong_label": Kind("Wrong labels", "is_wrong_label", "label_score"),
    "duplicate": Kind("Duplicates", "is_duplicate", "duplicate_score"),
    "same_scene": Kind("Shots of one scene", "is_same_scene", "duplicate_score"),
    "leak": Kind("Leaks between sets", "is_leak", "duplicate_score"),
    "label_conflict": Kind("Copies whose labels disagree", "is_label_conflict", "duplicate_score"),
    "quality": Kind("Bad pictures", "quality", "quality_score"),
} | {flag: Kind(flag.replace("_", " ").capitalize(), flag, "quality_score") for flag in quality.FLAGS}
_NOT_CLEAN = ("stray", "wrong_label", "duplicate", "label_conflict", "quality")

_QUALITY_REASONS = {
    "blank": "blank",
    "dark": "far darker than the rest",
    "overexposed": "overexposed",
    "blurred": "blurred",
    "tiny": "only {width} × {height} pixels",
    "odd_shape": "oddly shaped, {width} × {height}",
}


def own_findings(
    rows: Batch, audit_scores: AuditScores, image_stats: Array, baseline: quality.QualityBaseline
) -> pa.Table:
    """Compute the findings that do not depend on duplicates, and the columns that rank an image among its copies."""
    badness = baseline.badness(image_stats)
    quality_flags, is_unreadable = badness > 1, baseline.are_unreadable(image_stats)
    is_wrong = (audit_scores.label_scores > 0) & (audit_scores.suggested != rows.labels) & ~is_unreadable
    is_stray = (audit_scores.stray_scores > STRAY_THRESHOLD) & ~is_unreadable
    # Most strays also have a wrong label. Such an image is a stray if it would stand out under any label, and gets both
    # flags if that is borderline.
    score_without_label = audit_scores.stray_scores - audit_scores.label_share
    is_stray = np.where(is_wrong, score_without_label > STRAY_THRESHOLD / 2, is_stray)
    is_wrong &= score_without_label <= STRAY_THRESHOLD
    entries = np.array(quality.FLAGS)[np.nonzero(quality_flags)[1]]
    columns = {
        "id": pa.array(rows.ids, _TEXT),
        "label": pa.array(rows.labels, _TEXT, mask=rows.labels == UNLABELLED),
        "stray_score": audit_scores.stray_scores,
        "is_stray": is_stray,
        "label_score": pa.array(audit_scores.label_scores, from_pandas=True),
        "is_wrong_label": is_wrong,
        "suggested_label": pa.array(audit_scores.suggested, _TEXT),
        "quality": pa.ListArray.from_arrays(np.append(0, quality_flags.sum(axis=1).cumsum()), pa.array(entries, _TEXT)),
        "quality_score": pa.array(badness.max(axis=1), mask=image_stats["width"] == 0),
        "is_confident": audit_scores.is_confident,
        "faults": quality_flags.any(axis=1) * 2 + is_wrong,
    }
    return pa.table(columns | {name: image_stats[name].astype(np.int64) for name in ("width", "height", "bytes")})


def score_images(ensemble: FoldEnsemble | None, rows: Batch) -> AuditScores:
    """Score rows with the ensemble, or give neutral scores if the collection was too small to fit one."""
    unscored = AuditScores(*(np.full(len(rows), value) for value in (0.0, np.nan, None, 0.0, False)))
    return ensemble.judge(rows) if ensemble else unscored


def with_copies(own: pa.Table, copies: pa.Table, set_name: str) -> pa.Table:
    """Combine `own_findings` with the duplicate findings into a `FINDINGS` table.

    `copies` has a row for each image, which is all nulls if the image is alone in its scene.
    """
    columns = {name: table[name] for table in (own, copies) for name in table.column_names}
    columns |= {name: copies[name].fill_null(False) for name in copies.column_names if name.startswith("is_")}
    table = pa.table(columns)
    is_flagged = np.any([KINDS[kind].among(table) for kind in _NOT_CLEAN], axis=0)
    has_reason = is_flagged | np.asarray(table["is_leak"]) | np.asarray(table["is_same_scene"])
    reasons = np.full(len(table), None)
    reasons[has_reason] = [_reason(row, set_name) for row in table.filter(has_reason).to_pylist()]
    columns |= {"is_clean": ~is_flagged, "reason": pa.array(reasons, _TEXT), "stray_group": pa.nulls(len(table), _TEXT)}
    return pa.table([columns[name] for name in FINDINGS.names], schema=FINDINGS)


def with_decisions(findings: pa.Table, kept: Collection[str], removed: Collection[str]) -> pa.Table:
    """Overrule the findings of the images that a person has decided on. Their scores and duplicate groups stay."""
    if not (kept or removed):
        return findings
    is_kept, is_removed = (pc.is_in(findings["id"], pa.array(ids, _TEXT)) for ids in (kept, removed))
    columns = dict(zip(findings.column_names, findings.columns, strict=True))
    columns |= {flag: pc.and_not(findings[flag], is_kept) for flag in ("is_stray", "is_wrong_label", "is_duplicate")}
    columns["quality"] = pc.if_else(is_kept, pa.scalar([], FINDINGS.field("quality").type), findings["quality"])
    columns["is_clean"] = pc.or_(is_kept, pc.and_not(findings["is_clean"], is_removed))
    reasons = pc.if_else(pc.and_(is_removed, findings["is_clean"]), "removed by a decision", findings["reason"])
    columns["reason"] = pc.if_else(is_kept, None, reasons)
    return pa.table(columns, schema=FINDINGS)


def _reason(row: dict[str, Any], set_name: str) -> str:
    phrases = [_QUALITY_REASONS[flag].format(**row) for flag in row["quality"]]
    if row["is_stray"]:
        phrases.append("unlike the rest of the collection")
    if row["is_wrong_label"]:
        phrases.append(f"looks like {row['suggested_label']}, not {row['label']}")
    if row["is_duplicate"]:
        kind = "an exact copy" if row["is_exact"] else "a copy" if row["width"] else "a likely copy"
        phrases.append(f"{kind} of {row['best_id']}" + f" in {row['best_set']}" * (row["best_set"] != set_name))
    if row["has_copy_in_other_set"]:
        phrases += ["has a copy in another set"] * (row["best_set"] == set_name)
    elif row["is_same_scene"]:
        phrases.append(f"shows the same scene as {'an image in another set' if row['is_leak'] else 'another image'}")
    if row["is_label_conflict"]:
        phrases.append("a copy has another label")
    return "; ".join(phrases)


def count_findings(table: pa.Table) -> Counter[str]:
    """Count the images with each kind of finding, and those that were audited and are clean."""
    counts = Counter({name: int(kind.among(table).sum()) for name, kind in KINDS.items()})
    return counts + Counter(audited=len(table), clean=int(np.asarray(table["is_clean"]).sum()))
