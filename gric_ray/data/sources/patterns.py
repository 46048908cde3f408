"""From what the user typed (a file, folder, glob or brace range) to the files and parts of a tree that it means."""

import itertools
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import braceexpand
from fsspec.utils import glob_translate

from gric_ray.data.sources.walk import File, file_info, file_of
from gric_ray.errors import InputError
from gric_ray.io import files

_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Branch:
    """The files under `root` whose names start with `prefix` and match a pattern, or lie in a folder that does."""

    root: str
    prefix: str = ""
    patterns: tuple[str, ...] = ("**",)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        inside = [f"{pattern}/**" for pattern in self.patterns if not pattern.endswith("**")]
        return re.compile("|".join(map(glob_translate, [*self.patterns, *inside])))

    def takes(self, name: str) -> bool:
        return self._regex.match(name) is not None

    def enters(self, folder: str) -> bool:
        steps = folder.rstrip("/").split("/")
        fixed = (itertools.takewhile("**".__ne__, pattern.split("/")) for pattern in self.patterns)
        return any(all(map(fnmatchcase, steps, pattern)) for pattern in fixed)


@dataclass(frozen=True)
class Resolved:
    """No file is meant twice. `is_pattern` tells a glob or a range from a plain path."""

    root: str
    files: tuple[File, ...] = ()
    branches: tuple[Branch, ...] = ()
    is_pattern: bool = False


def resolve(source: str) -> Resolved:
    """A path that exists is taken as it is, even if it has [ or * in it."""
    if files.is_web(source):
        return _on_the_web(source)
    if (info := file_info(source)) is not None:
        if info["type"] == "directory":
            return Resolved(source, branches=(Branch(source),))
        root, _, name = source.rpartition("/")
        return Resolved(root, (file_of(source, name, info),))
    magic = re.search(r"[*?\[{]", source)
    if not magic:
        raise InputError(f"no such file or folder: {source}")
    root = source[: magic.start()].rpartition("/")[0]
    try:
        names = sorted({url[len(root) + 1 :].rstrip("/") for url in braceexpand.braceexpand(source)})
    except ValueError as error:  # unbalanced braces
        raise InputError(f"no such file or folder: {source}") from error
    if any("**" in step and step != "**" for name in names for step in name.split("/")):
        raise InputError(f"in {source}, ** must stand alone between slashes, as in **/*.jpg")

    patterns, named = [name for name in names if _WILDCARD.search(name)], []
    literal = [name for name in names if not _WILDCARD.search(name)]
    for name, info in zip(literal, files.map_at(source, lambda n: file_info(f"{root}/{n}"), literal), strict=True):
        if info is None:
            raise InputError(f"no such file or folder: {root}/{name}")
        if info["type"] == "directory":
            patterns.append(f"{name}/**")
        else:
            named.append(file_of(f"{root}/{name}", name, info))
    branches = _branches(root, patterns)
    others = tuple(file for file in named if not any(branch.takes(file.name) for branch in branches))
    return Resolved(root, others, branches, is_pattern=True)


def _on_the_web(source: str) -> Resolved:
    """Nothing can be listed there, and a ? starts the query. A range still names several files."""
    address = files.plain(source)
    root, query = address.partition("{")[0].rpartition("/")[0], source[len(address) :]

    def find(url: str) -> File:
        if (info := file_info(url + query)) is None:
            raise InputError(f"no such file or folder: {url}")
        return file_of(url + query, url[len(root) + 1 :], info)

    try:
        urls = sorted(set(braceexpand.braceexpand(address)))
    except ValueError as error:
        raise InputError(f"no such file or folder: {address}") from error
    return Resolved(root, tuple(files.in_flight(find, urls)), is_pattern=len(urls) > 1)


def _branches(root: str, patterns: list[str]) -> tuple[Branch, ...]:
    """Patterns that could match one file share a branch."""
    by_prefix: dict[str, list[str]] = {}
    for prefix, pattern in sorted((_WILDCARD.split(pattern)[0], pattern) for pattern in patterns):
        last = next(reversed(by_prefix), None)
        by_prefix.setdefault(last if last is not None and prefix.startswith(last) else prefix, []).append(pattern)
    return tuple(Branch(root, prefix, tuple(some)) for prefix, some in by_prefix.items())
