"""Plans the entries of history/, which keep the scores and findings that a job replaces."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gric_ray.detection.detector import Detector
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import ARRAYS_FILE, digest
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT, BOXES, HISTORY, ID_TEST, SCORES, TRUSTED
from gric_ray.results.manifest import DetectorSummary, Manifest
from gric_ray.results.records import DayRecord, SetRecord
from gric_ray.results.same_fit import fit_digest


@dataclass(frozen=True)
class Entry:
    """A result folder of its own, to be made at `subfolder` from copies of `files`, which are by their subfolder."""

    subfolder: str
    manifest: Manifest
    files: Mapping[str, Collection[str]]


def holds_fit(folder: ResultFolder, detector: Detector) -> bool:
    """Whether the folder's scores come from this fit. Format 1 recorded a digest that took in the rate."""
    recorded = folder.manifest.detector
    if recorded == fit_digest(detector):
        return True
    with contextlib.suppress(InputError):
        stored = Detector.load(folder.layout.detector)
        return recorded == digest(stored) and fit_digest(stored) == fit_digest(detector)
    return False


def of_scores(folder: ResultFolder, names: Collection[str]) -> Entry:
    """Plan an entry with these sets' scores and the detector that gave them."""
    manifest, layout = folder.manifest, folder.layout
    run = replace(
        manifest.run, metrics=tuple(r for r in manifest.run.metrics or () if {r["set"], ID_TEST} <= set(names))
    )
    with contextlib.suppress(InputError):  # the scores of a damaged detector are worth keeping too
        run = replace(run, detector=DetectorSummary.of(Detector.load(layout.detector)))
    own = [name for name in files.sizes(layout.detector) if name == "detector.json" or ARRAYS_FILE.fullmatch(name)]
    kept = Manifest(sets={name: manifest.sets[name] for name in names}, detector=manifest.detector, run=run)
    return _entry(folder, SCORES, kept, {"detector": [f"{layout.detector}/{name}" for name in own]})


def of_audits(folder: ResultFolder, names: Collection[str]) -> Entry:
    """Plan an entry with these sets' findings."""
    audits = {name: folder.manifest.audits[name] for name in names}
    sets = {name: record.extended(SetRecord) for name, record in audits.items()}
    run = replace(folder.manifest.run, metrics=(), detector=None)
    boxes = {f"{BOXES}/set={n}": tables.parts(folder.layout.of_set(BOXES, n)) for n in audits if audits[n].boxes}
    return _entry(folder, AUDIT, Manifest(sets=sets, audits=audits, run=run), boxes)


def days_after(manifest: Manifest, leaving: Collection[str]) -> tuple[DayRecord, ...]:
    """Return the verdicts to keep once these sets' scores have left. They outlive `clean`."""
    checked = {name: record for name, record in manifest.scored.items() if name in leaving and name not in TRUSTED}
    return tuple(replace(manifest, sets=checked).daily_verdicts)


def _entry(folder: ResultFolder, part: str, kept: Manifest, more_files: Mapping[str, Collection[str]]) -> Entry:
    """An entry's name depends only on what it holds, so a job that is killed and run again makes one entry."""
    keys = {record.images.source_key for record in kept.sets.values()}
    run = replace(kept.run, latest=tuple(kept.sets))
    kept = replace(kept, sources={key: folder.manifest.sources[key] for key in sorted(keys)}, run=run)
    day = datetime.fromtimestamp(run.started_at, UTC)
    key = tables.digest_of([part, kept.detector, *kept.sets.items(), *kept.audits.values()])[:6]
    rows = {f"{part}/set={name}": tables.parts(folder.layout.of_set(part, name)) for name in kept.sets}
    return Entry(f"{HISTORY}/{day:%Y-%m-%d_%H%M%S}_{key}", kept, {**more_files, **rows})
