"""Reads the kept images and their scenes, for the commands that must not part a scene or repeat one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from gric_ray.io import tables
from gric_ray.results.export.selection import Selection
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import AUDIT
from gric_ray.results.records import AuditRecord

SCENE = "scene"


def kept_images(folder: str | os.PathLike[str], sets: Sequence[str] | None) -> Selection:
    """Select what `export --kept` does, but from the audit wherever there is one, since scores know no scenes."""
    names = [sets] if isinstance(sets, str) else sets
    audits = ResultFolder.finished(folder).manifest.audits
    # Asking for a kind of finding is what makes a selection choose the audit.
    kinds = ["stray"] if audits and audits.keys() >= set(names or ()) else None
    return replace(Selection.of(folder, names, True, kinds, None, None, None), kinds=())


def scene_column(result: ResultSet) -> str | None:
    """Return the column that groups a set's images by scene. Audits of earlier releases only group copies."""
    parts = tables.parts(result.folder)
    if result.part != AUDIT or not parts:
        return None
    with tables.open_parquet(*next(iter(parts.items()))) as file:
        is_own = "scene_group" in result.record.columns  # an earlier release let users keep a column of that name
        return "scene_group" if "scene_group" in file.schema_arrow.names and not is_own else "duplicate_group"


def scenes_of(result: ResultSet, columns: Iterable[str] = ()) -> Iterator[pa.Table]:
    """Yield the `id`, `scene` and other `columns` of all a set's images, kept or not, a file at a time."""
    column, names = scene_column(result), list(dict.fromkeys(["id", *columns]))
    for table in result.tables(list(dict.fromkeys(filter(None, [*names, column])))):
        yield table.select(names).append_column(SCENE, table[column] if column else pa.nulls(len(table), pa.string()))


def notes_on_scenes(results: Iterable[ResultSet]) -> Iterator[str]:
    """Say where images of one scene cannot be recognised, and what to do about it."""
    results = list(results)
    columns = {result.name: scene_column(result) for result in results}
    if scored := [result.name for result in results if result.part != AUDIT]:
        yield f"Copies and scenes are not known for {', '.join(scored)}, because only an audit finds them."
    if earlier := [name for name, column in columns.items() if column == "duplicate_group"]:
        yield (
            f"The audit of {', '.join(earlier)} is from an earlier release and has no scene_group, so duplicate_group "
            "is used instead. Audit again to recognise other shots of a scene too."
        )
    for result in results:
        together = result.record.audited_with if isinstance(result.record, AuditRecord) else None
        if together and (apart := [name for name in columns if name not in together]):
            yield (
                f"The set {result.name} was not audited together with {', '.join(apart)}, "
                "so scenes that they share are not known."
            )
            return
