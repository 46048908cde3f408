"""Works out which folder in an image's path is its class: the first below any wrapper and split folders."""

import functools
import re
from collections.abc import Callable, Iterable

_SPLIT = re.compile(
    r"(?:.*[_ -])?(train|test|val|dev|eval|pred|holdout)(?:ing|id|idation)?[_ -]?(?:set|data|images|\d*)"
)
_MAX_LOOSE_IMAGES = 2  # a wrapper folder may hold this many itself, such as a cover picture
_MAX_DEPTH = 4

# Maps a prefix such as "train/" to its subfolders that hold images, and the number of images directly in it.
Children = Callable[[str], tuple[list[str], int]]


def split_of(name: str) -> str | None:
    """Return the data split (train, test, val and so on) that a folder's name stands for, or None."""
    match = _SPLIT.fullmatch(name.lower())
    return match[1] if match else None


def folders_above_classes(children: Children) -> list[list[str]]:
    """Find the folders above the class folders: the path prefixes at each level, from the root down."""
    levels, children = [[""]], functools.cache(children)
    while len(levels) <= _MAX_DEPTH:
        seen = [children(prefix) for prefix in levels[-1]]
        names = {name for folders, _ in seen for name in folders}
        splits = set(filter(None, map(split_of, names)))
        are_splits = len(splits) > max(len(names) // 2, 1)
        if any(images > _MAX_LOOSE_IMAGES for _, images in seen) or not (
            are_splits or all(len(f) <= 1 for f, _ in seen)
        ):
            break
        inner = [f"{prefix}{name}/" for prefix, (folders, _) in zip(levels[-1], seen, strict=True) for name in folders]
        has_classes = any(folders and images <= _MAX_LOOSE_IMAGES for folders, images in map(children, inner))
        if not (has_classes or (are_splits and len(splits) == len(names))):
            break
        levels.append(inner)
    return levels


def class_level_of(names: Iterable[str]) -> int:
    """Find the depth of the class folders from the image paths in an archive. The top folder is level 1."""
    folders, images = dict[str, set[str]](), dict[str, int]()
    for name in names:
        prefix = ""
        for step in name.split("/")[:-1]:
            folders.setdefault(prefix, set()).add(step)
            prefix += f"{step}/"
        images[prefix] = images.get(prefix, 0) + 1
    return len(folders_above_classes(lambda prefix: (sorted(folders.get(prefix, ())), images.get(prefix, 0))))


def class_folder(name: str, level: int) -> str | None:
    """Return the folder at depth `level` of a path, or None if the path is not that deep."""
    steps = name.split("/", level)
    return steps[level - 1] if len(steps) > level else None
