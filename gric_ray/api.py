"""Whole jobs, from sources to an output folder. The command line calls these."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gric_ray.detection.detector import Detector
from gric_ray.detection.verdicts.sets import Verdict
from gric_ray.errors import AbnormalError, InputError
from gric_ray.io import files
from gric_ray.results.audits import read_findings
from gric_ray.results.failures import read_failures
from gric_ray.results.folder import CALIBRATION, ID, ID_TEST, TRUSTED, Output
from gric_ray.settings import Settings

if TYPE_CHECKING:
    from gric_ray.jobs.run import Job

Path = str | os.PathLike[str]


class Result:
    """A finished output folder. `Result(folder)` opens one again on any later day."""

    def __init__(self, folder: Path) -> None:
        self._output = Output.at(folder)
        self.folder: str = self._output.root
        self.run: dict[str, Any] = self._output.run()
        """The contents of run.json."""

    @cached_property
    def detector(self) -> Detector:
        return Detector.load(self._output.detector)

    @property
    def metrics(self) -> pa.Table:
        return pa.Table.from_pylist(self.run.get("metrics", []))

    def scores(self, name: str) -> pa.Table:
        """All scores of one set, in memory, most outlying first."""
        if "scored" not in self.run["sets"].get(name, {}):
            raise InputError(f"{self.folder} has no scored set {name!r}; its sets are {', '.join(self.run['sets'])}")
        return pa.concat_tables(self._output.scores(name), promote_options="permissive").sort_by(
            [("ood_score", "descending"), ("id", "ascending")]
        )

    def verdict(self, name: str) -> Verdict:
        """Whether a checked set is normal as a whole, and how many strays it has."""
        if "verdict" not in self.run["sets"].get(name, {}):
            judged = ", ".join(name for name, record in self.run["sets"].items() if "verdict" in record)
            raise InputError(f"{self.folder} has no verdict on a set {name!r}; it has verdicts on {judged or 'none'}")
        return Verdict(**self.run["sets"][name]["verdict"])

    def findings(self, name: str = "data") -> pa.Table:
        """What an audit found of each image of one set, in memory, by id."""
        if name not in (audits := self.run.get("audits", {})):
            raise InputError(
                f"{self.folder} has no audit of a set {name!r}; it has audits of {', '.join(audits) or 'none'}"
            )
        return pa.concat_tables(read_findings(self._output, name), promote_options="permissive").sort_by("id")

    def errors(self, name: str) -> pa.Table:
        return read_failures(self._output.folder("errors", name)).select(["id", "reason"])


def audit(sources: Path | Mapping[str, Path], *, out: Path, settings: Settings | None = None) -> Result:
    """Find strays, wrong labels, duplicates, leaks and bad pictures. A lone source is the set `data`."""
    with _job(sources if isinstance(sources, Mapping) else {"data": sources}, out, settings) as job:
        job.audit()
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
    with _job({name: source for name, source in sources.items() if source is not None}, out, settings) as job:
        job.run()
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
    with _job(sets, out, settings) as job:
        if isinstance(detector, Detector):
            job.score(detector, origin=None)
        else:
            origin = files.normalise_path(detector).removesuffix("/detector.json").removesuffix("/detector")
            job.score(Detector.load(detector), origin=origin)
        return _unless_abnormal(Result(out), settings)


def embed(sets: Mapping[str, Path], *, out: Path, settings: Settings | None = None) -> Result:
    """Only encode, into `out`/embeddings."""
    with _job(sets, out, settings) as job:
        job.embed()
        return Result(out)


def _unless_abnormal(result: Result, settings: Settings | None) -> Result:
    checked = [name for name in result.run["latest"] if name not in TRUSTED]
    if settings and settings.fail_if_abnormal and (names := [n for n in checked if result.verdict(n).abnormal]):
        raise AbnormalError(f"abnormal: {', '.join(names)}")
    return result


@contextmanager
def _job(sources: Mapping[str, Path], out: Path, settings: Settings | None) -> Iterator["Job"]:
    from gric_ray.engine.cluster.session import environment
    from gric_ray.jobs.run import Job  # imports Ray, which opening a Result does without

    settings = settings or Settings()
    with environment(settings.address):
        yield Job({name: os.fspath(source) for name, source in sources.items()}, Output.at(out), settings)
