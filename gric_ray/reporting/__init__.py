"""Writes report.html: one self-contained page, whose size does not grow with the number of images."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jinja2

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Rows
from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.changes import describe
from gric_ray.errors import InputError
from gric_ray.reporting.audit import gather_audit
from gric_ray.reporting.boxes import gather_boxes
from gric_ray.reporting.scores import gather_scores
from gric_ray.results.failures import examples_of
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT
from gric_ray.results.staleness import out_of_date
from gric_ray.results.writer import FolderWriter


def report(folder: str | os.PathLike[str]) -> str:
    """Write the report of a finished job again, without Ray. Returns its path."""
    opened = ResultFolder.finished(folder)
    manifest = opened.manifest
    if not manifest.results:
        raise InputError(f"{opened.root} holds embeddings and no scores, so there is nothing to report")
    notes = tuple(dict.fromkeys([*manifest.run.notes, *out_of_date(opened, opened.result_sets)]))
    opened = replace(opened, manifest=replace(manifest, run=replace(manifest.run, notes=notes)))
    write_report(opened, Detector.load(opened.layout.detector) if manifest.scored else None, lambda rows: rows)
    return opened.layout.report


def write_report(folder: ResultFolder, detector: Detector | None, reader: Callable[[EmbeddingFiles], Rows]) -> None:
    """Gather what the page shows, and write it. `reader` says where the passes over embeddings run."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": "{:,.0f}".format, "percent": lambda share: f"{100 * share:.1f}"}
    templates.filters["in_words"] = describe
    manifest = folder.manifest
    scores: dict[str, Any] = gather_scores(folder, detector, reader) if detector else {"notes": manifest.run.notes}
    shown = {**manifest.audits, **scores.get("overview", {})}
    page = templates.get_template("report.html.jinja").render(
        run=manifest.run,
        audits=manifest.audits,
        detector=detector,
        audit=gather_audit(folder.results[AUDIT], manifest.audits) if manifest.audits else None,
        boxes=gather_boxes(folder),
        failures=[
            (name, record.failures, examples_of(folder.errors_of(name, record)))
            for name, record in sorted(shown.items())
            if record.failed
        ],
        **scores,
    )
    FolderWriter.write_report(folder, page)
