"""Finds a folder's sources again after the folder, the sources, or both were moved or renamed."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from gric_ray.data.sources.walk import file_info
from gric_ray.errors import GricRayError
from gric_ray.io import files, tables
from gric_ray.results.fingerprints import state_at
from gric_ray.results.manifest import Manifest
from gric_ray.results.records import SetRecord, SetVersion, SourceRecord

R = TypeVar("R", bound=SetRecord)


def exists(source: str) -> bool:
    """Whether a source is there. A glob counts as there if the folder that it starts from is."""
    with contextlib.suppress(GricRayError, OSError):
        if files.is_web(source) or file_info(source):
            return True
        magic = re.search(r"[*?\[{]", source)
        return bool(magic and file_info(source[: magic.start()].rpartition("/")[0]))
    return False


def is_found_at(record: SourceRecord, root: str) -> bool:
    """Whether any of the source's sampled files lies under `root`, with the same size and time."""
    return any(state_at(f"{root}/{name}") == state for name, state in record.samples.items())


def moved_to(record: SourceRecord, source: str, root: str) -> SourceRecord:
    past = tuple(dict.fromkeys([*record.past_roots, record.root])) if root != record.root else record.past_roots
    return replace(record, source=source, root=root, past_roots=past)


def source_key(manifest: Manifest, name: str, source: str, root: str) -> str:
    """Return the key of a source that a job reads as the set `name`: that of a known one, or else a new one.

    A source counts as known if it is where a known one is, or if it has the files of one that has disappeared.
    """
    for key, record in manifest.sources.items():
        if (record.source, record.root) == (source, root):
            return key
    for set_name, used in (*manifest.sets.items(), *manifest.audits.items()):
        if set_name == name or not getattr(used, "date", None):  # earlier days may be very many
            record = manifest.sources[used.images.source_key]
            is_alike = is_found_at(record, root) if record.samples else set_name == name
            if is_alike and not exists(record.source):
                return used.images.source_key
    keys = (tables.digest_of([source, root, *[n] * bool(n)]) for n in itertools.count())
    return next(key for key in keys if key not in manifest.sources)


def follow_move(path: str, old: str, new: str, is_same: Callable[[], bool] = lambda: False) -> str:
    """Return where `path` is now that a result folder has moved from `old` to `new`. It may have moved along.

    After a copy both places exist. The copy's own files then count, if `is_same` finds them to be the same files.
    """
    moved = moved_along(path, old, new)
    if moved == path or not exists(moved):
        return path
    return moved if f"{path}/".startswith(f"{old}/") or not exists(path) or is_same() else path


def relocated(manifest: Manifest, location: str) -> Manifest:
    """Return the manifest with every path as it is now that the folder is at `location`."""
    old = manifest.location
    if old is None or old == location:
        return replace(manifest, location=location)

    def follow(path: str, is_same: Callable[[], bool] = lambda: False) -> str:
        return follow_move(path, old, location, is_same)

    def follow_source(record: SourceRecord) -> SourceRecord:
        root = moved_along(record.root, old, location)
        source = follow(record.source, lambda: is_found_at(record, root))
        if source == record.source:
            return record
        is_elsewhere = not record.source.startswith(record.root)  # as with --list-root
        return moved_to(record, source, follow(record.root, lambda: True) if is_elsewhere else root)

    sources = {key: follow_source(record) for key, record in manifest.sources.items()}
    run = replace(manifest.run, detector_from=manifest.run.detector_from and follow(manifest.run.detector_from))
    return with_sources(replace(manifest, run=run, location=location), sources, follow)


def with_sources(
    manifest: Manifest, sources: Mapping[str, SourceRecord], follow: Callable[[str], str] = lambda path: path
) -> Manifest:
    """Return the manifest with these sources, and with each set's `source` and `root` taken from them.

    `follow` gives the present place of any other result folder that a set was taken from.
    """
    every = {**manifest.sources, **sources}

    def version(images: SetVersion) -> SetVersion:
        return replace(images, folder=images.folder and follow(images.folder))

    def updated(record: R) -> R:
        before, now = manifest.sources[record.images.source_key], every[record.images.source_key]
        source = now.source if record.source == before.source else follow(record.source)
        root = now.root if record.root == before.root else follow(record.root)
        return replace(record, source=source, root=root, images=version(record.images))

    return replace(
        manifest,
        sources=every,
        sets={name: updated(record) for name, record in manifest.sets.items()},
        audits={name: updated(record) for name, record in manifest.audits.items()},
    )


def moved_along(path: str, old: str, new: str) -> str:
    """Return where `path` would be had it moved together with a folder, from `old` to `new`."""
    (store, inner), (old_store, old_inner), (new_store, new_inner) = map(_split_store, (path, old, new))
    if store != old_store or not path:
        return path
    return new_store + posixpath.normpath(posixpath.join(new_inner, posixpath.relpath(inner, old_inner)))


def _split_store(url: str) -> tuple[str, str]:
    store = "" if files.is_local(url) else "/".join(url.split("/")[:3])
    return store, url[len(store) :] or "/"
