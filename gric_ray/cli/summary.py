"""What a command prints when it is done."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from gric_ray.verdicts.sets import Verdict

if TYPE_CHECKING:
    from gric_ray.api import Result

_PERCENT = ("auroc", "fpr95", "accuracy")


def of_rows(rows: Sequence[dict[str, Any]]) -> str:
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
    run = result.run
    sections = [_sets(run), _metrics(run), _time(run)]
    if "detector" in run:
        sections.append(f"Report: {result.folder}/report.html")
    return "\n" + "\n\n".join(filter(None, sections))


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
            false = f" About {verdict.expected_false_flags:,.0f} of its {record['flagged']:,} flags are false alarms."
            lines.append(f"{name}: {verdict}." + false * bool(record["flagged"]))
    for name, record in run["sets"].items():
        lines += [f"{count:,} failed in {name}: {cause}" for cause, count in list(record["failures"].items())[:3]]
    return "\n".join(lines)


def _metrics(run: dict[str, Any]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in run.get("metrics", []):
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
        pool = f"{encoding['actors']} {encoding['device'].upper()} actor" + "s" * (encoding["actors"] > 1)
        limit = "the model" if encoding["limit"] == "model" else encoding["limit"]
        lines.append(
            f"Encoded {encoding['images']:,} images at {encoding['images_per_second']:,.1f} a second on "
            f"{pool} ({shares}). The limit was {limit}."
        )
    elif "encoding" in run:
        lines.append("Encoded nothing: every embedding was already stored.")
    return "\n".join(lines)
