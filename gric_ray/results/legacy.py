"""Reads the manifest of a folder that gric-ray 0.1 wrote, which recorded no versions, sources or location.

They are worked out from the listings whenever such a folder is opened, until a job saves the completed manifest.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

from gric_ray.data.sources import file_lists
from gric_ray.data.sources.base import printable
from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.walk import File
from gric_ray.errors import GricRayError
from gric_ray.io import files, tables
from gric_ray.results.fingerprints import first_files, sample_states, version_of_shards
from gric_ray.results.layout import LISTING_DIR, FolderLayout
from gric_ray.results.linked_sets import folder_of, resolve_link
from gric_ray.results.manifest import Manifest
from gric_ray.results.records import Json, SetRecord, SetVersion, SourceRecord, from_known_keys
from gric_ray.results.relocation import exists, follow_move, is_found_at, moved_along

_LEVELS_UP = 3  # how far above the folder a renamed parent is looked for


@dataclass(frozen=True)
class _Listing:
    """The shard keys of a set's listing, and the files of its first few images."""

    keys: set[str]
    first: list[File]


def upgraded(data: Json, layout: FolderLayout, manifest_at: Callable[[str], Manifest | None]) -> Manifest:
    """Complete the JSON of an old manifest. `manifest_at` opens the folders that its sets were taken from."""
    records = [(name, record) for part in ("audits", "sets") for name, record in data.get(part, {}).items()]
    names = list({name for name, _ in records})
    listings = dict(zip(names, files.map_requests(layout.root, lambda n: _listing(layout, n), names), strict=True))
    data |= {"sources": {}, "listed": {}, "is_audit_unfinished": data.get("audits") == {}}
    for name, record in records:
        source, images = _identify(name, record, listings[name])
        data["sources"][images.source_key], record["images"] = asdict(source), asdict(images)
        if images.version:
            data["listed"][name] = record["images"]
    audits = data.get("audits", {})
    for record in audits.values():
        same_audit = {n: r["images"]["version"] for n, r in audits.items() if r["basis"] == record["basis"]}
        record["audited_with"] = {name: same_audit.get(name, "replaced") for name in record["basis"]["sources"]}
    manifest = Manifest.from_json(data)
    manifest = replace(manifest, location=next(_former_locations(manifest, layout.root), layout.root))
    return _with_links(manifest, layout.root, manifest_at)


def _listing(layout: FolderLayout, name: str) -> _Listing:
    listings = Listings(layout.of_set(LISTING_DIR, name))
    first = []
    if parts := tables.parts(listings.folder):
        with contextlib.suppress(*tables.DAMAGE_ERRORS):
            first = first_files(tables.read_table(min(parts)))
    return _Listing(listings.keys(), first)


def _identify(name: str, record: Json, listing: _Listing) -> tuple[SourceRecord, SetVersion]:
    paths = [(file.name, printable(file.url)) for file in listing.first]
    if "root" not in record:  # format 1
        roots = (path.removesuffix(f"/{id_}") for id_, path in paths if path.endswith(f"/{id_}"))
        record["root"] = next(roots, record["source"] if record["kind"] == "files" else "")
    source, root = record["source"], record["root"]
    key = tables.digest_of([source, root])
    # A later job may have listed another source under this name.
    is_list = source.lower().endswith(file_lists.SUFFIXES)
    is_own = record["kind"] != EMBEDDINGS and any(is_list or path.startswith(f"{root}/") for _, path in paths)
    samples = sample_states(root, listing.first) if is_own else {}
    version = version_of_shards(key, listing.keys) if is_own else None
    return from_known_keys(SourceRecord, record | {"samples": samples}), SetVersion(key, version, record["kind"], name)


def _former_locations(manifest: Manifest, root: str) -> Iterator[str]:
    """Guess where the folder was, from the sources that are no longer where it says."""
    if not files.is_local(root):
        return
    audited_roots = {record.root for record in manifest.audits.values()}
    for record in manifest.sets.values():
        if record.kind == EMBEDDINGS and not exists(record.source):
            name = record.source.rpartition("/embeddings/set=")[2]
            is_audited_source = any(record.source == audit.source for audit in manifest.audits.values())
            if (record.root in audited_roots and not is_audited_source) or name in manifest.listed:
                yield folder_of(record.source)  # it was taken from this very folder
    steps = root.split("/")
    for source in manifest.sources.values():
        if files.is_local(source.source) and not exists(source.source):
            above = source.source.split("/")
            for depth in range(1, _LEVELS_UP + 1):
                for up in range(1, _LEVELS_UP + 1):
                    old = "/".join([*above[:-up], *steps[-depth:]])
                    is_there = old.startswith("/") and exists(moved_along(source.source, old, root))
                    if is_there and (not source.samples or is_found_at(source, moved_along(source.root, old, root))):
                        yield old


def _with_links(manifest: Manifest, root: str, manifest_at: Callable[[str], Manifest | None]) -> Manifest:
    """Point each set that was taken from a result folder at the images behind it."""
    old, sources = manifest.location or root, dict(manifest.sources)

    def open_linked(folder: str) -> Manifest | None:
        now = follow_move(folder, old, root)
        return manifest if now == root else manifest_at(now)

    def linked(record: SetRecord) -> Json:
        with contextlib.suppress(GricRayError, OSError):  # that folder is not at hand
            if record.kind == EMBEDDINGS and (link := resolve_link(record.source, open_linked)):
                sources[link.images.source_key] = link.source
                return {"images": link.images_seen_from(old), "from_audit": link.audit and link.audit.inputs}
        return {}

    sets = {name: replace(record, **linked(record)) for name, record in manifest.sets.items()}
    audits = {name: replace(record, **linked(record)) for name, record in manifest.audits.items()}
    return replace(manifest, sets=sets, audits=audits, sources=sources)
