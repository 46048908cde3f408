"""`gric-ray audit`: encodes the sets, and looks for faults in them as one collection."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gric_ray.auditing.ensemble import MIN_ROWS
from gric_ray.auditing.findings import KINDS, name_in_findings
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import UNLABELLED, Grouping
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.sources.groups import grouping_of
from gric_ray.data.vocabulary.classes import Vocabulary, quote_labels
from gric_ray.detection.fitting.feedback import Feedback
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.engine.encode.targets import EmbeddedSet
from gric_ray.engine.stages.audit import AuditCounts, AuditStage
from gric_ray.engine.stages.image_stats import with_stats
from gric_ray.engine.stages.partitions import audit_partitions
from gric_ray.errors import InputError
from gric_ray.io import tables
from gric_ray.io.serialisation import digest
from gric_ray.jobs.box_audit import audit_boxes
from gric_ray.jobs.context import JobContext, open_job
from gric_ray.jobs.encoding import (
    KeptLabels,
    encode_images,
    encode_targets,
    set_record,
    unscored_records,
    with_late_failures,
)
from gric_ray.jobs.feedback import gather_feedback, require_same_model
from gric_ray.jobs.finish import finish_job
from gric_ray.jobs.fit_checks import check_labels, model_of_fit, prepare_fit
from gric_ray.jobs.model_choice import AUTO_MODEL
from gric_ray.jobs.model_trial import choose_by_trial, model_before_trial
from gric_ray.jobs.stray_groups import group_strays
from gric_ray.models.box_runtime import BoxRuntime
from gric_ray.models.fit_setup import FitSetup
from gric_ray.results.records import AuditRecord, StrayGroup
from gric_ray.settings import Settings
from gric_ray.wording import counted

log = logging.getLogger(__name__)

# Raise one when the same inputs give other findings, so that the earlier ones move to history/.
_RULES_VERSION, _BOX_RULES_VERSION = 2, 1
_RECORDED_SETTINGS = "classes keep_classes template informative_template lexicon seed group_by ignore_labels decisions"


def audit(sources: Mapping[str, str], out: str, settings: Settings) -> None:
    settings, vocabulary = replace(settings, detectors=()), Vocabulary(settings)
    if is_auto := settings.model == AUTO_MODEL and not settings.boxes:
        settings = replace(settings, model=model_before_trial(out))
    with open_job(sources, out, settings, vocabulary=vocabulary, with_classes=sources, audits=True) as job:
        encoded = _encode_for_boxes(job) if settings.boxes else _encode(job, vocabulary, tries_models=is_auto)
        done, setup = encoded.done, encoded.setup
        with job.timer("finding copies"):
            log.info("Finding copies among %s", counted(sum(result.usable for result in done.values()), "image"))
            feedback = gather_feedback(job, done, encoded.spec) if setup else None
            embeddings = _embeddings_to_audit(job, encoded.kept_labels, done)
            stage = AuditStage(
                audit_partitions(embeddings, {name: job.columns(name) for name in done}), job.writer.layout
            )
            run_here_or_on_worker(stage.rows, stage.find_copies)
        with job.timer("judging"):
            log.info("Looking for %sbad pictures", "strays, wrong labels and " * bool(setup))
            inputs = _digest_of_inputs(job, done, embeddings, setup, feedback)
            earlier_rows = sum(record.audited for record in job.writer.manifest.audits.values())
            job.note(job.writer.replace_audits(done.keys(), inputs, parallel_map_for(earlier_rows)))
            results = _judge(job, stage, done, setup, feedback)
            done = {n: with_late_failures(job, n, done[n], r.counts["audited"], r.failures) for n, r in results.items()}
            groups = {name: _stray_groups(stage, name, results[name], setup) if setup else () for name in done}
        records = {n: _record(job, n, done[n], results[n], groups[n], inputs) for n in done}
        if settings.boxes:
            records = {n: replace(records[n], boxes=some) for n, some in audit_boxes(job, stage.partitions).items()}
        job.writer.record_audits(records)
        finish_job(job, unscored_records(job, done), encoder=encoded.spec)


class _Encoded(NamedTuple):
    done: dict[str, EmbeddedSet]
    kept_labels: KeptLabels
    spec: EncoderSpec | None
    setup: FitSetup | None  # None where whole images are not judged as strays, or by their labels


def _encode(job: JobContext, vocabulary: Vocabulary, *, tries_models: bool) -> _Encoded:
    first = min(job.found.values(), key=lambda found: found.embeddings is not None)  # images, if any set has them
    with job.timer("model"):
        counts = {name: found.label_counts for name, found in job.found.items()}
        kept_labels = check_labels(counts, vocabulary, job.settings)
        _groupings(job)  # refuses an unknown column
        if tries_models:
            choose_by_trial(job, kept_labels)
        job.encoding = job.encoding and replace(job.encoding, measures=True)
        keep = None if None in kept_labels.values() else frozenset[str]().union(*filter(None, kept_labels.values()))
        spec, dimensions = model_of_fit(job, first, sum(counts.values(), LabelCounts()), keep, vocabulary)
        require_same_model(job, spec, dimensions)
    done = encode_images(job, kept_labels, audits=True)
    with job.timer("model"):  # only now are the labels of every tar known
        counts = {name: result.label_counts for name, result in done.items()}
        check_labels(counts, vocabulary, job.settings)
        total = sum(counts.values(), LabelCounts())
        return _Encoded(
            done, kept_labels, spec, prepare_fit(job, first, keep, vocabulary, spec, total, has_pixels=False)
        )


def _encode_for_boxes(job: JobContext) -> _Encoded:
    """Encode the images and their patches. No image is called a stray, since a background without objects would be."""
    if not (job.encoding and job.has_pixels):
        raise InputError("--boxes needs the images themselves; name the data set's folder, not a result folder")
    _groupings(job)
    job.encoding = replace(job.encoding, measures=True, start=BoxRuntime)
    return _Encoded(encode_images(job, {}, audits=True), {}, job.encoding.spec, None)


def _groupings(job: JobContext) -> dict[str, Grouping | None]:
    return {
        name: grouping_of(one.found, one.images.listed_images, job.settings.group_by) for name, one in job.sets.items()
    }


def _embeddings_to_audit(
    job: JobContext, kept_labels: KeptLabels, done: Mapping[str, EmbeddedSet]
) -> dict[str, EmbeddingFiles]:
    """Return each set's embeddings, with image statistics and with --decisions applied."""
    embeddings = {name: result.embeddings for name, result in done.items()}
    if job.encoding:
        for target, _ in encode_targets(job, kept_labels):
            embeddings[target.name] = with_stats(embeddings[target.name], target, job.encoding.decoder)
    if not job.settings.decisions:
        return embeddings
    return {
        name: replace(some, edits=job.decisions.about(job.sets[name].images).edits) for name, some in embeddings.items()
    }


