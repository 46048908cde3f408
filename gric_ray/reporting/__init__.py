"""report.html: one self-contained page whose size does not grow with the run."""

import os
from collections.abc import Callable
from typing import Any

import jinja2

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import Rows
from gric_ray.detection.detector import Detector
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.reporting.audit import gather_audit
from gric_ray.reporting.scores import gather_scores
from gric_ray.results.failures import examples_of
from gric_ray.results.folder import Output


def report(folder: str | os.PathLike[str]) -> str:
    """Write the report of a finished job again, without Ray. Returns its path."""
    output = Output.at(folder)
    run = output.run()
    if "detector" not in run and "audits" not in run:
        raise InputError(f"{output.root} holds embeddings and no scores, so there is nothing to report")
    write_report(
        output, run, Detector.load(output.detector) if "detector" in run else None, lambda embeddings: embeddings
    )
    return output.report


def write_report(
    output: Output, run: dict[str, Any], detector: Detector | None, reader: Callable[[EmbeddingFiles], Rows]
) -> None:
    """`reader` says where passes over embeddings run."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": "{:,.0f}".format, "percent": lambda share: f"{100 * share:.1f}"}
    scores = gather_scores(output, run, detector, reader) if detector else {"notes": run["notes"]}
    shown = {*scores.get("overview", ()), *run.get("audits", ())} & run["sets"].keys()
    page = templates.get_template("report.html.jinja").render(
        run=run,
        detector=detector,
        audit=gather_audit(output, run["audits"]) if "audits" in run else None,
        failures={
            name: examples_of(output.folder("errors", name)) for name in sorted(shown) if run["sets"][name]["failed"]
        },
        **scores,
    )
    files.write(output.report, page.encode(errors="backslashreplace"))
