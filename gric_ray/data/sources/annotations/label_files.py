"""Finds and reads annotations that have a file for each image, as YOLO's and Pascal VOC's do."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gric_ray.data.sources.annotations import voc
from gric_ray.data.sources.annotations.probe import Probe
from gric_ray.data.sources.annotations.records import Annotations, Entry
from gric_ray.data.sources.annotations.yolo import Yolo, may_name_classes
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.side_files import SideFile, stem_of
from gric_ray.data.sources.walk import File
from gric_ray.io import files

USUAL_YOLO_RULE = SideFile(".txt", "images", "labels")

_SAMPLED_FILES, _SAMPLED_IMAGES = 12, 24
_ABOUT_THE_DATA_SET = re.compile(r"(?i)readme.*|licen[cs]e.*|notes?|requirements|trainval")


@dataclass(frozen=True)
class LabelFiles(Annotations):
    """Each image's file lies where one of the `rules` says. The files are YOLO's if there is `yolo`, else VOC's."""

    base: str
    inner: str
    rules: Sequence[SideFile]
    yolo: Yolo | None

    @property
    def class_names(self) -> list[str]:
        names = self.yolo.names if self.yolo else {}
        return [names.get(number, str(number)) for number in range(max(names, default=-1) + 1)]

    @property
    def format(self) -> str:
        return "YOLO" if self.yolo else "Pascal VOC"

    def describe(self) -> Iterator[str]:
        yield f"its {self.format} labels"

    def entries_of(self, images: Sequence[File]) -> Iterator[list[Entry] | ValueError]:
        return files.map_requests(self.base, self._entries, images)

    def new_entry(self, image: File) -> Entry:
        return Entry("", in_pixels=self.yolo is None)

    def read_file(self, image: str) -> tuple[SideFile, str, bytes] | None:
        """Return the rule, the URL and the contents of an image's label file, if it has one."""
        for rule in self.rules:
            name = rule.name_for(self.inner + image)
            if name and (data := files.read_if_present(f"{self.base}/{name}")) is not None:
                return rule, f"{self.base}/{name}", data
        return None

    def rule_for(self, image: str) -> SideFile:
        """Return the rule for a new label file. An image outside the usual folders gets one beside it."""
        return next((rule for rule in self.rules if rule.name_for(self.inner + image)), SideFile(self.rules[0].ending))

    def may_be_label_file(self, name: str) -> bool:
        return is_label_name(name) and any(rule.image_stem(name) for rule in self.rules)

    def _entries(self, image: File) -> list[Entry] | ValueError:
        try:
            found = self.read_file(image.name)
            return [(self.yolo.read if self.yolo else voc.read)(*found[1:])] if found else []
        except ValueError as error:
            return ValueError(f"its {self.format} labels cannot be read: {error}")


def find_rules(probe: Probe) -> list[SideFile]:
    """Work out where the label files lie, by pairing folders that hold them with folders of images of the same names.

    Text files count only if they read as YOLO's, since captions lie in the same places.
    """
    for ending in (".txt", ".xml"):
        folders = [folder for folder in probe.folders if _holds_labels(probe, folder, ending)]
        pairs = itertools.product(probe.image_folders, folders)
        rules = {(images, labels): _rule(images, labels, ending) for images, labels in pairs}
        found, paired_images, paired_labels = [], set(), set()
        # Nearest folders first, since the splits of a data set may all number their files from 1.
        for (images, labels), rule in sorted(rules.items(), key=lambda pair: _distance(pair[1])):
            if images not in paired_images and labels not in paired_labels and _has_match(probe, images, rule):
                paired_images.add(images)
                paired_labels.add(labels)
                found += [rule] * images.startswith(probe.inner)
        if found:
            return list(dict.fromkeys(found))
    has_usual_folders = any({"images", "labels"} <= set(probe.subfolders(folder)) for folder in probe.folders)
    has_text = any(name.endswith(".txt") for f in probe.folders if "/labels/" in f"/{f}" for name in probe.files(f))
    return [USUAL_YOLO_RULE] * (has_usual_folders and has_text)


def is_label_name(name: str) -> bool:
    """Tell a label file from a list of classes, a list of a split's images, or a read-me file."""
    name = posixpath.basename(name)
    is_list = may_name_classes(name) or (split_of(stem_of(name)) and stem_of(name).isalpha())
    return not (is_list or _ABOUT_THE_DATA_SET.fullmatch(stem_of(name)))


def _holds_labels(probe: Probe, folder: str, ending: str) -> bool:
    names = [name for name in probe.files(folder) if name.endswith(ending) and is_label_name(name)]
    # Spread over the folder, since the empty files of backgrounds often sort together.
    urls = [f"{probe.base}/{folder}{name}" for name in names[:: 1 + len(names) // _SAMPLED_FILES]]
    contents = [data for data in files.map_requests(probe.base, files.read_if_present, urls) if data and data.strip()]
    return 2 * sum(_has_boxes(data, ending) for data in contents) >= len(contents) > 0


def _has_boxes(data: bytes, ending: str) -> bool:
    try:
        if ending == ".xml":
            return voc.parse(data) is not None
        return any(box.corners for box in Yolo().read("", data).boxes)
    except ValueError:
        return False


def _rule(images: str, labels: str, ending: str) -> SideFile:
    """Return the rule that replaces only the steps in which two folders' paths differ."""
    ours, theirs = images.split("/")[:-1], labels.split("/")[:-1]
    while ours and theirs and ours[0] == theirs[0]:
        ours, theirs = ours[1:], theirs[1:]
    while ours[1:] and theirs[1:] and ours[-1] == theirs[-1]:
        ours, theirs = ours[:-1], theirs[:-1]
    return SideFile(ending, "/".join(ours), "/".join(theirs) or "." * bool(ours))


def _distance(rule: SideFile) -> int:
    return sum(len(path.split("/")) for path in (rule.image_folder, rule.folder) if path)


def _has_match(probe: Probe, folder: str, rule: SideFile) -> bool:
    names = (rule.name_for(folder + image) for image in probe.images(folder))
    return probe.has_any(list(filter(None, names)), _SAMPLED_IMAGES)
