"""report.html: one self-contained page whose size does not grow with the run."""

import os
from collections.abc import Callable
from typing import Any

import jinja2

from gric_ray import files
from gric_ray.detector import Detector
from gric_ray.embeddings.stored import EmbeddingFiles
from gric_ray.errors import InputError
from gric_ray.fitting.rows import Rows
from gric_ray.reporting import plots
from gric_ray.reporting.findings import gather_findings
from gric_ray.storage.output import Output


def report(folder: str | os.PathLike[str]) -> str:
    """Write the report of a finished job again, without Ray. Returns its path."""
    output = Output.at(folder)
    run = output.run()
    if "detector" not in run:
        raise InputError(f"{output.root} holds embeddings and no scores, so there is nothing to report")
    write_report(output, run, Detector.load(output.detector), lambda embeddings: embeddings)
    return output.report


def write_report(
    output: Output, run: dict[str, Any], detector: Detector, reader: Callable[[EmbeddingFiles], Rows]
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
    page = templates.get_template("report.html.jinja").render(
        run=run,
        detector=detector,
        spectrum=plots.spectrum(detector.mask),
        **gather_findings(output, run, detector, reader),
    )
    files.write(output.report, page.encode(errors="backslashreplace"))
