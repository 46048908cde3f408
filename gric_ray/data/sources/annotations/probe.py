"""Looks into a few folders of a data set, to find its annotations at a cost that does not grow with its size."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.sources.folders import split_of
from gric_ray.data.sources.walk import FIRST_ENTRIES, file_info

ListFolder = Callable[[str], tuple[list[str], list[str]]]  # maps a prefix to its first subfolders and files

_MAX_FOLDERS, _MAX_DEPTH, _OTHER_SUBFOLDERS = 48, 4, 2
_TELLING = re.compile(r"(?i).*(image|img|label|annot|xml|bbox).*")


def is_part_of_a_data_set(folder: str) -> bool:
    """Tell whether a folder is named as a split, or as the images' folder, of a larger data set."""
    return bool(split_of(folder) or re.fullmatch(r"(?i)(jpeg|png)?(images?|imgs?)", folder))


@dataclass(frozen=True)
class Probe:
    """Some folders under `base`, as prefixes that end in a slash. The source is the one at `inner`."""

    base: str
    inner: str
    list_folder: ListFolder

    def subfolders(self, folder: str) -> list[str]:
        return self.list_folder(folder)[0]

    def files(self, folder: str) -> list[str]:
        return self.list_folder(folder)[1]

    def images(self, folder: str) -> list[str]:
        return list(filter(is_image_by_name, self.files(folder)))

    @cached_property
    def folders(self) -> list[str]:
        """The folders to look into, from the top down: those named for splits, images or labels, and a few others."""
        found = [""]
        for folder in found:
            names = self.subfolders(folder) if folder.count("/") < _MAX_DEPTH + self.inner.count("/") else []
            own = [name for name in names if self.inner.startswith(f"{folder}{name}/")]
            telling = [name for name in names if split_of(name) or _TELLING.fullmatch(name)]
            others = [name for name in names if name not in telling][:_OTHER_SUBFOLDERS]
            chosen = dict.fromkeys([*own, *telling[:8], *others * (folder.startswith(self.inner) or bool(folder))])
            found += [f"{folder}{name}/" for name in chosen if name in own or len(found) < _MAX_FOLDERS]
        return found

    @cached_property
    def image_folders(self) -> list[str]:
        return [folder for folder in self.folders if self.images(folder)]

    def is_listed_whole(self, folder: str) -> bool:
        return sum(map(len, self.list_folder(folder))) <= FIRST_ENTRIES // 2  # hidden entries are not among them

    def has_any(self, paths: Sequence[str], requests: int) -> bool:
        """Tell whether any of some files of one folder exists. In a large folder, only `requests` of them are tried."""
        folder = posixpath.dirname(paths[0]) + "/" * ("/" in paths[0]) if paths else ""
        if not set(self.files(folder)).isdisjoint(map(posixpath.basename, paths)):
            return True
        tried = () if self.is_listed_whole(folder) else paths[:: 1 + len(paths) // requests]
        return any(file_info(f"{self.base}/{path}") for path in tried)
