"""Goes through the files of a source that are not images: finds the rules of its side files, and copies the rest."""

import functools
import itertools
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import yaml

from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources.annotations.label_files import LabelFiles
from gric_ray.data.sources.base import printable
from gric_ray.data.sources.file_ranges import FileRange, file_ranges
from gric_ray.data.sources.kinds import CONTAINERS
from gric_ray.data.sources.layouts import MARKER
from gric_ray.data.sources.loose_files import select_images
from gric_ray.data.sources.masks import ImageFinder
from gric_ray.data.sources.side_files import SideFile
from gric_ray.data.sources.tars import Tars
from gric_ray.data.sources.walk import File, file_info, is_system_file
from gric_ray.data.sources.zips import Zips
from gric_ray.io import files
from gric_ray.io.parallel import ParallelMap
from gric_ray.results.export.destination import INCOMPLETE, Destination
from gric_ray.results.export.same.source import SetSource
from gric_ray.results.export.same.split_lists import may_list_a_split

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".npy", ".npz", ".mat")
_CARD = re.compile(rb"(?s)---\r?\n(.*?\n)---")


@dataclass
class OtherFiles:
    """What a source has besides its images and their label files.

    `lists` name its images, and are left for the caller to rewrite.
    """

    rules: set[SideFile] = field(default_factory=set)
    lists: list[File] = field(default_factory=list)
    old_table: str | None = None  # one of the tables that were copied as they are
    skipped: int = 0
    first_skipped: str | None = None
    rest: Sequence[FileRange] = ()

    def add(self, other: "OtherFiles") -> None:
        self.rules |= other.rules
        self.lists += other.lists
        self.old_table = self.old_table or other.old_table
        self.skipped, self.first_skipped = self.skipped + other.skipped, self.first_skipped or other.first_skipped


def copy_other_files(
    source: SetSource, rewritten: Collection[str], destination: Destination, parallel_map: ParallelMap
) -> OtherFiles:
    """Copy the files that belong to no one image, such as a licence, except those at the URLs `rewritten`."""
    total, action = OtherFiles(), functools.partial(_of_range, source, rewritten, destination)
    waiting: Iterable[FileRange] = () if source.spec.is_list else file_ranges(source.spec.resolved)
    while waiting:
        rest: list[FileRange] = []
        for found in parallel_map(action, waiting):
            total.add(found)
            rest += found.rest
        waiting = rest
    return total


def is_table(name: str) -> bool:
    """Tell whether a file is of a kind that may have a row for each image."""
    return name.lower().endswith(_TABLES)


def place_of(source: SetSource, name: str) -> str:
    """Return where a file of the data set as a whole goes. Beside splits it goes to the top, with a flattened name."""
    selection = source.selection
    steps = [source.name] * (len(selection.sets) > 1) + printable(name).split("/")
    return ("-" if selection.is_split else "/").join(steps)


def _of_range(source: SetSource, rewritten: Collection[str], destination: Destination, some: FileRange) -> OtherFiles:
    spec, (found, rest) = source.spec, some.open()
    is_result = functools.cache(lambda folder: file_info(f"{spec.root}/{folder}/{MARKER}") is not None)
    found = [file for file in found if not file.url.startswith(f"{destination.root}/")]
    visible = [file for file in found if not (is_system_file(file.name) or file.problem)]
    pictures, own = select_images(visible), CONTAINERS.get(source.result.images.set_version.kind)
    others = [
        file
        for file in sorted(set(visible) - set(pictures))
        if not (own and files.without_query(file.name).lower().endswith(own.suffixes))
        and not (file.url in rewritten or file.name == INCOMPLETE or is_excluded(file.name, spec.options.exclude))
        and not any(map(is_result, itertools.accumulate(file.name.split("/")[:-1], posixpath.join)))
    ]
    finder = ImageFinder(spec.root, [file.name for file in pictures], spec.resolved.matches)
    labels = None if own else spec.layout.annotations
    label_rules = labels.rules if isinstance(labels, LabelFiles) else ()
    matches = {} if own else finder.matches([file.name for file in others], label_rules)
    result = OtherFiles({match.rule for match in matches.values()}.difference(label_rules), rest=rest)
    for file in (file for file in others if file.name not in matches):
        name, is_list = file.name.lower(), not own and may_list_a_split(file.name)
        if name.endswith((*Tars.suffixes, *Zips.suffixes, ".cache")) or (is_list and source.selection.is_split):
            result.add(OtherFiles(skipped=1, first_skipped=printable(file.name)))
        elif is_list or (not own and posixpath.basename(name) == "metadata.parquet"):
            result.lists.append(file)
        else:
            _copy(source, file, destination)
            result.old_table = result.old_table or (printable(file.name) if is_table(name) else None)
    return result


def _copy(source: SetSource, file: File, destination: Destination) -> None:
    url = destination.url(place_of(source, file.name))
    if file.name == "README.md":
        files.write(url, _without_counts(files.read(file.url), is_split=source.selection.is_split))
    elif not destination.has(url):
        with files.open_file(file.url, file.size, read_ahead=8 << 20) as original, files.writing(url) as copy:
            shutil.copyfileobj(original, copy)


def _without_counts(readme: bytes, *, is_split: bool) -> bytes:
    """Take the sizes of the splits out of a Hugging Face data set card, since `datasets` refuses data that differs."""
    try:
        card = yaml.safe_load(found[1]) if (found := _CARD.match(readme)) else None
    except yaml.YAMLError:
        return readme
    if not (found and isinstance(card, dict) and card.keys() & {"dataset_info", "configs"}):
        return readme
    infos = card.get("dataset_info")
    for info in (info for info in (infos if isinstance(infos, list) else [infos]) if isinstance(info, dict)):
        for key in ("splits", "download_size", "dataset_size"):
            info.pop(key, None)
    if is_split:
        card.pop("configs", None)  # they name the old splits' files
    return b"---\n" + yaml.safe_dump(card, allow_unicode=True, sort_keys=False).encode() + readme[found.end(1) :]
