"""The Python API for whole jobs, from sources to a result folder. The command line calls these functions."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import pyarrow as pa

from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.whole_set import Verdict
from gric_ray.errors import AbnormalError, InputError
from gric_ray.io import files, tables
from gric_ray.results.failures import read_failures
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import AUDIT, BOXES, CALIBRATION, ERRORS_DIR, ID, ID_TEST, SCORES, TRUSTED
from gric_ray.settings import Settings

# The jobs are imported where they are called, because they import Ray, and opening a Result does not need it.

Path = str | os.PathLike[str]


class Result:
    """A finished output folder. `Result(folder)` opens one again on any later day."""

    def __init__(self, folder: Path) -> None:
        self._folder = ResultFolder.open(folder)
        self.folder: str = self._folder.root
        self.run: dict[str, Any] = self._folder.run_json()
        """The contents of run.json."""

    @cached_property
    def detector(self) -> Detector:
        return Detector.load(self._folder.layout.detector)

    @property
    def metrics(self) -> pa.Table:
        """Each detector's AUROC, FPR95 and other metrics on each set, against the set id_test."""
        return pa.Table.from_pylist(self.run.get("metrics", []))

    def scores(self, name: str) -> pa.Table:
        """Return all scores of one set, in memory, most outlying first."""
        if "scored" not in self.run["sets"].get(name, {}):
            raise InputError(f"{self.folder} has no scored set {name!r}; its sets are {', '.join(self.run['sets'])}")
        return pa.concat_tables(self._folder.results[SCORES][name].tables(), promote_options="permissive").sort_by(
            [("ood_score", "descending"), ("id", "ascending")]
        )

    def verdict(self, name: str) -> Verdict:
        """Return whether a checked set is normal as a whole, and how many strays it has."""
        if "verdict" not in self.run["sets"].get(name, {}):
            judged = ", ".join(name for name, record in self.run["sets"].items() if "verdict" in record)
            raise InputError(f"{self.folder} has no verdict on a set {name!r}; it has verdicts on {judged or 'none'}")
        return Verdict(**self.run["sets"][name]["verdict"])

    def findings(self, name: str = "data") -> pa.Table:
        """Return an audit's row for each image of one set, in memory, in order of id."""
        if name not in (audits := self.run.get("audits", {})):
            raise InputError(
                f"{self.folder} has no audit of a set {name!r}; it has audits of {', '.join(audits) or 'none'}"
            )
        return pa.concat_tables(self._folder.results[AUDIT][name].tables(), promote_options="permissive").sort_by("id")

    def boxes(self, name: str = "data") -> pa.Table:
        """Return a box audit's row for each given and each proposed box of one set, in memory, in order of id."""
        if not self.run.get("audits", {}).get(name, {}).get("boxes"):
            raise InputError(f"{self.folder} has no audit of the boxes of a set {name!r}; audit it with --boxes")
        found = pa.concat_tables(tables.read_parts(self._folder.layout.of_set(BOXES, name)))
        return found.sort_by([("id", "ascending"), ("box", "ascending")])

    def errors(self, name: str) -> pa.Table:
        """Return the id of each image of one set that failed, and the reason."""
        folder, record = self._folder, self._folder.manifest.sets.get(name)
        errors = folder.errors_of(name, record) if record else folder.layout.of_set(ERRORS_DIR, name)
        return read_failures(errors).select(["id", "reason"])


def audit(sources: Path | Mapping[str, Path], *, out: Path, settings: Settings | None = None) -> Result:
    """Find strays, wrong labels, duplicates, leaks and bad pictures. A lone source is the set `data`."""
    from gric_ray.jobs.audit import audit

    with _environment(settings):
        audit(*_arguments(sources if isinstance(sources, Mapping) else {"data": sources}, out, settings))
        return Result(out)


def run(
    id: Path,
    *,
    out: Path,
    score: Mapping[str, Path] | None = None,
    id_test: Path | None = None,
    calibration: Path | None = None,
    settings: Settings | None = None,
) -> Result:
    """Fit a detector on the trusted images `id`, and score them and every other set."""
    if reserved := set(score or {}) & set(TRUSTED):
        raise InputError(f"the name {min(reserved)} is kept for trusted images; give the set to score another")
    sources = {ID: id, CALIBRATION: calibration, ID_TEST: id_test, **(score or {})}
    from gric_ray.jobs.run import run

    with _environment(settings):
        run(*_arguments({name: source for name, source in sources.items() if source is not None}, out, settings))
        return _unless_abnormal(Result(out), settings)


def fit(id: Path, *, out: Path, calibration: Path | None = None, settings: Settings | None = None) -> Detector:
    """Fit a detector, which is also saved in `out`/detector."""
    return run(id, out=out, calibration=calibration, settings=settings).detector


def score(
    detector: Detector | Path, sets: Mapping[str, Path], *, out: Path, settings: Settings | None = None
) -> Result:
    """Score new sets with a fitted detector. A set named id_test gives metrics."""
    if reserved := set(sets) & {ID, CALIBRATION}:
        raise InputError(f"the name {min(reserved)} is kept for the images a detector is fitted on; choose another")
    from gric_ray.jobs.score import score

    with _environment(settings):
        if isinstance(detector, Detector):
            score(detector, *_arguments(sets, out, settings), origin=None)
        else:
            origin = files.normalise_path(detector).removesuffix("/detector.json").removesuffix("/detector")
            score(Detector.load(detector), *_arguments(sets, out, settings), origin=origin)
        return _unless_abnormal(Result(out), settings)


def embed(sets: Mapping[str, Path], *, out: Path, settings: Settings | None = None) -> Result:
    """Only encode, into `out`/embeddings."""
    from gric_ray.jobs.embed import embed

    with _environment(settings):
        embed(*_arguments(sets, out, settings))
        return Result(out)


def _unless_abnormal(result: Result, settings: Settings | None) -> Result:
    checked = [name for name in result.run["latest"] if name not in TRUSTED]
    if settings and settings.fail_if_abnormal and (names := [n for n in checked if result.verdict(n).abnormal]):
        raise AbnormalError(f"abnormal: {', '.join(names)}")
    return result


def _arguments(
    sources: Mapping[str, Path], out: Path, settings: Settings | None
) -> tuple[dict[str, str], str, Settings]:
    return {name: os.fspath(path) for name, path in sources.items()}, files.normalise_path(out), settings or Settings()


def _environment(settings: Settings | None) -> AbstractContextManager[None]:
    """Set the environment variables that keep Ray and the AWS clients away from cloud metadata addresses."""
    from gric_ray.engine.cluster.session import environment

    return environment(settings.address if settings else None)
