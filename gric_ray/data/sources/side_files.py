"""Matches an image with the files that belong to it, such as its mask, its caption or its YOLO labels."""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gric_ray.data.decoding.formats import is_image_by_name

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "Images", "Image", "Imgs", "JPEGImages")

_MASK_FOLDER = re.compile(r"(?i)masks?|ground[_ -]?truth|gt|segmentations?|segmentation(class|object)|annotations?")
_LABEL_FOLDER = re.compile(r"(?i)labels?|captions?")
_MASK_ENDING = re.compile(r"(?is)(.*[^/])[_. -]mask(?:[_ -]?\d{1,3})?")


class SideFile(NamedTuple):
    """A rule that gives the name of a side file from its image's name.

    `ending` replaces the image's suffix. If `folder` is given, it replaces the last `image_folder` on the path, or
    without one it is a subfolder beside the image.
    """

    ending: str
    image_folder: str = ""
    folder: str = ""

    @property
    def order(self) -> tuple[int, str, str, str]:
        """A sort key that puts x_mask.png before x_mask_2.png, and that before x_mask_10.png."""
        return len(stem_of(f"x{self.ending}")), self.ending, self.image_folder, self.folder

    def name_for(self, image: str) -> str | None:
        """Return where the side file of `image` would be, or None if the rule does not apply to it."""
        stem = stem_of(image)
        moved = _with_folder(stem, self.image_folder, self.folder) if self.folder else stem
        return moved and moved + self.ending

    def image_stem(self, name: str) -> str | None:
        """Return the path, less its suffix, of the image whose side file `name` would be by this rule."""
        stem = name.removesuffix(self.ending)
        image = _with_folder(stem, self.folder.strip("."), self.image_folder or ".") if self.folder else stem
        return image if image and self.name_for(f"{image}.x") == name else None


class Match(NamedTuple):
    """The image that a side file belongs to, named by its path without the suffix."""

    stem: str
    rule: SideFile


def stem_of(name: str) -> str:
    return posixpath.splitext(name)[0]


def is_mask_folder(name: str) -> bool:
    """Tell whether a folder has one of the names that folders of masks have."""
    return _MASK_FOLDER.fullmatch(name) is not None


def match_side_file(name: str, has_image: Callable[[str], bool], rules: Sequence[SideFile] = ()) -> Match | None:
    """Find the image that a file belongs to, by some known `rules` or else by the usual ones.

    `has_image` says whether there is an image with a given stem.
    """
    known = (Match(stem, rule) for rule in rules if (stem := rule.image_stem(name)))
    return next((match for match in itertools.chain(known, possible_matches(name)) if has_image(match.stem)), None)


def possible_matches(name: str) -> Iterator[Match]:
    """Yield the images that a file would belong to if they existed, judging by its name alone.

    A picture can only be a mask, and only if its name or one of its folders says so.
    """
    stem, is_picture = stem_of(name), is_image_by_name(name)
    if is_picture:
        stems = [found[1]] if (found := _MASK_ENDING.fullmatch(stem)) else []
    else:
        stems = [stem, *[stem_of(stem)] * posixpath.splitext(stem)[1][1:].isidentifier()]  # x.txt, or x.jpg.txt
    yield from (Match(some, SideFile(name[len(some) :])) for some in stems)
    for folder in reversed(name.split("/")[:-1]):
        if is_mask_folder(folder) or (not is_picture and _LABEL_FOLDER.fullmatch(folder)):
            for some in dict.fromkeys([*stems, stem]):
                # MVTec's ground_truth/ mirrors test/. Only a name that says "mask" is trusted that far.
                for image_folder in (*IMAGE_FOLDERS, *["test"] * bool(is_picture and some != stem)):
                    rule = SideFile(name[len(some) :], image_folder, folder)
                    if (image := _with_folder(some, folder, image_folder)) and rule.name_for(f"{image}.x") == name:
                        yield Match(image, rule)


def _with_folder(name: str, old: str, new: str) -> str | None:
    before, found, after = f"/{name}".rpartition(f"/{old}/" if old else "/")
    return (f"{before}/{after}" if new == "." else f"{before}/{new}/{after}")[1:] if found else None
