"""The step that every job shares: gives each image an embedding or an error row, and records the counts."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gric_ray.data.decoding.levels import NoWindowError
from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.base import Skipped, printable
from gric_ray.data.sources.discovery import DiscoveredSet
from gric_ray.data.vocabulary.classes import quote_labels
from gric_ray.engine.cluster.tasks import parallel_map_for
from gric_ray.engine.encode.targets import EmbeddedSet, EncodeTarget, check_failures
from gric_ray.engine.stages.encode import encode_sets
from gric_ray.engine.stages.value_ranges import measure_windows
from gric_ray.errors import InputError
from gric_ray.jobs.context import JobContext
from gric_ray.results.failures import cause
from gric_ray.results.layout import SET_ASIDE
from gric_ray.results.records import SetRecord
from gric_ray.wording import counted

log = logging.getLogger(__name__)

KeptLabels = Mapping[str, frozenset[str] | None]  # by set; None keeps every label


def encode_images(job: JobContext, kept_labels: KeptLabels, *, audits: bool = False) -> dict[str, EmbeddedSet]:
    """Encode whatever has no embedding yet. This is the first step that changes the result folder."""
    writer, before = job.writer, job.writer.manifest
    sources = {one.version.source_key: one.images.source for one in job.sets.values()}
    listed = sum(found.label_counts.images for found in job.found.values() if found.shards)
    with job.timer("listing"):
        writer.begin({n: one.as_new() for n, one in job.sets.items()}, sources, parallel_map_for(listed), audits=audits)
    _locate_images(job)
    encoded, done = _encode(job, kept_labels), {}
    _locate_images(job)  # the tars are listed now
    for name, one in job.sets.items():
        result = encoded.get(name) or _as_given(job, name, kept_labels.get(name))
        ignores = job.settings.ignore_labels or result.embeddings.ignore_labels
        done[name] = replace(result, embeddings=replace(result.embeddings, ignore_labels=ignores))
        earlier, scored = before.listed.get(name), before.scored.get(name)
        is_new_day = job.settings.date and scored and scored.date != job.settings.date
        is_new_source = earlier and earlier.source_key != one.version.source_key and result.encoded == result.listed
        excludes_others = earlier and earlier.exclude != one.version.exclude
        job.note(*_notes_on_skipped(name, _skipped(job, name, result)))
        job.note(*_notes_on(name, result, expects_changes=bool(is_new_day or is_new_source or excludes_others)))
    every = sum((_skipped(job, name, result) for name, result in done.items()), Skipped())
    if job.settings.exclude and not (every.excluded or every.excluded_containers):
        job.note(f"--exclude matches no image: {', '.join(job.settings.exclude)}.")
    job.require_label_column(result.label_counts for result in done.values())
    job.decisions = job.decisions.saved(writer, job.sets)
    return done


def encode_targets(
    job: JobContext, kept_labels: KeptLabels, subfolder: str | None = None
) -> list[tuple[EncodeTarget, DiscoveredSet]]:
    """Pair each set of images with the place for its rows. A `subfolder` is for a second pass over the pixels."""
    assert job.encoding
    spec, decoder_signature, writer = job.encoding.spec, job.encoding.decoder.signature, job.writer
    return [
        (
            EncodeTarget(
                n,
                found.kind,
                writer.listings(n),
                writer.store(n, spec, decoder_signature, subfolder),
                kept_labels.get(n),
            ),
            found,
        )
        for n, found in job.found.items()
        if not found.embeddings
    ]


def set_record(job: JobContext, name: str, done: EmbeddedSet) -> SetRecord:
    """Return what the folder will remember of an encoded set."""
    one, keep = job.sets[name], done.embeddings.keep
    found, audit = one.found, one.link and one.link.audit
    unlabelled_files = len(found.embeddings.damaged) if found.embeddings else 0
    other_classes = max(done.label_counts.images + unlabelled_files - done.listed, 0)
    skipped = _skipped(job, name, done)
    return SetRecord(
        source=found.url,
        root=printable(found.root),
        kind=found.kind,
        listed=done.listed,
        failed=done.failures.total(),
        ignored=found.ignored + done.label_counts.ignored + other_classes,
        encoded=done.encoded,
        incomplete=done.label_counts.incomplete,
        failures=dict(done.failures.most_common()),
        kept_labels=None if keep is None else tuple(sorted(keep)),
        label_column=done.embeddings.label_column,
        labels_from=audit.labels_from if audit else job.settings.label_column,
        ignores_labels=done.embeddings.ignore_labels,
        images=one.version,
        masks=audit.masks if audit else skipped.masks,
        mask_rules=audit.mask_rules if audit else tuple(sorted(skipped.mask_rules, key=lambda rule: rule.order)),
        excluded=skipped.excluded,
        exclude=done.embeddings.exclude,
        from_audit=audit.inputs if audit else None,
        decided_until=job.decisions.stored.about(one.images).until if audit else None,
    )


def with_late_failures(job: JobContext, name: str, done: EmbeddedSet, rows: int, failures: Counter[str]) -> EmbeddedSet:
    """Add the failures of the stage that read the embeddings, and check that its `rows` account for all the rest."""
    failures = done.failures + failures
    if rows + failures.total() != done.listed:
        raise InputError(f"the files of the set {name} changed while the job ran; run it again")
    check_failures(name, failures, done.listed, job.settings.max_failed_share)
    return replace(done, failures=failures)


def unscored_records(job: JobContext, done: Mapping[str, EmbeddedSet]) -> dict[str, SetRecord]:
    """Return the records of sets that this job does not score. A name that has scores keeps those, and their record."""
    scored = job.writer.manifest.scored
    return {
        name: replace(scored[name], encoded=result.encoded) if name in scored else set_record(job, name, result)
        for name, result in done.items()
    }


def _locate_images(job: JobContext) -> None:
    """Point each set at its listing in the result folder, now that the writer has put it there."""
    for name, one in job.sets.items():
        images = job.folder.images_of(one.version, name=name, date=None, label_column=one.images.label_column)
        job.sets[name] = replace(one, images=images)


def _encode(job: JobContext, kept_labels: KeptLabels) -> dict[str, EmbeddedSet]:
    """Run the encoding stage. It starts again, with their range measured, when it meets images of high bit depth."""
    while encoding := job.encoding:
        job.writer.set_encoder(encoding.spec)
        with job.timer("encoding"):
            targets = encode_targets(job, kept_labels)
            try:
                encoded, job.log.encoding = encode_sets(targets, encoding, job.writer.lease)
            except NoWindowError as error:
                log.info("Measuring the range of values, since there are images of %s", error.args[1])
                job.encoding = encoding.with_levels(measure_windows(targets, encoding.decoder, error))
                continue
        if levels := encoding.spec.levels:
            job.note(
                *(f"Images of {levels.describe(kind)} (change with --value-range or --bands)." for kind in levels.spans)
            )
        return encoded
    return {}


def _as_given(job: JobContext, name: str, keep: frozenset[str] | None) -> EmbeddedSet:
    """Return the counts of a set that is embeddings already. Its damaged files become error rows."""
    found = job.sets[name].found
    assert found.embeddings
    damaged, embeddings = found.embeddings.damaged, found.embeddings.files
    job.writer.write_damaged_files(name, damaged)
    kept = sum(count for label, count in found.label_counts.labels.items() if keep is None or label in keep)
    left_out = found.label_counts.images - kept + found.label_counts.skipped.excluded
    listed = kept if embeddings.is_filtered else embeddings.rows + len(damaged) - left_out
    failures = Counter(cause(reason) for _, reason in damaged)
    return EmbeddedSet(
        embeddings if keep is None else replace(embeddings, keep=keep), found.label_counts, listed, failures
    )


def _skipped(job: JobContext, name: str, done: EmbeddedSet) -> Skipped:
    return job.sets[name].found.skipped + done.label_counts.skipped


def _notes_on_skipped(name: str, skipped: Skipped) -> Iterator[str]:
    counts = {"image": skipped.excluded, "whole file": skipped.excluded_containers}
    if left_out := " and ".join(counted(count, noun) for noun, count in counts.items() if count):
        yield f"--exclude leaves out {left_out} of the set {name}."
    if skipped.masks:
        yield (
            f"The set {name} has {counted(skipped.masks, 'mask')}, such as {skipped.first_mask}. Masks are not read "
            "as images (change with --masks-as-images), and --copy-to copies each with its image."
        )


def _notes_on(name: str, done: EmbeddedSet, *, expects_changes: bool) -> Iterator[str]:
    if damaged := done.label_counts.incomplete:
        yield f"The set {name} has {counted(len(damaged), 'incomplete or damaged shard')}, such as {damaged[0]}."
    if done.set_aside and not expects_changes:
        count, emptied = done.set_aside.total(), done.set_aside.keys() - done.label_counts.labels.keys() - {UNLABELLED}
        yield (
            f"{counted(count, 'image')} of the set {name} {'is' if count == 1 else 'are'} gone or changed"
            + f", and no image is left of {quote_labels(emptied)}" * bool(emptied)
            + f". The old embeddings are kept in {SET_ASIDE}/, and are used again if the files come back."
        )
