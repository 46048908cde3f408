"""Tells masks from images. A picture is a mask only if its name says so and the source has the image that it is for."""

import functools
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from gric_ray.data.decoding.formats import is_image_by_name
from gric_ray.data.exclusion import is_excluded
from gric_ray.data.sources.base import ITEM, MASKS_COLUMN, Item, Skipped, printable
from gric_ray.data.sources.folders import class_level_of
from gric_ray.data.sources.side_files import IMAGE_FOLDERS, Match, SideFile, match_side_file, possible_matches, stem_of
from gric_ray.data.sources.walk import File, file_info
from gric_ray.io import files

_USUAL_SUFFIXES = ".jpg .png .jpeg .tif .tiff .bmp .webp .dcm .JPG .PNG .JPEG .TIF .BMP".split()


def may_be_mask(name: str) -> bool:
    return bool(is_image_by_name(name)) and next(possible_matches(name), None) is not None


class ImageFinder:
    """Looks for the images of side files in the folder `root`, without listing it.

    `nearby` is a sorted run of the source's images that is at hand. Any other image takes a request for each usual
    suffix, and counts only if `is_in_source` accepts its name.
    """

    def __init__(self, root: str, nearby: Sequence[str] = (), is_in_source: Callable[[str], bool] = bool) -> None:
        self._root, self._nearby, self._is_in_source = root, nearby, is_in_source
        self._suffixes = _USUAL_SUFFIXES
        self._has_folder = functools.cache(lambda folder: file_info(f"{root}/{folder}") is not None)

    def matches(self, names: Sequence[str], rules: Sequence[SideFile] = ()) -> dict[str, Match]:
        """Return the image of each of these files that has one, by `rules` or by the usual ones."""
        found = files.map_requests(self._root, lambda name: match_side_file(name, self._has_image, rules), names)
        return {name: match for name, match in zip(names, found, strict=True) if match}

    @functools.cached_property
    def _stems(self) -> set[str]:
        return set(map(stem_of, self._nearby))

    @functools.cached_property
    def _folders(self) -> set[str]:
        return set(map(posixpath.dirname, self._nearby))

    def _has_image(self, stem: str) -> bool:
        folder = posixpath.dirname(stem)
        if stem in self._stems:
            return True
        if folder in self._folders and self._nearby[0] < f"{stem}." and f"{stem}/" < self._nearby[-1]:
            return False
        for suffix in self._suffixes if not files.is_web(self._root) and self._has_folder(folder) else ():
            if self._is_in_source(stem + suffix) and file_info(f"{self._root}/{stem}{suffix}"):
                self._suffixes = list(dict.fromkeys([suffix, *_USUAL_SUFFIXES]))  # the next image likely has it too
                return True
        return False


@dataclass(frozen=True)
class ArchiveImages:
    """Sorts the pictures of a tar or zip, by their positions in it, into `images`, their `masks`, and excluded ones."""

    images: list[int]
    masks: dict[int, list[int]]
    level: int  # of the class folders
    skipped: Skipped

    @classmethod
    def of(cls, file: File, names: Sequence[str]) -> Self:
        wanted = [at for at, name in enumerate(names) if not is_excluded(f"{file.name}/{name}", file.exclude)]
        suspects = [] if file.masks_as_images else [at for at in wanted if may_be_mask(names[at])]
        stems = set(map(stem_of, names)) if suspects else set()
        matches = {at: match for at in suspects if (match := match_side_file(names[at], stems.__contains__))}
        images, by_stem = [at for at in wanted if at not in matches], dict[str, list[int]]()
        for at in sorted(matches, key=lambda at: matches[at].rule.order):
            by_stem.setdefault(matches[at].stem, []).append(at)
        masks = {at: by_stem[stem] for at in images if by_stem and (stem := stem_of(names[at])) in by_stem}
        level = class_level_of(names[at] for at in images)
        level += bool(matches) and all(has_no_classes(names[at].split("/")[level - 1 : level]) for at in images)
        example = next((printable(f"{file.name}/{names[at]}") for at in matches), None)
        return cls(images, masks, level, Skipped(len(names) - len(wanted), 0, len(matches), example))

    def with_masks(self, listing: pa.Table, images: Sequence[int], item: Callable[[int], Item]) -> pa.Table:
        """Add the column of masks to the listing of some `images`. Any further rows get none."""
        if not self.masks:
            return listing
        masks = [[item(mask)._asdict() for mask in self.masks.get(at, ())] for at in images]
        return listing.append_column(MASKS_COLUMN, pa.array(masks + [[]] * (len(listing) - len(masks)), pa.list_(ITEM)))


def has_no_classes(folders: Sequence[str]) -> bool:
    """Tell whether the folders in the place of the classes only set the images apart from their masks."""
    return bool(folders) and set(folders) <= set(IMAGE_FOLDERS)
