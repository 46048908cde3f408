"""Says which results are out of date, because something that they were made from has changed since."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator

from gric_ray.data.sources.kinds import EMBEDDINGS
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files
from gric_ray.results.decisions import DecisionLog, read_log
from gric_ray.results.folder import ResultFolder, ResultSet
from gric_ray.results.layout import AUDIT, SCORES
from gric_ray.results.manifest import Manifest
from gric_ray.results.relocation import exists


def out_of_date(folder: ResultFolder, results: Iterable[ResultSet], log: DecisionLog | None = None) -> Iterator[str]:
    """Yield a note for each of these results that is out of date. A history entry is old on purpose, and gets none."""
    for result in () if folder.parent else results:
        record, what = result.record, "scores" if result.part == SCORES else "findings"
        if record.decided_until is not None and log is None:
            log = read_log(folder)
        if reason := _reason(folder, result, log or DecisionLog.joined()):
            again = "audit it" if result.part == AUDIT else "run its job"
            yield f"The {what} of the set {result.name} are out of date: {reason}. To renew them, {again} again."


def changed_embedding_sources(results: Iterable[ResultSet]) -> Iterator[str]:
    """Yield a note for each set whose local files of embeddings were rewritten. It reads each file's footer."""
    for result in results:
        images = result.images
        if (
            images.set_version.kind == EMBEDDINGS
            and files.is_local(images.source.source)
            and exists(images.source.source)
        ):
            try:
                images.embeddings  # noqa: B018 (reading it checks the version)
            except InputError as error:
                yield f"The set {result.name} is out of date: {error}."


def require_sound_audit(manifest: Manifest, name: str) -> None:
    """Refuse to act on findings that drop images for having copies in a set which has changed since."""
    record = manifest.audits[name]
    if record.findings["leak"] and (changed := _changed_partners(manifest, name)):
        together = (f"{n}={manifest.audits[n].source}" for n in record.audited_with if n in manifest.audits)
        raise InputError(
            f"the findings of the set {name} are out of date: it has duplicates in {', '.join(changed)}, which has "
            f"since been audited separately; audit them together, as gric-ray audit {shlex.join(together)} "
            f"--out {shlex.quote(manifest.location or 'DIR')}"
        )


def _changed_partners(manifest: Manifest, name: str) -> list[str]:
    versions = {other: record.images.version for other, record in manifest.audits.items()}
    return [n for n, then in manifest.audits[name].audited_with.items() if n != name and versions.get(n, "") != then]


def _reason(folder: ResultFolder, result: ResultSet, log: DecisionLog) -> str | None:
    record, images = result.record, result.record.images
    if result.part == AUDIT and (changed := _changed_partners(folder.manifest, result.name)):
        return f"it was audited together with {', '.join(changed)}, which has changed since"
    if record.from_audit is not None:
        with contextlib.suppress(GricRayError, OSError):  # nothing is known of a folder that is not at hand
            if (link := folder.link(record.source)) and link.audit and link.audit.inputs != record.from_audit:
                return "it was taken from an audit that has been replaced since"
    elif not images.folder:
        for listed in folder.manifest.listed.values():
            is_same_set = listed.set == images.set and listed.source_key == images.source_key
            if is_same_set and images.version not in (None, listed.version):
                return "its files have changed since"
    if record.decided_until is not None and log.about(result.images).until > record.decided_until:
        return "decisions on its images have been made since"
    return None
