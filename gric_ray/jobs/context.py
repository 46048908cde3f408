"""Opens a job: takes the result folder, starts Ray, chooses the model and lists the sets."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from gric_ray.auditing.findings import FINDINGS, SCENE_COLUMNS
from gric_ray.data.rows import UNLABELLED
from gric_ray.data.sources.base import LabelCounts
from gric_ray.data.sources.columns import Columns
from gric_ray.data.sources.discovery import DiscoveredSet, SourceSpec
from gric_ray.data.sources.kinds import SERVED
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.vocabulary.classes import Vocabulary
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster import resources, stalls, worker_warnings
from gric_ray.engine.cluster.session import session
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.gpu_decode import check_before_gpu_nodes_start
from gric_ray.engine.stages.listing import discover_large
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.jobs import sources
from gric_ray.jobs.catch_up import catch_up
from gric_ray.jobs.decisions import JobDecisions, gather_decisions
from gric_ray.jobs.model_choice import ModelChoice, choose_model, encoding_for
from gric_ray.jobs.run_log import RunLog
from gric_ray.jobs.sources import InputSet
from gric_ray.models.checkpoints import is_folder
from gric_ray.results.decision_inputs import DecisionInput
from gric_ray.results.decision_tables import SET_DATE
from gric_ray.results.folder import ResultFolder
from gric_ray.results.history import holds_fit
from gric_ray.results.linked_sets import Link, folder_of
from gric_ray.results.writer import FolderWriter
from gric_ray.settings import Settings

_OUR_COLUMNS = {
    *(name for name in FINDINGS.names if name not in SCENE_COLUMNS),
    SET_DATE,
    *"set decision predicted_label ood_score p_value q_value is_ood looks set_name file_index".split(),
}


@dataclass
class JobContext:
    """What the steps of one job share. Until `encode_images` runs, the job has changed nothing and may be refused."""

    settings: Settings
    writer: FolderWriter
    log: RunLog
    sets: dict[str, InputSet]
    choice: ModelChoice
    encoding: EncodingConfig | None  # None where every set is embeddings
    decisions: JobDecisions

    @property
    def folder(self) -> ResultFolder:
        return self.writer.folder

    @property
    def timer(self) -> StageTimer:
        return self.log.timer

    @property
    def found(self) -> dict[str, DiscoveredSet]:
        return {name: one.found for name, one in self.sets.items()}

    @property
    def has_pixels(self) -> bool:
        """Whether every set is images, rather than embeddings."""
        return not any(found.embeddings for found in self.found.values())

    def note(self, *messages: str | None) -> None:
        self.log.note(*messages)

    def columns(self, name: str) -> Columns:
        """Return the lookup of a set's --keep-columns."""
        one, root = self.sets[name], self.settings.list_root
        root = files.normalise_path(root) if root else one.found.root
        return Columns(self.settings.keep_columns, one.images.listed_images, root)

    def require_label_column(self, counts_by_set: Iterable[LabelCounts]) -> None:
        column = None if self.settings.ignore_labels else self.settings.label_column
        if column and not any(label_counts.labels.keys() - {UNLABELLED} for label_counts in counts_by_set):
            raise InputError(f"--label-column {column}: no source has labels in a column of that name")


@contextmanager
def open_job(
    urls: Mapping[str, str],
    out: str,
    settings: Settings,
    *,
    detector: Detector | None = None,
    vocabulary: Vocabulary | None = None,
    with_classes: Collection[str] = (),
    audits: bool = False,
) -> Iterator[JobContext]:
    """Prepare a job on the sets at `urls`. Whatever can be refused without Ray is refused before Ray starts.

    `detector` is the one to score with, if it exists already. The `vocabulary` names the classes of the sets in
    `with_classes`.
    """
    urls, log = sources.checked_sources(urls), RunLog()
    if settings.boxes and not audits:
        raise InputError("only audit takes --boxes; to score each box as an image, use --crop-boxes")
    for root in sorted({out, *(folder_of(url) for url in urls.values() if folder_of(url) != url)}):
        catch_up(root)
    with ExitStack() as stack:
        with log.timer("listing"):
            options = {"list_root": settings.list_root, "output": out}
            specs = {
                name: SourceSpec.of(url, options=LabelOptions.of(settings), **options) for name, url in urls.items()
            }
            links = _links(urls, ResultFolder.open(out), audits=audits)
            small = {n: one for n in urls if (one := sources.discover_without_ray(specs[n], links[n]))}
            if len(small) == len(urls):
                _check_boxes(small)
            asked = DecisionInput.at(settings.decisions) if settings.decisions else None
        writer = stack.enter_context(FolderWriter.open(out))
        if detector and writer.manifest.fitted_with and not holds_fit(writer.folder, detector):
            raise InputError(f"{out} holds another detector, fitted there; choose another --out")
        _require_names_not_served(urls, writer.folder)
        with log.timer("model"):
            choice = choose_model(small, detector, writer.folder, settings) if len(small) == len(urls) else None
        with log.timer("starting Ray"):
            encodes = not all(name in small and small[name].embeddings for name in urls)
            stack.enter_context(session(settings.address, encodes=encodes))
            stack.enter_context(stalls.stall_timeout(settings.stall_timeout))
            stack.enter_context(worker_warnings.reporting_to(log.note))
            if encodes:
                check_before_gpu_nodes_start(settings)
            large = [spec.root for name, spec in specs.items() if name not in small and not spec.is_list]
            resources.require_shared([writer.lease.url, *large])
        with log.timer("listing"):
            found = {n: small.get(n) or discover_large(specs[n], writer.staged_listings(n)) for n in urls}
            log.note(*_check_boxes(found))
        with log.timer("model"):
            choice = choice or choose_model(found, detector, writer.folder, settings)
            model = [choice.model.spec.model] if choice.model and is_folder(choice.model.spec.model) else []
            resources.require_shared([*(some.sample_file for some in found.values() if some.sample_file), *model])
            encoding = encoding_for(found, choice, settings)
        with log.timer("listing"):
            for name in urls:
                own_vocabulary = vocabulary if name in with_classes else None
                found[name] = sources.list_shards(name, found[name], writer, own_vocabulary, needs_ids=bool(asked))
            sets = dict(sources.identify(found, links, writer))
            _require_links_to_survive(sets, out)
            decisions, note = gather_decisions(asked, sets, writer.folder)
            job = JobContext(settings, writer, log, sets, choice, encoding, decisions)
            job.note(note)
            _apply_decisions_and_count_labels(job)
            _check_columns(job)
        yield job


