"""Which folder on an image's path is its class: the first, past any wrapper and any folders of splits."""

import functools
import re
from collections.abc import Callable, Iterable

_SPLIT = re.compile(
    r"(?:.*[_ -])?(train|test|val|dev|eval|pred|holdout)(?:ing|id|idation)?[_ -]?(?:set|data|images|\d*)"
)
_STRAY_IMAGES = 2  # a cover picture beside a wrapper
_DEEPEST = 4

# From a prefix such as "train/" to the folders in it that hold images, and the number of images directly in it.
Children = Callable[[str], tuple[list[str], int]]


def split_of(name: str) -> str | None:
    match = _SPLIT.fullmatch(name.lower())
    return match[1] if match else None


def above_classes(children: Children) -> list[list[str]]:
    """The prefixes at each level, from the root down to the folders that hold the class folders."""
    levels, children = [[""]], functools.cache(children)
    while len(levels) <= _DEEPEST:
        seen = [children(prefix) for prefix in levels[-1]]
        names = {name for folders, _ in seen for name in folders}
        splits = set(filter(None, map(split_of, names)))
        are_splits = len(splits) > max(len(names) // 2, 1)
        if any(images > _STRAY_IMAGES for _, images in seen) or not (are_splits or all(len(f) <= 1 for f, _ in seen)):
            break
        inner = [f"{prefix}{name}/" for prefix, (folders, _) in zip(levels[-1], seen, strict=True) for name in folders]
        has_classes = any(folders and images <= _STRAY_IMAGES for folders, images in map(children, inner))
        if not (has_classes or (are_splits and len(splits) == len(names))):
            break
        levels.append(inner)
    return levels


def level_among(names: Iterable[str]) -> int:
    """For the images of an archive. The first folder is level 1."""
    folders, images = dict[str, set[str]](), dict[str, int]()
    for name in names:
        prefix = ""
        for step in name.split("/")[:-1]:
            folders.setdefault(prefix, set()).add(step)
            prefix += f"{step}/"
        images[prefix] = images.get(prefix, 0) + 1
    return len(above_classes(lambda prefix: (sorted(folders.get(prefix, ())), images.get(prefix, 0))))


def class_folder(name: str, level: int) -> str | None:
    steps = name.split("/", level)
    return steps[level - 1] if len(steps) > level else None
