"""The output folder: where each file goes, and what the folder remembers between runs."""

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gric_ray.encoders.spec import EncoderSpec
from gric_ray.errors import InputError
from gric_ray.storage import files, tables

FORMAT = 1
ID, ID_TEST, CALIBRATION = "id", "id_test", "calibration"
TRUSTED = (ID, ID_TEST, CALIBRATION)

_STATE, _RUN = "gric-ray.json", "run.json"
_OVERWRITTEN = (_RUN, "metrics.parquet", "report.html")


def check_format(record: dict[str, Any], url: str) -> None:
    if record["format"] > FORMAT:
        raise InputError(f"{url} has format {record['format']}, which needs a newer gric-ray")


def read_json(url: str) -> dict[str, Any] | None:
    data = files.read_if_present(url)
    if data is None:
        return None
    try:
        record: dict[str, Any] = json.loads(data)
        check_format(record, url)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{url} is damaged, or was not written by gric-ray") from error
    return record


def write_json(url: str, record: dict[str, Any]) -> None:
    files.write(url, json.dumps({"format": FORMAT} | record, indent=1, allow_nan=False).encode())


@dataclass(frozen=True)
class Output:
    root: str

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> "Output":
        return cls(files.locate(folder))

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
    def state_file(self) -> str:
        return f"{self.root}/{_STATE}"

    def folder(self, kind: str, name: str) -> str:
        """The parts of one set: `kind` is embeddings, scores, errors or listing."""
        return f"{self.root}/{kind}/set={name}"

    def scores(self, name: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """A set's scores, a file at a time."""
        return (tables.read_table(url, columns) for url in tables.parts(self.folder("scores", name)))

    def state(self) -> dict[str, Any]:
        """What earlier runs left here: their `encoder`, their `detector`'s digest, and the `sets` it scored."""
        state = read_json(self.state_file)
        if state is None and (foreign := [name for name in files.sizes(self.root) if name in _OVERWRITTEN]):
            raise InputError(f"{self.root} holds a {foreign[0]} that gric-ray did not write; choose another --out")
        return state or {}

    def encoder(self) -> EncoderSpec | None:
        """How the embeddings here were made. A job that failed before it stored any binds the folder to nothing."""
        record, sets = self.state().get("encoder"), files.sizes(f"{self.root}/embeddings")
        stored = record and any(tables.parts(f"{self.root}/embeddings/{entry}") for entry in sets)
        return EncoderSpec.from_json(record) if record and stored else None

    def remember(self, **changes: Any) -> None:
        write_json(self.state_file, self.state() | changes)

    def begin(self, sets: Collection[str]) -> None:
        """Mark the folder as unfinished, and drop the scores of the sets that are about to be read again."""
        for name in _OVERWRITTEN:
            files.remove(f"{self.root}/{name}")
        tables.remove_leftovers(self.root)
        self._drop_scores(sets)

    def adopt_detector(self, digest: str, *, fitted_with: dict[str, Any] | None) -> list[str]:
        """Scores of different detectors never share a folder. Returns the sets whose scores had to go.

        `fitted_with` are the settings of the fit, or None for a copy of a detector that was fitted elsewhere.
        """
        state = self.state()
        scored = [name for name, record in state.get("sets", {}).items() if "scored" in record]
        stale = [] if state.get("detector") == digest else scored
        self._drop_scores(stale)
        self.remember(detector=digest, fitted_with=fitted_with)
        return stale

    def _drop_scores(self, sets: Collection[str]) -> None:
        """Also any that a killed job wrote and never recorded."""
        kept = {name: record for name, record in self.state().get("sets", {}).items() if name not in sets}
        self.remember(sets=kept)
        for entry in files.sizes(f"{self.root}/scores"):
            if entry.startswith("set=") and entry.removeprefix("set=") not in kept:
                tables.remove_parts(f"{self.root}/scores/{entry}")

    def finish(self, run: dict[str, Any]) -> None:
        write_json(f"{self.root}/{_RUN}", run)

    def run(self) -> dict[str, Any]:
        run = read_json(f"{self.root}/{_RUN}")
        if run is None:
            raise InputError(f"{self.root} holds no finished job (no {_RUN}); run the job's command, which resumes")
        return run
