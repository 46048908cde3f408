"""An audit's files of findings, and its clean remainder as a source for other jobs."""

import re
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from gric_ray.data.embeddings.stored import EmbeddingFiles, partitions_of
from gric_ray.data.sources.discovery import SourceSpec
from gric_ray.data.sources.walk import file_info
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.results.folder import Output


def findings_url(output: Output, name: str, partition: EmbeddingFiles) -> str:
    """Named for the embeddings that it speaks of, so that it is never applied to others."""
    return tables.part_url(
        output.folder("audit", name), [(part.name, part.size, part.groups) for part in partition.parts]
    )


def read_findings(output: Output, name: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
    return tables.read_parts(output.folder("audit", name), columns)


def audited_set(origin: SourceSpec) -> tuple[Output, str] | None:
    """The audit that a source names, as DIR or DIR/audit/set=NAME, if it does."""
    if origin.resolved.is_pattern or not origin.resolved.branches:
        return None
    match = re.fullmatch(r"(.+)/audit/set=([^/]+)", origin.url)
    output = Output(match[1] if match else origin.url)
    if not file_info(output.state_file) or "audits" not in (state := output.state()):
        return None
    names = [name for name in state["audits"] if not match or name == match[2]]
    if len(names) > 1:
        raise InputError(
            f"{output.root} holds audits of {', '.join(names)}; name one, as {output.folder('audit', names[0])}"
        )
    if not names:
        raise InputError(f"{origin.url} holds no finished audit; run the audit's command, which resumes")
    return output, names[0]


def clean_remainder(output: Output, name: str, embeddings: EmbeddingFiles) -> EmbeddingFiles:
    urls = {findings_url(output, name, partition): partition for partition in partitions_of(embeddings)}
    if urls.keys() != tables.parts(output.folder("audit", name)).keys():
        raise InputError(
            f"the embeddings of the set {name} have changed since {output.root} was audited; audit it again"
        )
    return replace(
        embeddings, parts=[replace(p, findings=url) for url, partition in urls.items() for p in partition.parts]
    )
