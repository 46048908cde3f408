"""Writes audits of embeddings with whatever findings a test asks for. It takes milliseconds, and needs no Ray."""

import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from gric_ray.auditing.findings import FINDINGS, KINDS
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.io import tables
from gric_ray.results.decisions import DecisionLog
from gric_ray.results.fingerprints import version_of_files
from gric_ray.results.folder import ResultFolder
from gric_ray.results.manifest import Manifest, RunRecord
from gric_ray.results.records import AuditRecord, SetVersion, SourceRecord
from gric_ray.results.writer import FolderWriter
from gric_ray.settings import Settings
from tests.support import data

_ROWS_A_FILE = 50


def write_audit(top, sets, *, has_scenes=True, encoder=None):
    """Write the folder `top`/out, or replace its audit, and return it. `sets` has the rows of each set.

    A row has an `id`, and perhaps a `label`, an `embedding`, a `patient` that only the source has, and any findings.
    """
    out, sources, records = top / "out", {}, {}
    shutil.rmtree(out / "audit", ignore_errors=True)
    schema = pa.schema(field for field in FINDINGS if has_scenes or "scene" not in field.name)
    for name, rows in sets.items():
        columns = {key: pa.array([row.get(key) for row in rows], pa.string()) for key in ("id", "label", "patient")}
        vectors = embedding_array(np.array([row.get("embedding", [1.0, 0.0]) for row in rows]))
        source = str(data.write_parquet(top / f"{name}.parquet", columns | {"embedding": vectors}))
        version = version_of_files(name, data.discover(source).embeddings.source_files)
        findings = pa.Table.from_pylist([{"is_clean": True} | row for row in rows], schema)
        for start in range(0, len(rows), _ROWS_A_FILE):
            tables.write_table(tables.part_url(f"{out}/audit/set={name}", [start]), findings[start:][:_ROWS_A_FILE])
        sources[name] = SourceRecord(source, str(top))
        records[name] = AuditRecord(
            source=source,
            kind="embeddings",
            images=SetVersion(name, version, "embeddings", name),
            **dict.fromkeys(["listed", "audited", "clean"], len(rows)),
            **dict.fromkeys(["failed", "ignored", "encoded"], 0),
            **{key: {} for key in ("failures", "names", "basis")},
            incomplete=(),
            kept_labels=None,
            ignores_labels=False,
            has_pixels=False,
            findings=dict.fromkeys(KINDS, 0),
        )
    with FolderWriter.open(str(out)) as writer:
        writer.folder = ResultFolder(writer.layout, Manifest(audits=records, sources=sources, location=str(out)))
        writer.finish(RunRecord(encoder=encoder, settings={"template": Settings.template}))
    return out


def decide(out, name, decisions):
    """Store decisions by id: keep, remove, or else a new label."""
    folder = ResultFolder.open(out)
    rows = [
        {"id": id_, "time": datetime.now(UTC)}
        | ({"decision": said} if said in ("keep", "remove") else {"decision": "relabel", "label": said})
        for id_, said in decisions.items()
    ]
    FolderWriter.add_decisions(folder, DecisionLog.of(folder.results["audit"][name].images, rows))
