"""The output folder: where each file goes, and what the folder remembers between runs."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.sources.layouts import MARKER
from gric_ray.data.sources.listings import Listings
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import needs_pixels
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.serialisation import digest, read_json, write_json
from gric_ray.results.checkpoints.store import SetStore

FORMAT = 2  # of the folder. Format 1 named no part for its shard; `storage/rehoming.py` moves its rows.
ID, ID_TEST, CALIBRATION = "id", "id_test", "calibration"
TRUSTED = (ID, ID_TEST, CALIBRATION)
UNJUDGED = (ID, CALIBRATION)  # the detector has seen them, so they get no verdict and no q-values
SCORES, AUDIT = "scores", "audit"
HISTORY, SET_ASIDE, PIXEL_SCORES = "history", "set-aside", "pixel_scores"

Record = dict[str, Any]

_STATE, _RUN = MARKER, "run.json"
_OVERWRITTEN = (_RUN, "metrics.parquet", "report.html")


def scored(sets: dict[str, Record]) -> dict[str, Record]:
    return {name: record for name, record in sets.items() if "scored" in record}


def pixel_score_folders(detector: Detector) -> dict[str, str]:
    """By detector, where the scores that took a pass over the pixels are kept."""
    return {name: f"{PIXEL_SCORES}/{digest(method)}" for name, method in detector.methods.items() if needs_pixels(name)}


@dataclass(frozen=True)
class Output:
    root: str

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Output":
        return cls(files.normalise_path(folder))

    @property
    def detector(self) -> str:
        return f"{self.root}/detector"

    @property
    def metrics(self) -> str:
        return f"{self.root}/metrics.parquet"

    @property
    def report(self) -> str:
        return f"{self.root}/report.html"

    @property
    def decisions(self) -> str:
        return f"{self.root}/decisions"

    @property
    def work(self) -> str:
        """For the files that a stage passes between its tasks."""
        return f"{self.root}/work"

    @property
    def run_file(self) -> str:
        return f"{self.root}/{_RUN}"

    @property
    def state_file(self) -> str:
        return f"{self.root}/{_STATE}"

    def folder(self, kind: str, name: str) -> str:
        """The parts of one set: `kind` is embeddings, scores, audit, errors or listing."""
        return f"{self.root}/{kind}/set={name}"

    def within(self, folder: str) -> "Output":
        return Output(f"{self.root}/{folder}")

    def listings(self, name: str) -> Listings:
        return Listings(self.folder("listing", name))

    def store(self, name: str, encoder: EncoderSpec, attempt: int) -> SetStore:
        embeddings, errors, aside = (self.folder(kind, name) for kind in ("embeddings", "errors", SET_ASIDE))
        return SetStore(embeddings, errors, aside, encoder, attempt)

    def scores(self, name: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """A set's scores, a file at a time."""
        return tables.read_parts(self.folder("scores", name), columns)

    def state(self) -> Record:
        """What earlier jobs left here: their `encoder`, their `detector`'s digest, `sets`, `audits` and last `run`."""
        state = read_json(self.state_file, FORMAT)
        if state is None and (foreign := [name for name in files.sizes(self.root) if name in _OVERWRITTEN]):
            raise InputError(f"{self.root} holds a {foreign[0]} that gric-ray did not write; choose another --out")
        return state or {}

    def encoder(self) -> EncoderSpec | None:
        """How the embeddings here were made. A job that failed before it stored any binds the folder to nothing."""
        record, kinds = self.state().get("encoder"), (f"{self.root}/embeddings", f"{self.root}/{SET_ASIDE}")
        stored = record and any(tables.parts(f"{kind}/{entry}") for kind in kinds for entry in files.sizes(kind))
        return EncoderSpec.from_json(record) if record and stored else None

    def remember(self, **changes: Any) -> None:
        write_json(self.state_file, self.state() | changes, FORMAT)

    def begin(self) -> None:
        """Mark the folder as unfinished. Its scores stay until others are about to take their place."""
        last = None
        with contextlib.suppress(InputError):  # a damaged run.json must not keep the job from writing a new one
            last = read_json(self.run_file, FORMAT)
        self.remember(**{"run": last | {"sets": {}}} if last else {})
        for name in _OVERWRITTEN:
            files.remove(f"{self.root}/{name}")
        tables.remove_leftovers(self.root)

    def drop_scores(self, sets: Collection[str]) -> None:
        """Also any that a killed job wrote and never recorded."""
        kept = {name: record for name, record in self.state().get("sets", {}).items() if name not in sets}
        self.remember(sets=kept)
        for entry in files.sizes(f"{self.root}/scores"):
            if entry.startswith("set=") and entry.removeprefix("set=") not in scored(kept):
                tables.remove_parts(f"{self.root}/scores/{entry}")

    def finish(self, run: Record) -> None:
        write_json(self.run_file, run, FORMAT)

    def run(self) -> dict[str, Any]:
        run = read_json(self.run_file, FORMAT)
        if run is None:
            raise InputError(f"{self.root} holds no finished job (no {_RUN}); run the job's command, which resumes")
        return run
