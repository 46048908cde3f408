"""Makes room in a result folder for a job's scores or findings, and keeps those of earlier jobs."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.io import tables
from gric_ray.results import history
from gric_ray.results.folder import Output, Record, scored
from gric_ray.results.same_fit import fit_digest


def adopt_detector(
    output: Output,
    detector: Detector,
    sources: Mapping[str, str],
    changed: Collection[str],
    fitted_with: dict[str, Any] | None,
) -> Iterator[str]:
    """Scores of different fits never share a folder. Yields notes.

    The sets of `sources` are about to be scored. Their old scores go to history/ too where the new ones will not
    cover the same images on the same day. `fitted_with` are the fit's settings, or None if it was made elsewhere.
    """
    state = output.state()
    earlier, same_fit = scored(state.get("sets", {})), history.holds_fit(output, detector)
    parallel_map = parallel_map_for(sum(record["scored"] for record in earlier.values()))
    leaving = [
        name
        for name, record in earlier.items()
        if not same_fit or name in changed or sources.get(name, record["source"]) != record["source"]
    ]
    if leaving:
        entry = history.archive(output, leaving, parallel_map)
        what = "The earlier scores" if same_fit else "The earlier detector and its scores"
        yield f"{what} of {', '.join(leaving)} are now in {entry}."
    output.drop_scores([*leaving, *sources])
    detector.save(output.detector)
    output.remember(detector=fit_digest(detector), fitted_with=fitted_with)


def drop_audits(output: Output, basis: Record, shrunk: Collection[str]) -> Iterator[str]:
    """Makes room for an audit of `basis["sources"]`. Findings that it will not make again go to history/."""
    earlier, sources = output.state().get("audits", {}), basis["sources"]
    replaced = {name: record for name, record in earlier.items() if name in sources}
    if any(record["basis"] != basis or name in shrunk for name, record in replaced.items()):
        entry = history.archive_audits(output, replaced, parallel_map_for(sum(r["audited"] for r in replaced.values())))
        yield f"The earlier findings of {', '.join(replaced)} are now in {entry}."
    output.remember(audits={name: record for name, record in earlier.items() if name not in sources})
    for name in sources:
        tables.remove_parts(output.folder("audit", name))
