"""Formats what a command prints when it is done."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from gric_ray.auditing.boxes.findings import FAULTS
from gric_ray.auditing.findings import KINDS
from gric_ray.auditing.label_report import LabelReport
from gric_ray.auditing.quality import FLAGS
from gric_ray.detection.verdicts.changes import describe
from gric_ray.detection.verdicts.whole_set import Verdict
from gric_ray.wording import counted

if TYPE_CHECKING:
    from gric_ray.api import Result

_PERCENT = ("auroc", "fpr95", "accuracy")


def of_rows(rows: Sequence[dict[str, Any]]) -> str:
    """Format rows as a table, with metrics in percent."""

    def cell(column: str, value: Any) -> str:
        if value is None:
            return ""
        return (
            f"{100 * value:.1f}"
            if column.endswith(_PERCENT)
            else f"{value:g}"
            if isinstance(value, float)
            else str(value)
        )

    columns = list(dict.fromkeys(column for row in rows for column in row))
    headings = [f"{column} %" if column.endswith(_PERCENT) else column for column in columns]
    return _table([[cell(column, row.get(column)) for column in columns] for row in rows], headings)


def of_job(result: "Result") -> str:
    """Summarise a finished job: its sets, findings, metrics and timings."""
    run = result.run
    # Earlier days are for `gric-ray history`.
    run = run | {"sets": {n: r for n, r in run["sets"].items() if n in run["latest"] or not r.get("date")}}
    sections = [_sets(run), _findings(run), _boxes(run), _labels(run), _metrics(run), _time(run)]
    if "detector" in run or "audits" in run:
        sections.append(f"Report: {result.folder}/report.html\nReview: gric-ray review {shlex.quote(result.folder)}")
    return "\n" + "\n\n".join(filter(None, sections))


def of_history(days: Sequence[dict[str, Any]]) -> str:
    def cells(day: dict[str, Any]) -> list[str]:
        verdict = {"normal": "normal", "strays": "ABNORMAL", "shift": "ABNORMAL, shifted"}.get(day["kind"], "")
        keys = ("strays_estimate", "strays_at_least", "expected_false_flags")
        numbers = [f"{day['p_value']:.2g}", *(f"{day[key]:,.0f}" for key in keys)] if verdict else [""] * 4
        counts = f"{day['scored']:,}", f"{day['flagged']:,}"
        return [day["set"], day["date"] or "", *counts, verdict, *numbers, day["new_kinds"] or ""]

    headings = ["set", "date", "scored", "flagged", "verdict", "p", "strays", "at least", "false flags", "new kinds"]
    return _table([cells(day) for day in days], headings) if days else "No set has been checked here."


def of_cleaning(rows: Sequence[dict[str, Any]], *, dry_run: bool) -> str:
    if not rows:
        return "Nothing to delete."
    cells = [[row["folder"], f"{row['files']:,}", f"{row['bytes'] / 1e6:,.1f}"] for row in rows]
    verb, size = "Would delete" if dry_run else "Deleted", sum(row["bytes"] for row in rows)
    return f"{_table(cells, ['folder', 'files', 'MB'])}\n{verb} {size / 1e6:,.1f} MB."


def _table(rows: Sequence[Sequence[str]], headings: Sequence[str]) -> str:
    return tabulate(rows, headings, disable_numparse=True, colalign=["left"] + ["right"] * (len(headings) - 1))


def _sets(run: dict[str, Any]) -> str:
    columns = [
        c for c in ("listed", "scored", "failed", "ignored", "flagged") if any(c in r for r in run["sets"].values())
    ]
    rows = [[name, *(f"{record[c]:,}" if c in record else "" for c in columns)] for name, record in run["sets"].items()]
    lines = [_table(rows, ["set", *columns])]
    if detector := run.get("detector"):
        promise = f"about {100 * detector['false_alarm_rate']:g}% of normal images are flagged by chance"
        if share := next(filter(None, (record.get("false_discovery_rate") for record in run["sets"].values())), None):
            promise = f"up to {100 * share:g}% of a checked set's flags are expected to be false"
        lines.append(f"Flagged by {detector['detectors'][0]}; {promise}.")
    for name, record in run["sets"].items():
        if "verdict" in record:
            verdict = Verdict(**record["verdict"])
            lines.append(f"{name}: {verdict}. {_flags(record['flagged'], verdict)}")
            lines += [f"  {describe(verdict.changes)}"] * bool(verdict.changes)
            lines += [f"  New: {g['flagged']:,} like {g['name']}" for g in record.get("groups", []) if g.get("is_new")]
    for name, record in run["sets"].items():
        lines += [f"{count:,} failed in {name}: {cause}" for cause, count in list(record["failures"].items())[:3]]
    return "\n".join(lines)


def _flags(flagged: int, verdict: Verdict) -> str:
    """Say how many images were flagged, and how that compares with chance."""
    if not flagged:
        return "No image flagged."
    start, by_chance = f"{counted(flagged, 'image')} flagged", round(verdict.expected_false_flags)
    if by_chance >= flagged:
        return f"{start}, as expected by chance."
    if not by_chance:
        return f"{start}; chance alone would flag hardly any."
    return f"{start}; chance alone would flag about {by_chance:,}."


def _findings(run: dict[str, Any]) -> str:
    audits = {name: record for name, record in run.get("audits", {}).items() if name in run["sets"]}

    def cells(kind: str) -> list[str]:
        return [
            f"{r['findings'].get(kind, 0):,}" if r["has_pixels"] or kind != "quality" else "" for r in audits.values()
        ]

    of_labels = () if all("boxes" in record for record in audits.values()) else ("stray", "wrong_label")
    usual = (*of_labels, "duplicate", "quality", *["leak"] * (len(audits) > 1))
    shown = [kind for kind in KINDS if kind in usual or any(r["findings"].get(kind) for r in audits.values())]
    rows = [["- " * (kind in FLAGS) + KINDS[kind].title.lower(), *cells(kind)] for kind in shown]
    rows.append(["clean", *(f"{record['clean']:,}" for record in audits.values())])
    return _table(rows, ["found", *audits]) if audits else ""


def _boxes(run: dict[str, Any]) -> str:
    counts = {
        n: record["boxes"] for n, record in run.get("audits", {}).items() if n in run["sets"] and "boxes" in record
    }
    rows = [["given", *(f"{sum(some['classes'].values()):,}" for some in counts.values())]]
    for fault, title in FAULTS.items():
        if any(found := [some["findings"].get(fault, 0) for some in counts.values()]):
            rows.append([title.lower(), *(f"{count:,}" for count in found)])
    rows.append(["suspects to review", *(f"{some['suspects']:,}" for some in counts.values())])
    return _table(rows, ["boxes", *counts]) if counts else ""


def _labels(run: dict[str, Any]) -> str:
    audits = {name: record for name, record in run.get("audits", {}).items() if name in run["sets"]}
    return "\n".join(
        f"Labels of {name}: " + "\n  ".join(LabelReport.from_json(record["label_report"]).sentences())
        for name, record in audits.items()
        if "label_report" in record
    )


def _metrics(run: dict[str, Any]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in (row for row in run.get("metrics", []) if row["set"] in run["sets"]):
        cells.setdefault(row["detector"], {})[row["set"]] = f"{100 * row['auroc']:.1f} / {100 * row['fpr95']:5.1f}"
    sets = list(dict.fromkeys(name for row in cells.values() for name in row))
    rows = [[detector, *(row.get(name, "") for name in sets)] for detector, row in cells.items()]
    lines = [_table(rows, ["AUROC / FPR95 %", *sets])] if rows else []
    if (accuracy := run["sets"].get("id_test", {}).get("accuracy")) is not None:
        lines.append(f"ID accuracy: {accuracy:.1%}")
    return "\n".join(lines)


def _time(run: dict[str, Any]) -> str:
    stages = dict(run["timings"])
    total = stages.pop("total")
    lines = [f"Took {total:.0f} s: " + ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items()) + "."]
    if encoding := run.get("encoding"):
        busy = {
            stage: encoding["worker_seconds"].get(stage, 0) for stage in ("reading", "decoding", "model", "writing")
        }
        shares = ", ".join(f"{stage} {seconds / (sum(busy.values()) or 1):.0%}" for stage, seconds in busy.items())
        pool = counted(encoding["actors"], f"{encoding['device'].upper()} actor")
        limit = "the model" if encoding["limit"] == "model" else encoding["limit"]
        lines.append(
            f"Encoded {counted(encoding['images'], 'image')} at {encoding['images_per_second']:,.1f} a second on "
            f"{pool} ({shares}). The bottleneck was {limit}."
        )
    elif "encoding" in run and not run.get("altered_copies"):
        lines.append("Encoded nothing: every embedding was already stored.")
    if copies := run.get("altered_copies"):
        lines.append(f"The fit encoded an altered copy of {counted(copies, 'trusted image')}, to tolerate re-saving.")
    return "\n".join(lines)
