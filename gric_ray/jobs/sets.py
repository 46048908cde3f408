"""One named set: from its source to its labels, and from its counts to its entry in run.json."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.base import LabelCounts, printable
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.sources.listings import container_key
from gric_ray.data.sources.walk import File
from gric_ray.data.vocabulary.classes import Vocabulary, quote_labels
from gric_ray.engine.encode.targets import EmbeddedSet
from gric_ray.engine.stages.listing import count_embeddings, open_shards
from gric_ray.engine.stages.score import Scored
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.results.failures import cause, write_failures
from gric_ray.results.folder import SET_ASIDE, Output, Record

_LABEL_SAMPLE_BYTES = 256 << 20


def checked_sources(sources: Mapping[str, str]) -> dict[str, str]:
    """A set's name becomes a folder's, on file systems that may ignore case."""
    if not sources:
        raise InputError("name at least one set, as NAME=SRC")
    for name in sources:
        if not re.fullmatch(r"\w[\w.+ -]{0,99}", name):
            raise InputError(f"a set's name is letters, digits, spaces and _ . + -, not {name!r}")
    if len({name.lower() for name in sources}) < len(sources):
        raise InputError(f"two sets have the same name but for case: {', '.join(sources)}")
    return {name: files.normalise_path(source) for name, source in sources.items()}


def open_set(
    name: str, found: DiscoveredSet, output: Output, vocabulary: Vocabulary | None, *, ignore_labels: bool
) -> DiscoveredSet:
    """Learns what can be known of a set before anything is encoded."""
    if not (stored := found.embeddings):
        return open_shards(found, output.listings(name), _reads_ahead(name, found, output, vocabulary))
    stored = replace(stored, files=replace(stored.files, ignore_labels=ignore_labels or stored.files.ignore_labels))
    labels, repeats = count_embeddings(stored.files)
    notes = [f"The set {name} repeats {repeats:,} ids. Every row is scored."] * bool(repeats)
    if stored.files.is_filtered:
        left_out = stored.files.rows - labels.total()
        notes.append(f"The set {name} leaves out {left_out:,} images that were flagged in {found.url}.")
        found = replace(found, ignored=left_out)
    label_counts = LabelCounts(labels, incomplete=tuple(id_ for id_, _ in stored.damaged), names=stored.names)
    return replace(found, embeddings=stored, label_counts=label_counts, notes=(*found.notes, *notes))


def _reads_ahead(
    name: str, found: DiscoveredSet, output: Output, vocabulary: Vocabulary | None
) -> Callable[[File], bool]:
    """A tar's labels are known only once it is read. It is read ahead where that spares encoding or a late error.

    That is: where its embeddings may be stored already, where classes are to be dropped, and for a sample of the
    tars against which to check a class list.
    """
    if not found.containers:
        return lambda _: False
    stored, aside = (set(map(tables.shard_of, tables.parts(output.folder(k, name)))) for k in ("embeddings", SET_ASIDE))
    sample: float = 0
    if vocabulary:
        sample = math.inf if vocabulary.drops_classes else _LABEL_SAMPLE_BYTES * vocabulary.names_classes
    starts = itertools.accumulate((file.size for file in found.containers), initial=0)
    sampled = {file.name for file, start in zip(found.containers, starts, strict=False) if start < sample}
    return lambda file: None in stored or file.name in sampled or container_key(file) in aside


def labels_of(label_counts: LabelCounts, keep: frozenset[str] | None, *, ignore_labels: bool) -> set[str]:
    labels = set() if ignore_labels else set(label_counts.labels) - {UNLABELLED}
    return labels if keep is None else labels & keep


def as_given(name: str, found: DiscoveredSet, keep: frozenset[str] | None, output: Output) -> EmbeddedSet:
    """A set that is embeddings already. Its error rows are found anew by each job."""
    assert found.embeddings
    damaged, errors = found.embeddings.damaged, output.folder("errors", name)
    tables.remove_parts(errors)
    write_failures(errors, damaged, part=-1)
    kept = sum(count for label, count in found.label_counts.labels.items() if keep is None or label in keep)
    embeddings = found.embeddings.files if keep is None else replace(found.embeddings.files, keep=keep)
    listed = kept if embeddings.is_filtered else embeddings.rows + len(damaged) - (found.label_counts.images - kept)
    return EmbeddedSet(embeddings, found.label_counts, listed, Counter(cause(reason) for _, reason in damaged))


def notes_on(name: str, done: EmbeddedSet) -> Iterator[str]:
    if damaged := done.label_counts.incomplete:
        yield f"The set {name} has {len(damaged)} incomplete or damaged shards, such as {damaged[0]}."
    if done.set_aside:
        emptied = done.set_aside.keys() - done.label_counts.labels.keys() - {UNLABELLED}
        yield (
            f"{done.set_aside.total():,} images of the set {name} are gone or changed since they were encoded"
            + f", and no image is left of {quote_labels(emptied)}" * bool(emptied)
            + f". Their embeddings are kept in {SET_ASIDE}/, and serve again if they come back."
        )


def record_of(found: DiscoveredSet, done: EmbeddedSet, scored: Scored | None = None) -> Record:
    failures, keep = done.failures + (scored.failures if scored else Counter()), done.embeddings.keep
    unnamed = len(found.embeddings.damaged) if found.embeddings else 0  # such a file is listed, and has no label
    record: Record = {
        "source": found.url,
        "root": printable(found.root),
        "kind": found.kind,
        "listed": done.listed,
        "failed": failures.total(),
        "ignored": found.ignored + done.label_counts.ignored + max(done.label_counts.images + unnamed - done.listed, 0),
        "encoded": done.encoded,
        "incomplete": list(done.label_counts.incomplete),
        "failures": dict(failures.most_common()),
        "kept_labels": None if keep is None else sorted(keep),
        "label_column": done.embeddings.label_column,
        "ignores_labels": done.embeddings.ignore_labels,
    }
    if scored:
        accuracy = scored.correct / scored.labelled if scored.labelled else None
        record |= {"scored": scored.scored, "flagged": scored.flagged, "accuracy": accuracy}
    return record
