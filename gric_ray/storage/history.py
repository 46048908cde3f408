"""Keeps scores that are about to be replaced. Each entry of history/ is a result folder of its own."""

import contextlib
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial

from gric_ray import files
from gric_ray.detector import Detector
from gric_ray.errors import InputError
from gric_ray.files import tables
from gric_ray.files.records import ARRAYS_FILE, digest
from gric_ray.files.spread import Spread
from gric_ray.storage.output import HISTORY, Output, Record, scored
from gric_ray.storage.twins import fit_digest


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


def archive(output: Output, names: Collection[str], spread: Spread) -> str:
    """Copies the folder's detector and these sets' scores, and returns the entry. Run twice, it makes one entry."""
    state = output.state()
    sets = {name: record for name, record in scored(state.get("sets", {})).items() if name in names}
    run = {"versions": {"gric-ray": "0.1.0"}, "notes": [], "metrics": [], "started_at": 0} | state.get("run", {})
    run |= {"sets": sets, "metrics": [row for row in run["metrics"] if {row["set"], "id_test"} <= sets.keys()]}
    with contextlib.suppress(InputError):  # the scores of a damaged detector are worth keeping too
        run["detector"] = describe_detector(Detector.load(output.detector))
    day = datetime.fromtimestamp(run["started_at"], UTC)
    entry = output.within(f"{HISTORY}/{day:%Y-%m-%d_%H%M%S}_{tables.key_of([state.get('detector'), sets])[:6]}")

    own = [name for name in files.sizes(output.detector) if name == "detector.json" or ARRAYS_FILE.fullmatch(name)]
    urls = [f"{output.detector}/{name}" for name in own]
    urls += [url for name in sets for url in tables.parts(output.folder("scores", name))]
    list(spread(partial(_copy, output.root, entry.root), urls))
    entry.remember(sets=sets, detector=state.get("detector"))
    entry.finish(run)
    return entry.root


def _copy(source: str, target: str, url: str) -> None:
    files.write(target + url[len(source) :], files.read(url))
