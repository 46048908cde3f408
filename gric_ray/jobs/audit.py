"""An audit: list, encode while measuring, find copies, judge, and conclude."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from gric_ray.auditing.ensemble import FEWEST_ROWS
from gric_ray.auditing.findings import KINDS
from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.sources.groups import grouping_of
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.engine.encode.targets import EmbeddedSet, check_failures
from gric_ray.engine.stages.audit import Audit, Audited
from gric_ray.engine.stages.image_stats import with_stats
from gric_ray.engine.stages.partitions import audit_partitions
from gric_ray.errors import InputError
from gric_ray.jobs import sets
from gric_ray.jobs.context import Opened, Stages
from gric_ray.jobs.fit_checks import Keeps, check_labels, prepare_fit
from gric_ray.jobs.replacing import drop_audits
from gric_ray.jobs.stray_groups import group_strays
from gric_ray.results.audits import findings_url
from gric_ray.results.folder import Record

log = logging.getLogger(__name__)

_BASIS = (
    "classes",
    "keep_classes",
    "template",
    "informative_template",
    "lexicon",
    "seed",
    "group_by",
    "ignore_labels",
    "decisions",
)


class Auditing(Stages):
    """The sets are judged as one collection."""

    def audit(self) -> None:
        settings, vocabulary = replace(self._settings, detectors=()), Vocabulary(self._settings)
        decisions = self._decisions()
        with self._opened(None, vocabulary, self._sources) as opened:
            columns = self._columns(opened)
            opened = replace(opened, encoding=opened.encoding and replace(opened.encoding, measures=True))
            first = min(opened.found.values(), key=lambda found: found.embeddings is not None)
            with self._clock("model"):
                counts_by_set = {name: found.label_counts for name, found in opened.found.items()}
                keeps = check_labels(counts_by_set, vocabulary, settings)
                keep = None if None in keeps.values() else frozenset[str]().union(*filter(None, keeps.values()))
                spec, _ = self._spec(opened, first, sum(counts_by_set.values(), LabelCounts()), keep, vocabulary)
                groupings = {
                    name: grouping_of(found, columns[name].home, settings.group_by)
                    for name, found in opened.found.items()
                }
            opened, done = self._encode(opened, keeps)
            with self._clock("model"):
                check_labels({name: result.label_counts for name, result in done.items()}, vocabulary, settings)
                label_counts = sum((result.label_counts for result in done.values()), LabelCounts())
                fit_setup = prepare_fit(
                    label_counts, first.stored, keep, vocabulary, spec, opened.choice, settings, has_pixels=False
                )
                self._note(*vocabulary.notes)

            with self._clock("finding copies"):
                log.info("Finding copies among %s images", f"{sum(result.usable for result in done.values()):,}")
                teaching = self._teaching(decisions, opened, done, spec)
                measured = {n: teaching.edited(n, some) for n, some in self._measured(opened, keeps, done).items()}
                audit = Audit(audit_partitions(measured, columns), self._output)
                run_here_or_on_worker(audit.rows, audit.find_copies)
            with self._clock("judging"):
                log.info("Looking for strays, wrong labels and bad pictures")
                opened.lease.require()
                basis = {"sources": self._sources} | {name: getattr(settings, name) for name in _BASIS}
                self._note(*drop_audits(self._output, basis, [name for name in done if done[name].set_aside]))
                labels = Counter({UNLABELLED: label_counts.images}) if settings.ignore_labels else label_counts.labels
                results, has_ensemble = run_here_or_on_worker(
                    audit.rows, partial(audit.judge, labels, fit_setup.priors, settings, groupings, teaching.feedback)
                )
            if not has_ensemble:
                self._note(f"Strays and wrong labels show only among {FEWEST_ROWS} or more different images.")
            if unseen := ", ".join(name for name, result in results.items() if not result.has_pixels):
                self._note(f"Without the pixels of {unseen}, copies are only likely ones, and quality is not judged.")
            records: dict[str, Record] = {
                name: self._record(opened, name, done[name], results[name]) | {"basis": basis} for name in done
            }
            with self._clock("judging"):
                for name, record in records.items():
                    own = [partition.embeddings for partition in audit.partitions if partition.set_name == name]
                    pieces, strays = (
                        [(findings_url(self._output, name, e), e) for e in own],
                        record["findings"]["stray"],
                    )
                    group = partial(
                        group_strays, pieces, "is_stray", strays, fit_setup.lexicon, parallel_map_for(audit.rows)
                    )
                    record["groups"] = run_here_or_on_worker(audit.rows, group)[0]
            self._output.remember(audits=self._output.state()["audits"] | records)
            failed = {name: replace(done[name], failures=done[name].failures + results[name].failures) for name in done}
            self._conclude(opened, self._embedded(opened, failed), has_scored=False)

    def _measured(self, opened: Opened, keeps: Keeps, done: Mapping[str, EmbeddedSet]) -> dict[str, EmbeddingFiles]:
        embeddings = {name: result.embeddings for name, result in done.items()}
        if opened.encoding:
            for target, _ in self._targets(opened, keeps, opened.encoding):
                embeddings[target.name] = with_stats(embeddings[target.name], target, opened.encoding.decoder)
        return embeddings

    def _record(self, opened: Opened, name: str, done: EmbeddedSet, result: Audited) -> Record:
        failures, counts = done.failures + result.failures, result.counts
        if counts["audited"] + failures.total() != done.listed:
            raise InputError(f"the files of the set {name} changed while the job ran; run it again")
        check_failures(name, failures, done.listed, self._settings.max_failed_share)
        return sets.record_of(opened.found[name], replace(done, failures=failures)) | {
            "audited": counts["audited"],
            "clean": counts["clean"],
            "findings": {kind: counts[kind] for kind in KINDS},
            "has_pixels": result.has_pixels,
            "names": done.label_counts.names,
            "columns": self._settings.keep_columns,
        }
