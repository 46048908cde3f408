"""Makes every change to a result folder, in an order that loses nothing if the job is refused or killed.

A job lists its sets into work/, where that changes nothing, and may be refused up to `begin`. Earlier results stay
whole and readable while it encodes. They move to history/ only when new ones are about to take their place.
"""

import contextlib
import itertools
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.embeddings.stored import Failure
from gric_ray.data.sources.base import Shard
from gric_ray.data.sources.listings import Listings
from gric_ray.data.sources.walk import file_info
from gric_ray.detection.detector import Detector
from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files, tables
from gric_ray.io.parallel import ParallelMap
from gric_ray.io.row_writer import write_list
from gric_ray.io.serialisation import write_json
from gric_ray.io.transfer import copy_files, move_files, remove_empty_folders
from gric_ray.results import history
from gric_ray.results.boxes.decisions import BOX_DECISIONS, BoxDecisionLog
from gric_ray.results.checkpoints.store import SetStore
from gric_ray.results.decisions import DECISIONS, DecisionLog, identify_old_rows, read_rows
from gric_ray.results.failures import write_failures
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import (
    AUDIT,
    BOXES,
    EMBEDDINGS_DIR,
    ERRORS_DIR,
    FORMAT,
    ID_TEST,
    LISTING_DIR,
    SCORES,
    SET_ASIDE,
    FolderLayout,
)
from gric_ray.results.lease import Lease, leased
from gric_ray.results.manifest import Manifest, RunRecord
from gric_ray.results.records import AuditRecord, ScoredRecord, SetRecord, SetVersion, SourceRecord
from gric_ray.results.relocation import with_sources
from gric_ray.results.same_fit import fit_digest


@dataclass(frozen=True)
class NewSet:
    """What a job is about to put under a set's name: `shards` to encode, or else embeddings that exist already."""

    images: SetVersion
    shards: Collection[Shard] = ()
    linked_listing: str | None = None  # for a set that is taken from a result folder: the listing of its images


