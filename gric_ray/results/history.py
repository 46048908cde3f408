"""Keeps scores that are about to be replaced. Each entry of history/ is a result folder of its own."""

import contextlib
from collections.abc import Collection
from dataclasses import fields
from datetime import UTC, datetime
from functools import partial

from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.sets import Verdict
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.serialisation import ARRAYS_FILE, digest
from gric_ray.results.folder import HISTORY, TRUSTED, Output, Record, scored
from gric_ray.results.same_fit import fit_digest


def describe_detector(detector: Detector) -> Record:
    """Its entry in run.json."""
    return {
        "fit": fit_digest(detector),  # the same wherever this fit is used, at any rate
        "detectors": list(detector.methods),
        "false_alarm_rate": detector.false_alarm_rate,
        "k": detector.mask.k,
        "fit_images": detector.fit_count,
        "calibration_images": len(detector.calibration[detector.verdict]),
        "false_alarms_by_class": {
            label: {"images": images, "flagged": flagged}
            for label, (images, flagged) in detector.false_alarms_by_class().items()
        },
    }


def holds_fit(output: Output, detector: Detector) -> bool:
    """Whether the folder's scores come from this fit. Format 1 recorded a digest that took in the rate."""
    recorded = output.state().get("detector")
    if recorded == fit_digest(detector):
        return True
    with contextlib.suppress(InputError):
        stored = Detector.load(output.detector)
        return recorded == digest(stored) and fit_digest(stored) == fit_digest(detector)
    return False


def archive(output: Output, names: Collection[str], parallel_map: ParallelMap) -> str:
    """Copies the folder's detector and these sets' scores, and returns the entry. Run twice, it makes one entry."""
    state, run = output.state(), _last_run(output)
    sets = {name: record for name, record in scored(state.get("sets", {})).items() if name in names}
    run |= {"sets": sets, "metrics": [row for row in run["metrics"] if {row["set"], "id_test"} <= sets.keys()]}
    with contextlib.suppress(InputError):  # the scores of a damaged detector are worth keeping too
        run["detector"] = describe_detector(Detector.load(output.detector))
    own = [name for name in files.sizes(output.detector) if name == "detector.json" or ARRAYS_FILE.fullmatch(name)]
    urls = [f"{output.detector}/{name}" for name in own]
    urls += [url for name in sets for url in tables.parts(output.folder("scores", name))]
    output.remember(days=verdicts_of(output, run))  # they outlive `clean`, and spare a reading of every entry
    return _enter(output, run, urls, parallel_map, detector=state.get("detector"), sets=sets)


def archive_audits(output: Output, audits: dict[str, Record], parallel_map: ParallelMap) -> str:
    run = _last_run(output) | {"sets": audits, "audits": audits, "metrics": []}
    run.pop("detector", None)
    urls = [url for name in audits for url in tables.parts(output.folder("audit", name))]
    return _enter(output, run, urls, parallel_map, sets=audits, audits=audits)


def verdicts_of(output: Output, run: Record) -> list[Record]:
    """A row for each checked set and date, in order of date. Days that an earlier detector scored are among them."""
    days = {_day(row): row for row in [*output.state().get("days", []), *_verdict_rows(run)]}
    return sorted(days.values(), key=lambda row: row["date"] or "")


def _day(row: Record) -> tuple[str, str | None]:
    return row["set"], row["date"]


def _verdict_rows(run: Record) -> list[Record]:
    return [
        {"set": name, "date": record.get("date"), "scored": record["scored"], "flagged": record["flagged"]}
        | {field.name: record.get("verdict", {}).get(field.name) for field in fields(Verdict)}
        | {"new_kinds": "; ".join(g["name"] for g in record.get("groups", []) if g.get("is_new")) or None}
        | {"detector": run.get("detector", {}).get("fit")}
        for name, record in scored(run["sets"]).items()
        if name not in TRUSTED
    ]


def _last_run(output: Output) -> Record:
    run = {"versions": {"gric-ray": "0.1.0"}, "notes": [], "metrics": [], "started_at": 0}
    return {key: value for key, value in (run | output.state().get("run", {})).items() if key != "audits"}


def _enter(output: Output, run: Record, urls: list[str], parallel_map: ParallelMap, **state: object) -> str:
    day = datetime.fromtimestamp(run["started_at"], UTC)
    entry = output.within(f"{HISTORY}/{day:%Y-%m-%d_%H%M%S}_{tables.digest_of(state.values())[:6]}")
    list(parallel_map(partial(_copy, output.root, entry.root), urls))
    entry.remember(**state)
    entry.finish(run)
    return entry.root


def _copy(source: str, target: str, url: str) -> None:
    files.write(target + url[len(source) :], files.read(url))
