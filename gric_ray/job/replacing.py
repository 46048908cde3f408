"""Makes room in a result folder for a job's scores, and keeps those of earlier jobs."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from gric_ray.detector import Detector
from gric_ray.files import tables
from gric_ray.pipeline.tasks import spread_for
from gric_ray.storage import history
from gric_ray.storage.output import Output, scored
from gric_ray.storage.scores import flag_again
from gric_ray.storage.twins import fit_digest


def adopt_detector(
    output: Output,
    detector: Detector,
    sources: Mapping[str, str],
    shrunk: Collection[str],
    fitted_with: dict[str, Any] | None,
) -> Iterator[str]:
    """Scores of different fits never share a folder. Yields notes.

    The sets of `sources` are about to be scored. Their old scores go to history/ too where the new ones will not
    cover the same images. `fitted_with` are the settings of the fit, or None for one that was made elsewhere.
    """
    state = output.state()
    earlier, same_fit = scored(state.get("sets", {})), history.holds_fit(output, detector)
    spread = spread_for(sum(record["scored"] for record in earlier.values()))
    leaving = [
        name
        for name, record in earlier.items()
        if not same_fit or name in shrunk or sources.get(name, record["source"]) != record["source"]
    ]
    if leaving:
        entry = history.archive(output, leaving, spread)
        what = "The earlier scores" if same_fit else "The earlier detector and its scores"
        yield f"{what} of {', '.join(leaving)} are now in {entry}."
    output.drop_scores([*leaving, *sources])
    detector.save(output.detector)
    output.remember(detector=fit_digest(detector), fitted_with=fitted_with)


def flag_earlier_sets(output: Output, rate: float) -> None:
    """A set's record has the rate of its flags, or none while they change; so a job cut short is made good."""
    sets = output.state().get("sets", {})
    if stale := {name: record for name, record in scored(sets).items() if record.get("false_alarm_rate") != rate}:
        for record in stale.values():
            record["false_alarm_rate"] = None
        output.remember(sets=sets)
        for name, record in stale.items():
            parts = tables.parts(output.folder("scores", name))
            record["flagged"] = sum(spread_for(record["scored"])(partial(flag_again, rate), parts))
            record["false_alarm_rate"] = rate
        output.remember(sets=sets)
