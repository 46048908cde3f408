"""The stages that every job shares: open the folder and the sets, encode, and conclude."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gric_ray import files
from gric_ray.auditing.findings import FINDINGS
from gric_ray.decoding.levels import Levels, NoWindowError
from gric_ray.detector import Detector
from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders.checkpoints import is_folder
from gric_ray.errors import InputError
from gric_ray.fitting.rows import UNLABELLED
from gric_ray.job import provenance, sets
from gric_ray.job.conclude import conclude
from gric_ray.job.fitting import Keeps
from gric_ray.job.journal import Journal
from gric_ray.job.teaching import Decisions, Teaching
from gric_ray.pipeline import cluster, notices, waiting
from gric_ray.pipeline.encode import encode_sets
from gric_ray.pipeline.encoding import Encoding
from gric_ray.pipeline.listing import discover_large
from gric_ray.pipeline.session import session
from gric_ray.pipeline.targets import EmbeddedSet, Target
from gric_ray.pipeline.windows import with_windows
from gric_ray.settings import Settings
from gric_ray.sources.base import Census
from gric_ray.sources.columns import Columns
from gric_ray.sources.discovery import Found, Origin, glance
from gric_ray.sources.layouts import Reading
from gric_ray.storage.finished import from_audit, home_of, root_of
from gric_ray.storage.history import holds_fit
from gric_ray.storage.lease import Lease, leased
from gric_ray.storage.output import Output, Record, scored
from gric_ray.vocabulary.classes import Vocabulary

log = logging.getLogger(__name__)

_OUR_COLUMNS = {
    *FINDINGS.names,
    *"set decision predicted_label ood_score p_value q_value is_ood looks set_name file_index".split(),
}


@dataclass(frozen=True)
class Opened:
    found: Mapping[str, Found]
    choice: provenance.ModelChoice
    encoding: Encoding | None
    lease: Lease

    @property
    def has_pixels(self) -> bool:
        return not any(source.embeddings for source in self.found.values())


class Stages:
    """A subclass puts these in order, and is used once."""

    def __init__(self, sources: Mapping[str, str], output: Output, settings: Settings) -> None:
        self._sources, self._output, self._settings = sets.checked_sources(sources), output, settings
        self._journal = Journal()
        self._clock, self._note = self._journal.clock, self._journal.note

    def _columns(self, opened: Opened) -> dict[str, Columns]:
        """Refuses a name that no set has, as far as can be known before every tar is read."""
        names, root, columns = self._settings.keep_columns, self._settings.list_root, {}
        if ours := [name for name in names if name.lower() in _OUR_COLUMNS or name.lower().startswith("score_")]:
            raise InputError(f"--keep-columns {ours[0]}: gric-ray writes a column of that name itself")
        missing = set(names)
        for name, found in opened.found.items():
            home = home_of(self._output, name, {"kind": found.kind, "source": found.url})
            columns[name] = Columns(names, home, files.locate(root) if root else found.root)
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
        self, opened: Opened, first: Found, census: Census, keep: frozenset[str] | None, vocabulary: Vocabulary
    ) -> tuple[EncoderSpec | None, int]:
        """The model of a fit on `first`, and its dimensions. Every set must suit it."""
        labels = sets.labels_of(census, keep, ignore_labels=self._settings.ignore_labels)
        has_names = vocabulary.has_names(labels, census.names)
        spec, note = provenance.trusted_spec(first, opened.choice, opened.encoding, self._settings, has_names=has_names)
        dimensions = spec.dimensions if spec else first.embeddings.files.dimensions if first.embeddings else 0
        self._note(note, *provenance.check_sets(opened.found, opened.encoding, spec, dimensions))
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
                n: Origin.of(url, list_root=settings.list_root, output=output.root, reading=Reading.of(settings))
                for n, url in self._sources.items()
            }
            small = {name: seen for name, origin in origins.items() if (seen := from_audit(origin) or glance(origin))}
        output.state()
        with ExitStack() as stack:
            lease = stack.enter_context(leased(output.root))
            if detector and output.state().get("fitted_with") and not holds_fit(output, detector):
                raise InputError(f"{output.root} holds another detector, fitted there; choose another --out")
            with self._clock("model"):
                choice = (
                    provenance.choose_model(small, detector, output, settings) if len(small) == len(origins) else None
                )
            with self._clock("starting Ray"):
                encodes = not all(name in small and small[name].embeddings for name in origins)
                stack.enter_context(session(settings.address, encodes=encodes))
                stack.enter_context(waiting.at_most(settings.stall_timeout))
                stack.enter_context(notices.told_to(self._note))
                cluster.require_shared(
                    [lease.url, *(o.root for n, o in origins.items() if n not in small and not o.is_list)]
                )
            self._mark_folder()
            with self._clock("listing"):
                found = {n: small.get(n) or discover_large(origin, output.listings(n)) for n, origin in origins.items()}
            with self._clock("model"):
                choice = choice or provenance.choose_model(found, detector, output, settings)
                model = [choice.model.spec.model] if choice.model and is_folder(choice.model.spec.model) else []
                cluster.require_shared([*(source.a_file for source in found.values() if source.a_file), *model])
                encoding = provenance.encoding_for(found, choice, settings)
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
            censuses = [source.census for source in found.values() if source.is_listed]
            if len(censuses) == len(found):
                self._require_label_column(censuses)
            yield Opened(found, choice, encoding, lease)

    def _require_label_column(self, censuses: Iterable[Census]) -> None:
        column = None if self._settings.ignore_labels else self._settings.label_column
        if column and not any(census.labels.keys() - {UNLABELLED} for census in censuses):
            raise InputError(f"--label-column {column}: no source has labels in a column of that name")

    def _mark_folder(self) -> None:
        """As format 2. The sets of format 1 learn their roots while their listings are still there."""
        earlier = self._output.state().get("sets", {})
        roots = {name: record | {"root": root_of(self._output, name, record)} for name, record in earlier.items()}
        self._output.remember(sets=roots)

    def _targets(self, opened: Opened, keeps: Keeps, encoding: Encoding) -> list[tuple[Target, Found]]:
        store = partial(self._output.store, encoder=encoding.spec, attempt=encoding.decoder.signature)
        return [
            (Target(name, found.kind, self._output.listings(name), store(name), keeps.get(name)), found)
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
                    levels: Levels | None = with_windows(targets, encoding.decoder, met)
                    opened = replace(opened, encoding=encoding.with_levels(levels))
        if encoding and (levels := encoding.spec.levels):
            self._note(*(f"Images of {levels.describe(kind)} (--value-range, --bands)." for kind in levels.spans))
        done = {}
        for name, found in opened.found.items():
            result = encoded.get(name) or sets.as_given(name, found, keeps.get(name), output)
            ignores = self._settings.ignore_labels or result.embeddings.ignore_labels
            done[name] = replace(result, embeddings=replace(result.embeddings, ignore_labels=ignores))
            self._note(*sets.notes_on(name, result))
        self._require_label_column(result.census for result in done.values())
        return opened, done

    def _conclude(self, opened: Opened, records: dict[str, dict[str, Any]], *, has_scored: bool) -> None:
        encoder = opened.encoding.spec if opened.encoding else None
        conclude(self._output, opened.lease, records, encoder, self._settings, self._journal, has_scored=has_scored)
