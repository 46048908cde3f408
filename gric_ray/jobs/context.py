"""The stages that every job shares: open the folder and the sets, encode, and conclude."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gric_ray.auditing.findings import FINDINGS
from gric_ray.data.decoding.levels import Levels, NoWindowError
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.sources.columns import Columns
from gric_ray.data.sources.discovery import DiscoveredSet, SourceSpec, discover_if_small
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster import resources, stalls, worker_warnings
from gric_ray.engine.cluster.session import session
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EmbeddedSet, EncodeTarget
from gric_ray.engine.stages.encode import encode_sets
from gric_ray.engine.stages.listing import discover_large
from gric_ray.engine.stages.value_ranges import measure_windows
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.jobs import model_choice, sets
from gric_ray.jobs.feedback import Decisions, Teaching
from gric_ray.jobs.finish import conclude
from gric_ray.jobs.fit_checks import Keeps
from gric_ray.jobs.run_log import Journal
from gric_ray.models.checkpoints import is_folder
from gric_ray.results.finished import from_audit, home_of, root_of
from gric_ray.results.folder import Output, Record, scored
from gric_ray.results.history import holds_fit
from gric_ray.results.lease import Lease, leased
from gric_ray.settings import Settings

log = logging.getLogger(__name__)

_OUR_COLUMNS = {
    *FINDINGS.names,
    *"set decision predicted_label ood_score p_value q_value is_ood looks set_name file_index".split(),
}


@dataclass(frozen=True)
class Opened:
    found: Mapping[str, DiscoveredSet]
    choice: model_choice.ModelChoice
    encoding: EncodingConfig | None
    lease: Lease

    @property
    def has_pixels(self) -> bool:
        return not any(source.embeddings for source in self.found.values())


class Stages:
    """A subclass puts these in order, and is used once."""

    def __init__(self, sources: Mapping[str, str], output: Output, settings: Settings) -> None:
        self._sources, self._output, self._settings = sets.checked_sources(sources), output, settings
        self._journal = Journal()
        self._clock, self._note = self._journal.timer, self._journal.note

    def _columns(self, opened: Opened) -> dict[str, Columns]:
        """Refuses a name that no set has, as far as can be known before every tar is read."""
        names, root, columns = self._settings.keep_columns, self._settings.list_root, {}
        if ours := [name for name in names if name.lower() in _OUR_COLUMNS or name.lower().startswith("score_")]:
            raise InputError(f"--keep-columns {ours[0]}: gric-ray writes a column of that name itself")
        missing = set(names)
        for name, found in opened.found.items():
            home = home_of(self._output, name, {"kind": found.kind, "source": found.url})
            columns[name] = Columns(names, home, files.normalise_path(root) if root else found.root)
            if missing:
                missing -= columns[name].among(found) if found.is_listed else missing
        if missing:
            raise InputError(f"--keep-columns {min(missing)}: no source has that column")
        return columns

    def _decisions(self) -> Decisions | None:
        return Decisions.at(self._settings.decisions, self._output) if self._settings.decisions else None

    def _teaching(
        self, decisions: Decisions | None, opened: Opened, done: Mapping[str, EmbeddedSet], spec: EncoderSpec | None
    ) -> Teaching:
        own = {name: result.embeddings for name, result in done.items()}
        teaching = decisions.teaching(opened.found, own, spec) if decisions else Teaching()
        self._note(*teaching.notes)
        return teaching

    def _embedded(self, opened: Opened, done: Mapping[str, EmbeddedSet]) -> dict[str, Record]:
        """The records of sets that this job does not score. One that has scores keeps them, and its record."""
        earlier = scored(self._output.state().get("sets", {}))
        records = {name: sets.record_of(opened.found[name], result) for name, result in done.items()}
        for name in records.keys() & earlier.keys():
            if done[name].encoded or done[name].set_aside:
                self._note(f"The set {name} has changed since it was scored. Its scores are kept as they were.")
            records[name] = earlier[name] | {"encoded": done[name].encoded}
        return records

    def _spec(
        self,
        opened: Opened,
        first: DiscoveredSet,
        label_counts: LabelCounts,
        keep: frozenset[str] | None,
        vocabulary: Vocabulary,
    ) -> tuple[EncoderSpec | None, int]:
        """The model of a fit on `first`, and its dimensions. Every set must suit it."""
        labels = sets.labels_of(label_counts, keep, ignore_labels=self._settings.ignore_labels)
        has_names = vocabulary.has_names(labels, label_counts.names)
        spec, note = model_choice.trusted_spec(
            first, opened.choice, opened.encoding, self._settings, has_names=has_names
        )
        dimensions = spec.dimensions if spec else first.embeddings.files.dimensions if first.embeddings else 0
        self._note(note, *model_choice.check_sets(opened.found, opened.encoding, spec, dimensions))
        return spec, dimensions

    @contextmanager
    def _opened(
        self, detector: Detector | None, vocabulary: Vocabulary | None = None, named: Collection[str] = ()
    ) -> Iterator[Opened]:
        """Takes the folder, starts Ray and lists the sets. Whatever can be refused without Ray is refused first.

        The `vocabulary` speaks of the sets that are `named`.
        """
        settings, output = self._settings, self._output
        if same := [
            name
            for name, url in self._sources.items()
            if files.is_same(url, output.root) and "audits" not in output.state()
        ]:
            raise InputError(f"--out is the source of the set {same[0]}; give the results a folder of their own")
        with self._clock("listing"):
            origins = {
                n: SourceSpec.of(
                    url, list_root=settings.list_root, output=output.root, options=LabelOptions.of(settings)
                )
                for n, url in self._sources.items()
            }
            small = {
                name: seen
                for name, origin in origins.items()
                if (seen := from_audit(origin) or discover_if_small(origin))
            }
        output.state()
        with ExitStack() as stack:
            lease = stack.enter_context(leased(output.root))
            if detector and output.state().get("fitted_with") and not holds_fit(output, detector):
                raise InputError(f"{output.root} holds another detector, fitted there; choose another --out")
            with self._clock("model"):
                choice = (
                    model_choice.choose_model(small, detector, output, settings) if len(small) == len(origins) else None
                )
            with self._clock("starting Ray"):
                encodes = not all(name in small and small[name].embeddings for name in origins)
                stack.enter_context(session(settings.address, encodes=encodes))
                stack.enter_context(stalls.stall_timeout(settings.stall_timeout))
                stack.enter_context(worker_warnings.reporting_to(self._note))
                resources.require_shared(
                    [lease.url, *(o.root for n, o in origins.items() if n not in small and not o.is_list)]
                )
            self._mark_folder()
            with self._clock("listing"):
                found = {n: small.get(n) or discover_large(origin, output.listings(n)) for n, origin in origins.items()}
            with self._clock("model"):
                choice = choice or model_choice.choose_model(found, detector, output, settings)
                model = [choice.model.spec.model] if choice.model and is_folder(choice.model.spec.model) else []
                resources.require_shared(
                    [*(source.sample_file for source in found.values() if source.sample_file), *model]
                )
                encoding = model_choice.encoding_for(found, choice, settings)
            with self._clock("listing"):
                for name, source in found.items():
                    found[name] = sets.open_set(
                        name,
                        source,
                        output,
                        vocabulary if name in named else None,
                        ignore_labels=settings.ignore_labels,
                    )
                    self._note(*found[name].notes)
            counts_by_set = [source.label_counts for source in found.values() if source.is_listed]
            if len(counts_by_set) == len(found):
                self._require_label_column(counts_by_set)
            yield Opened(found, choice, encoding, lease)

    def _require_label_column(self, counts_by_set: Iterable[LabelCounts]) -> None:
        column = None if self._settings.ignore_labels else self._settings.label_column
        if column and not any(label_counts.labels.keys() - {UNLABELLED} for label_counts in counts_by_set):
            raise InputError(f"--label-column {column}: no source has labels in a column of that name")

    def _mark_folder(self) -> None:
        """As format 2. The sets of format 1 learn their roots while their listings are still there."""
        earlier = self._output.state().get("sets", {})
        roots = {name: record | {"root": root_of(self._output, name, record)} for name, record in earlier.items()}
        self._output.remember(sets=roots)

    def _targets(
        self, opened: Opened, keeps: Keeps, encoding: EncodingConfig
    ) -> list[tuple[EncodeTarget, DiscoveredSet]]:
        store = partial(self._output.store, encoder=encoding.spec, attempt=encoding.decoder.signature)
        return [
            (EncodeTarget(name, found.kind, self._output.listings(name), store(name), keeps.get(name)), found)
            for name, found in opened.found.items()
            if not found.embeddings
        ]

    def _encode(self, opened: Opened, keeps: Keeps) -> tuple[Opened, dict[str, EmbeddedSet]]:
        """From here on the folder changes: it is unfinished until run.json is back. The encoding may gain windows."""
        output, encoded = self._output, dict[str, EmbeddedSet]()
        opened.lease.require()
        output.begin()
        for name, found in opened.found.items():
            output.listings(name).keep_only(shard for shard in found.shards if not shard.unlisted)
        while encoding := opened.encoding:
            output.remember(encoder=encoding.spec.to_json())
            with self._clock("encoding"):
                targets = self._targets(opened, keeps, encoding)
                try:
                    encoded, self._journal.facts["encoding"] = encode_sets(targets, encoding, opened.lease)
                    break
                except NoWindowError as met:
                    log.info("Measuring the range of values, since there are images of %s", met.args[1])
                    levels: Levels | None = measure_windows(targets, encoding.decoder, met)
                    opened = replace(opened, encoding=encoding.with_levels(levels))
        if encoding and (levels := encoding.spec.levels):
            self._note(*(f"Images of {levels.describe(kind)} (--value-range, --bands)." for kind in levels.spans))
        done = {}
        for name, found in opened.found.items():
            result = encoded.get(name) or sets.as_given(name, found, keeps.get(name), output)
            ignores = self._settings.ignore_labels or result.embeddings.ignore_labels
            done[name] = replace(result, embeddings=replace(result.embeddings, ignore_labels=ignores))
            self._note(*sets.notes_on(name, result))
        self._require_label_column(result.label_counts for result in done.values())
        return opened, done

    def _conclude(self, opened: Opened, records: dict[str, dict[str, Any]], *, has_scored: bool) -> None:
        encoder = opened.encoding.spec if opened.encoding else None
        conclude(self._output, opened.lease, records, encoder, self._settings, self._journal, has_scored=has_scored)
