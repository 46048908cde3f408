"""Recognises a source that is itself part of a result folder: an audit, or the embeddings of a set."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from gric_ray.data.sources.kinds import WITHOUT_FILES
from gric_ray.errors import InputError
from gric_ray.results.layout import AUDIT, EMBEDDINGS_DIR, FolderLayout
from gric_ray.results.manifest import Manifest
from gric_ray.results.records import AuditRecord, SetVersion, SourceRecord

_ONE_SET = re.compile(rf"(?s)(.+)/({AUDIT}|{EMBEDDINGS_DIR})/set=([^/]+)")


@dataclass(frozen=True)
class Link:
    """The set `name` of the result folder at `root`. A link to an `audit` stands for the images that it keeps."""

    root: str
    name: str
    images: SetVersion
    source: SourceRecord
    audit: AuditRecord | None

    def images_seen_from(self, root: str) -> SetVersion:
        """Return `images` as the folder at `root` records it. A folder never names itself, so that it can move."""
        folder = self.images.folder or self.root
        return replace(self.images, folder=None if folder == root else folder)


def folder_of(source: str) -> str:
    """Return the result folder that a source would belong to if it were a link."""
    match = _ONE_SET.fullmatch(source)
    return match[1] if match else source


def resolve_link(source: str, manifest_at: Callable[[str], Manifest | None]) -> Link | None:
    """Resolve DIR, DIR/audit/set=NAME or DIR/embeddings/set=NAME. Returns None for any other source."""
    match = _ONE_SET.fullmatch(source)
    root, part, name = match.groups() if match else (source, AUDIT, None)
    if (manifest := manifest_at(root)) is None:
        return None
    if part == EMBEDDINGS_DIR:
        images = manifest.listed.get(str(name))
        if images is None or images.kind in WITHOUT_FILES:  # whatever is there is read as plain embeddings
            return None
        return Link(root, str(name), images, manifest.sources[images.source_key], None)
    if not (manifest.audits or manifest.is_audit_unfinished):
        return None
    names = [audited for audited in manifest.audits if name in (None, audited)]
    if len(names) > 1:
        example = FolderLayout(root).of_set(AUDIT, names[0])
        raise InputError(f"{root} holds audits of {', '.join(names)}; name one, as {example}")
    if not names:
        raise InputError(f"{source} holds no finished audit; run the audit's command, which resumes")
    audit = manifest.audits[names[0]]
    return Link(root, names[0], audit.images, manifest.sources[audit.images.source_key], audit)