def _digest_of_inputs(
    job: JobContext,
    done: Mapping[str, EmbeddedSet],
    embeddings: Mapping[str, EmbeddingFiles],
    setup: FitSetup | None,
    feedback: Feedback | None,
) -> str:
    """Hash all that the findings depend on. Earlier findings with the same digest need no place in history/."""
    settings, sets = job.settings, []
    for name, result in done.items():
        record = set_record(job, name, result)
        images = record.images.version, record.from_audit, record.listed, record.failed
        labels = record.kept_labels, record.label_column, record.ignores_labels, sorted(embeddings[name].edits.items())
        sets.append((name, *images, *labels))
    learned = (digest(setup.priors), digest(feedback)) if setup else (_BOX_RULES_VERSION, settings.model is None)
    return tables.digest_of([*sets, *learned, _RULES_VERSION, settings.seed, settings.group_by, settings.keep_columns])


def _judge(
    job: JobContext,
    stage: AuditStage,
    done: Mapping[str, EmbeddedSet],
    setup: FitSetup | None,
    feedback: Feedback | None,
) -> dict[str, AuditCounts]:
    total = sum((result.label_counts for result in done.values()), LabelCounts())
    labels = Counter({UNLABELLED: total.images}) if job.settings.ignore_labels else total.labels
    work = partial(stage.judge, labels, setup.priors if setup else None, job.settings, _groupings(job), feedback)
    results, has_ensemble = run_here_or_on_worker(stage.rows, work)
    if setup and not has_ensemble:
        job.note(f"Strays and wrong labels can be found only among {MIN_ROWS} or more different images.")
    if lone := [label for label, count in labels.items() if count == 1 and label != UNLABELLED]:
        job.note(f"These classes have one image each, so their labels cannot be checked: {quote_labels(lone)}.")
    if unseen := ", ".join(name for name, result in results.items() if not result.has_pixels):
        job.note(f"Without the pixels of {unseen}, copies are only likely ones, and quality is not judged.")
    return results


def _stray_groups(stage: AuditStage, name: str, result: AuditCounts, setup: FitSetup) -> tuple[StrayGroup, ...]:
    own = [partition.embeddings for partition in stage.partitions if partition.set_name == name]
    pieces = [(stage.layout.findings_file(name, embeddings), embeddings) for embeddings in own]
    work = partial(
        group_strays, pieces, "is_stray", result.counts["stray"], setup.lexicon, parallel_map_for(stage.rows)
    )
    return run_here_or_on_worker(stage.rows, work)[0]


def _record(
    job: JobContext, name: str, done: EmbeddedSet, result: AuditCounts, groups: tuple[StrayGroup, ...], inputs: str
) -> AuditRecord:
    settings, record = job.settings, set_record(job, name, done)
    if settings.decisions:
        record = replace(record, decided_until=job.decisions.stored.about(job.sets[name].images).until)
    sources = {other: found.url for other, found in job.found.items()}
    return record.extended(
        AuditRecord,
        audited=result.counts["audited"],
        clean=result.counts["clean"],
        findings={kind: result.counts[kind] for kind in KINDS},
        has_pixels=result.has_pixels,
        label_report=result.label_report,
        names=done.label_counts.names,
        columns=tuple(map(name_in_findings, settings.keep_columns)),
        groups=groups,
        basis={"sources": sources} | {key: getattr(settings, key) for key in _RECORDED_SETTINGS.split()},
        inputs=inputs,
        audited_with={other: one.version.version for other, one in job.sets.items()},
    )
