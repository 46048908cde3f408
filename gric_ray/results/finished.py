"""Finds again what a finished job read: a set's embeddings, and where its images lie."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources.base import printable
from gric_ray.data.sources.columns import Home
from gric_ray.data.sources.discovery import DiscoveredSet, SourceSpec, discover
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.sources.parquet_embeddings import FoundEmbeddings, stored_embeddings
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import tables
from gric_ray.results.audits import audited_set, clean_remainder
from gric_ray.results.decisions import edits_of, standing_in
from gric_ray.results.folder import ID, Output, Record


def embeddings_of(output: Output, name: str, record: Record) -> EmbeddingFiles:
    """`record` is the set's entry in run.json."""
    return _found(output, name, record).files


def _found(output: Output, name: str, record: Record) -> FoundEmbeddings:
    if record["kind"] != EMBEDDINGS:
        found = stored_embeddings(output.folder("embeddings", name))
    else:
        origin = SourceSpec.of(record["source"], output=output.root, options=LabelOptions(record.get("label_column")))
        if not (source := (from_audit(origin) or discover(origin)).embeddings):
            raise InputError(f"{record['source']} no longer holds embeddings")
        found = source
    keep = None if record["kept_labels"] is None else frozenset(record["kept_labels"])
    return replace(found, files=replace(found.files, keep=keep, ignore_labels=record["ignores_labels"]))


def from_audit(origin: SourceSpec) -> DiscoveredSet | None:
    """A source that names an audit stands for the images that are kept, by its findings or by a review."""
    if not (audited := audited_set(origin)):
        return None
    output, name = audited
    record = output.state()["audits"][name]
    found = _found(output, name, record)
    edits = edits_of(standing_in(output, {name: record}), name)
    kept = replace(clean_remainder(output, name, found.files), edits=edits)
    found = replace(found, files=kept, names=record["names"], damaged=[])
    notes: tuple[str, ...] = ()
    if record["findings"]["stray"] and not edits:
        notes = (
            "The audit's strays were not reviewed. Each normal image among them adds to the false alarms of a fit.",
        )
    return DiscoveredSet(
        origin.url, record["root"], EMBEDDINGS, 0, notes, embeddings=found, sample_file=output.state_file
    )


def root_of(output: Output, name: str, record: Record) -> str:
    """Where the ids of a set's loose files start from. Format 1 has that in its listing alone."""
    if "root" in record:
        return str(record["root"])
    for listing in tables.read_parts(output.folder("listing", name), ["id", "url"]):
        for rows in listing.to_batches(1024):
            for row in rows.to_pylist():
                if (path := printable(os.fsdecode(row["url"]))).endswith(f"/{row['id']}"):
                    return path.removesuffix(f"/{row['id']}")
    return ""


def imaged_set(output: Output, name: str, record: Record) -> tuple[Output, str, Record]:
    """The set whose images this one's embeddings were made from: that of an audit or of another job, or itself."""
    if record["kind"] == EMBEDDINGS:
        with contextlib.suppress(GricRayError, OSError, KeyError):  # that folder is not at hand
            if audited := audited_set(SourceSpec.of(record["source"])):
                return imaged_set(*audited, audited[0].state()["audits"][audited[1]])
            if match := re.fullmatch(r"(.+)/embeddings/set=([^/]+)", record["source"]):
                return Output(match[1]), match[2], Output(match[1]).state()["sets"][match[2]]
    return output, name, record


def home_of(output: Output, name: str, record: Record) -> Home | None:
    output, name, record = imaged_set(output, name, record)
    return None if record["kind"] == EMBEDDINGS else Home(output.listings(name), record["kind"])


def own_columns(output: Output, part: str, records: Mapping[str, Record]) -> pa.Schema:
    """The users' columns in these sets' scores or findings. One whose types do not agree is text."""
    types: dict[str, set[pa.DataType]] = {}
    for name, record in records.items():
        if columns := record.get("columns"):
            with tables.open_parquet(*next(iter(tables.parts(output.folder(part, name)).items()))) as file:
                for column in filter(file.schema_arrow.names.__contains__, columns):
                    types.setdefault(column, set()).update({file.schema_arrow.field(column).type} - {pa.null()})
    return pa.schema({column: some.pop() if len(some) == 1 else pa.string() for column, some in types.items()})


def trusted_set(output: Output, run: Record) -> tuple[Output, Record]:
    """The folder and the record of the set that the detector of `run` was fitted on."""
    if ID not in run["sets"] and run.get("detector_from"):
        output, digest = Output(run["detector_from"]), run["detector"]["fit"]
        run = output.run()
        if run.get("detector", {}).get("fit") != digest:
            raise GricRayError(f"{output.root} now holds another detector")
    if ID not in run["sets"]:
        raise GricRayError("the folder of the job that fitted the detector is not at hand")
    return output, run["sets"][ID]