def _check_boxes(found: Mapping[str, DiscoveredSet]) -> list[str]:
    """Refuse --crop-boxes if no set of images has boxes. Beside one that has, another may be crops already."""
    images = [one for one in found.values() if not one.embeddings]
    if images and all(one.no_boxes for one in images):
        raise InputError(str(images[0].no_boxes))
    return [f"{one.url} has no boxes to crop, so its images are taken whole." for one in images if one.no_boxes]


def _links(urls: Mapping[str, str], output: ResultFolder, *, audits: bool) -> dict[str, Link | None]:
    """Resolve the sources that are parts of a result folder. Refuses those that this job would write over."""
    links = {name: output.link(url) for name, url in urls.items()}
    for name, link in links.items():
        if not link and files.is_same(urls[name], output.root):
            raise InputError(f"--out is the source of the set {name}; give the results a folder of their own")
        if audits and link and link.audit and files.is_same(link.root, output.root) and link.name in urls:
            raise InputError(
                f"{urls[name]} is the audit that this one would replace; to repeat it, name its source, "
                f"{link.audit.source}, or else choose another --out"
            )
    return links


def _require_names_not_served(names: Iterable[str], output: ResultFolder) -> None:
    """Refuse a set's name that a service has logged under, since those images cannot be had again."""
    for name, images in output.manifest.listed.items():
        if images.kind == SERVED and name in names:
            raise InputError(f"the set {name} of {output.root} holds what a service scored; choose another name")


def _require_links_to_survive(sets: Mapping[str, InputSet], out: str) -> None:
    """Refuse a job that reads a set's embeddings from its folder while it gives that set's name to other images."""
    for name, one in sets.items():
        taken = sets.get(one.version.set) if one.link and not one.version.folder else None
        if taken and taken.found.shards and taken.version != one.version:
            raise InputError(
                f"the set {name} is read from the embeddings of {one.version.set} in {out}, and this job would "
                f"replace those; give {taken.found.url} another name, or choose another --out"
            )


def _apply_decisions_and_count_labels(job: JobContext) -> None:
    """Apply the decisions to each set that is taken from an audit, and count the labels of all embeddings."""
    for name, one in job.sets.items():
        found = one.found
        if one.link and one.link.audit and found.embeddings:
            edits = job.decisions.about(one.images).edits
            if one.link.audit.findings["stray"] and not edits:
                job.note(
                    "The audit's strays are left out without a review. If some are normal images, there will be more "
                    "false alarms; check them with gric-ray review."
                )
            found = replace(
                found, embeddings=replace(found.embeddings, files=replace(found.embeddings.files, edits=edits))
            )
        job.sets[name] = replace(one, found=sources.count_labels(name, found, ignore_labels=job.settings.ignore_labels))
        job.note(*job.sets[name].found.notes)
    if all(found.is_listed for found in job.found.values()):
        job.require_label_column(found.label_counts for found in job.found.values())


def _check_columns(job: JobContext) -> None:
    """Refuse a name in --keep-columns that no set has, as far as that is known before every tar is read."""
    names = job.settings.keep_columns
    if ours := [name for name in names if name.lower() in _OUR_COLUMNS or name.lower().startswith("score_")]:
        raise InputError(f"--keep-columns {ours[0]}: gric-ray writes a column of that name itself")
    missing = set(names)
    for name, found in job.found.items():
        if missing:
            missing -= job.columns(name).present_in(found) if found.is_listed else missing
    if missing:
        raise InputError(f"--keep-columns {min(missing)}: no source has that column")