class FolderWriter:
    """The one owner of a result folder's state. Tasks write their files only to the places that it hands out.

    `folder` always shows the folder as of the last change.
    """

    def __init__(self, folder: ResultFolder, lease: Lease) -> None:
        self.folder, self.lease, self.layout = folder, lease, folder.layout

    @classmethod
    @contextlib.contextmanager
    def open(cls, root: str) -> Iterator[Self]:
        """Take the folder for one command, and refuse it if another command has it or it is someone else's."""
        cls.require_own(root)
        with leased(root) as lease:
            writer = cls(ResultFolder.open(root), lease)
            try:
                yield writer
            except InputError:  # a refusal leaves nothing behind; after a crash, the rerun reuses the listings
                writer._discard_staged()
                raise

    @staticmethod
    def require_own(root: str) -> None:
        """Refuse a folder in which another program has written files under our names."""
        layout = FolderLayout(root)
        if not file_info(layout.manifest):
            for url in filter(file_info, (layout.run, layout.metrics, layout.report)):
                name = url.rpartition("/")[2]
                raise InputError(f"{root} holds a {name} that gric-ray did not write; choose another --out")

    @staticmethod
    def add_decisions(folder: ResultFolder, log: DecisionLog) -> None:
        """Store decisions. This only adds a file, so it needs no lease, and a review can run beside a job."""
        if len(log):
            url = tables.part_url(folder.owner.layout.decisions, [uuid.uuid4()])
            tables.write_table(url, log.rows.select(DECISIONS.names))

    @staticmethod
    def add_box_decisions(folder: ResultFolder, log: BoxDecisionLog) -> None:
        """Store decisions on boxes, in the same way."""
        url = tables.part_url(folder.owner.layout.box_decisions, [uuid.uuid4()])
        tables.write_table(url, log.rows.select(BOX_DECISIONS.names))

    @staticmethod
    def write_report(folder: ResultFolder, page: str) -> None:
        files.write(folder.layout.report, page.encode(errors="backslashreplace"))

    @property
    def manifest(self) -> Manifest:
        return self.folder.manifest

    def staged_listings(self, name: str) -> Listings:
        """Return where to list a set before `begin`. What earlier jobs listed is read from there, but not changed."""
        return Listings(self._staging.of_set(LISTING_DIR, name), fallback=self.listings(name).folder)

    def listings(self, name: str) -> Listings:
        return Listings(self.layout.of_set(LISTING_DIR, name))

    def store(self, name: str, encoder: EncoderSpec, decoder_signature: int, subfolder: str | None = None) -> SetStore:
        """Return where a set's embeddings and error rows go; or with a `subfolder`, its scores from pixels."""
        layout = self.layout.inside(subfolder) if subfolder else self.layout
        embeddings, errors, aside = (layout.of_set(part, name) for part in (EMBEDDINGS_DIR, ERRORS_DIR, SET_ASIDE))
        return SetStore(embeddings, errors, aside, encoder, decoder_signature, layout.patches)

    def begin(
        self,
        sets: Mapping[str, NewSet],
        sources: Mapping[str, SourceRecord],
        parallel_map: ParallelMap,
        *,
        audits: bool,
    ) -> None:
        """Point each set's name at its new version, and keep the old version's listing and errors in versions/."""
        self.lease.require()
        self._identify_old_decisions()
        listed = dict(self.manifest.listed)
        for name, new in sets.items():
            if (old := listed.get(name)) and old != new.images:
                for part in (LISTING_DIR, ERRORS_DIR):
                    self._keep_version(part, old, self.layout.of_set(part, name), parallel_map)
                del listed[name]
            if new.linked_listing and new.images.folder:  # so that its images can be shown without that folder
                self._keep_version(LISTING_DIR, new.images, new.linked_listing, parallel_map)
        is_unfinished = self.manifest.is_audit_unfinished or audits
        self._save(with_sources(self.manifest, sources), listed=listed, is_audit_unfinished=is_unfinished)
        for name, new in sets.items():
            self._put_in_place(name, new, is_same=name in listed, parallel_map=parallel_map)
        self._discard_staged()
        self._save(self.manifest, listed=listed | {n: new.images for n, new in sets.items() if not new.linked_listing})
        tables.remove_leftovers(self.layout.root)

    def add_served_set(self, images: SetVersion, source: SourceRecord) -> None:
        """Reserve a name for what a service logs, which `results/traffic/days.py` then adds to."""
        manifest = with_sources(self.manifest, {images.source_key: source})
        self._save(manifest, listed={**manifest.listed, images.set: images})

    def set_encoder(self, encoder: EncoderSpec) -> None:
        self._save(self.manifest, encoder=encoder)

    def replace_scores(
        self,
        planned: Mapping[str, ScoredRecord],
        detector: Detector,
        fitted_with: Mapping[str, Any] | None,
        parallel_map: ParallelMap,
    ) -> str | None:
        """Make room for the `planned` scores of `detector`, and return a note on what moved to history/.

        Scores of two fits never share a folder. `fitted_with` are the fit's settings, if it was made here.
        """
        earlier, is_same_fit = self.manifest.scored, history.holds_fit(self.folder, detector)
        leaving = [n for n, old in earlier.items() if not is_same_fit or planned.get(n, old).inputs != old.inputs]
        entry = self._archive(history.of_scores(self.folder, leaving), parallel_map) if leaving else None
        gone = {*leaving, *planned}
        metrics = tuple(row for row in self.manifest.run.metrics or () if not {row["set"], ID_TEST} & gone)
        self.mark_unfinished()
        self._save(
            self.manifest,
            sets={name: record for name, record in self.manifest.sets.items() if name not in gone},
            days=history.days_after(self.manifest, leaving),
            run=replace(self.manifest.run, metrics=metrics),
        )
        self._remove_unrecorded(SCORES, self.manifest.scored)
        detector.save(self.layout.detector)
        self._save(self.manifest, detector=fit_digest(detector), fitted_with=fitted_with)
        what = "The earlier scores" if is_same_fit else "The earlier detector and its scores"
        return entry and f"{what} of {', '.join(leaving)} are now in {entry}."

    def replace_audits(self, names: Collection[str], inputs: str, parallel_map: ParallelMap) -> str | None:
        """Make room for an audit of these sets, and return a note on what moved to history/."""
        earlier = self.manifest.audits
        leaving = [name for name, record in earlier.items() if name in names and record.inputs != inputs]
        entry = self._archive(history.of_audits(self.folder, leaving), parallel_map) if leaving else None
        self.mark_unfinished()
        self._save(self.manifest, audits={name: record for name, record in earlier.items() if name not in names})
        for part in (AUDIT, BOXES):
            self._remove_unrecorded(part, self.manifest.audits)
        return entry and f"The earlier findings of {', '.join(leaving)} are now in {entry}."

    def record_sets(self, records: Mapping[str, SetRecord]) -> None:
        self._save(self.manifest, sets={**self.manifest.sets, **records})

    def record_audits(self, records: Mapping[str, AuditRecord]) -> None:
        self._save(self.manifest, audits={**self.manifest.audits, **records}, is_audit_unfinished=False)

    def write_damaged_files(self, name: str, damaged: Sequence[Failure]) -> None:
        """Give an error row to each file of a user's embeddings that cannot be read."""
        write_failures(self.layout.of_set(ERRORS_DIR, name), damaged, part=-1)

    def write_metrics(self, table: pa.Table) -> None:
        tables.write_table(self.layout.metrics, table)

    def write_thumbnails(self, images: SetVersion, table: pa.Table) -> None:
        tables.write_table(tables.part_url(self.layout.of_version("thumbnails", str(images.version)), []), table)

    def write_stray_kinds(self, table: pa.Table) -> None:
        tables.write_table(tables.part_url(self.layout.stray_kinds, []), table)

    def write_altered_copies(self, table: pa.Table) -> None:
        tables.write_table(tables.part_url(self.layout.altered_copies, []), table)

    def add_assignments(self, recipe: str, rows: Iterator[pa.Table]) -> None:
        """Remember the splits of some images, in one new file. Without rows it writes nothing."""
        if (first := next(rows, None)) is not None:
            self.lease.require()
            write_list(itertools.chain([first], rows), tables.part_url(self.layout.assignments(recipe), [uuid.uuid4()]))

    @contextlib.contextmanager
    def working_files(self, contents: Iterable[tuple[Sequence[object], pa.Table]]) -> Iterator[None]:
        """Keep tables in work/ for the length of a block, where any worker can read them. Each is named by its key."""
        with contextlib.ExitStack() as stack:
            stack.callback(remove_empty_folders, self.layout.work, up_to=self.layout.root)
            for key, table in contents:
                stack.callback(files.remove, url := tables.part_url(self.layout.work, key))
                tables.write_table(url, table)
            yield

    def mark_unfinished(self) -> None:
        """Remove run.json and what goes with it, so that nobody reads results while they change."""
        self.lease.require()
        for url in (self.layout.run, self.layout.metrics, self.layout.report):
            files.remove(url)

    def finish(self, run: RunRecord) -> None:
        """Write run.json, which is the last step of every job."""
        self._save(self.manifest, run=run)
        write_json(self.layout.run, self.manifest.to_run_json(), FORMAT)

    def delete(self, subfolder: str, urls: Collection[str]) -> None:
        """Delete files for good. Only `clean` calls this."""
        self.lease.require()
        list(files.map_requests(self.layout.root, files.remove, urls))
        remove_empty_folders(f"{self.layout.root}/{subfolder}", up_to=self.layout.root)

    def _save(self, manifest: Manifest, **changes: Any) -> None:
        self.lease.require()
        manifest = replace(manifest, **changes)
        write_json(self.layout.manifest, manifest.to_json(), FORMAT)
        self.folder = ResultFolder(self.layout, manifest, self.folder.parent)

    @property
    def _staging(self) -> FolderLayout:
        return FolderLayout(self.layout.work)

    def _discard_staged(self) -> None:
        staged = f"{self.layout.work}/{LISTING_DIR}"
        with contextlib.suppress(GricRayError, OSError):
            for entry in files.sizes(staged):
                tables.remove_parts(f"{staged}/{entry}")
            remove_empty_folders(staged, up_to=self.layout.root)

    def _keep_version(self, part: str, images: SetVersion, folder: str, parallel_map: ParallelMap) -> None:
        copy_files(tables.parts(folder), self.layout.of_version(part, str(images.version)), parallel_map)

    def _put_in_place(self, name: str, new: NewSet, *, is_same: bool, parallel_map: ParallelMap) -> None:
        listings, errors = self.listings(name), self.layout.of_set(ERRORS_DIR, name)
        if new.shards:
            staged = Listings(self.staged_listings(name).folder)
            staged.keep_only(new.shards)
            move_files(tables.parts(staged.folder), listings.folder, parallel_map)
            listings.keep_only(shard for shard in new.shards if not shard.unlisted)
        elif not (is_same and new.linked_listing):  # a set that reuses its own embeddings keeps its listing
            tables.remove_parts(listings.folder)
            tables.remove_parts(errors)

    def _identify_old_decisions(self) -> None:
        """Tie decisions of gric-ray 0.1 to their files, while the listings that they were made on are still there."""
        with contextlib.suppress(InputError):  # the commands that use decisions report a damaged file
            rows = read_rows(list(tables.parts(self.layout.decisions)))
            self.add_decisions(self.folder, identify_old_rows(rows, self.folder))

    def _archive(self, entry: history.Entry, parallel_map: ParallelMap) -> str:
        self.lease.require()
        layout = self.layout.inside(entry.subfolder)
        for subfolder, urls in entry.files.items():
            copy_files(urls, f"{layout.root}/{subfolder}", parallel_map)
        manifest = replace(entry.manifest, location=layout.root)
        write_json(layout.manifest, manifest.to_json(), FORMAT)
        write_json(layout.run, manifest.to_run_json(), FORMAT)
        return layout.root

    def _remove_unrecorded(self, part: str, recorded: Collection[str]) -> None:
        """Remove the rows of replaced sets, and any that a killed job wrote and never recorded."""
        for entry in files.sizes(f"{self.layout.root}/{part}"):
            if entry.startswith("set=") and entry.removeprefix("set=") not in recorded:
                tables.remove_parts(f"{self.layout.root}/{part}/{entry}")
