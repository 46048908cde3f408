"""Resolves what the user typed (a file, folder, glob or brace range) to files, and to the subtrees to walk."""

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
    """A subtree to walk: the files under `root` that start with `prefix` and match a pattern.

    A file also matches if a folder above it does.
    """

    root: str
    prefix: str = ""
    patterns: tuple[str, ...] = ("**",)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        inside = [f"{pattern}/**" for pattern in self.patterns if not pattern.endswith("**")]
        return re.compile("|".join(map(glob_translate, [*self.patterns, *inside])))

    def matches(self, name: str) -> bool:
        """Tell whether the file `name` belongs to the branch."""
        return self._regex.match(name) is not None

    def may_contain(self, folder: str) -> bool:
        """Tell whether a folder may contain matching files, and so must be walked."""
        steps = folder.rstrip("/").split("/")
        fixed = (itertools.takewhile("**".__ne__, pattern.split("/")) for pattern in self.patterns)
        return any(all(map(fnmatchcase, steps, pattern)) for pattern in fixed)


@dataclass(frozen=True)
class Resolved:
    """The files and subtrees that a source refers to, with no overlap. `is_pattern` marks a glob or a brace range."""

    root: str
    files: tuple[File, ...] = ()
    branches: tuple[Branch, ...] = ()
    is_pattern: bool = False

    def matches(self, name: str) -> bool:
        """Tell whether a file of this name would belong to the source."""
        return any(branch.matches(name) for branch in self.branches) or name in self._names

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(file.name for file in self.files)


def resolve(source: str) -> Resolved:
    """Resolve a path, URL or pattern. A path that exists is taken literally, even if it contains [ or *."""
    if files.is_web(source):
        return _resolve_http(source)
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
    for name, info in zip(
        literal, files.map_requests(source, lambda n: file_info(f"{root}/{n}"), literal), strict=True
    ):
        if info is None:
            raise InputError(f"no such file or folder: {root}/{name}")
        if info["type"] == "directory":
            patterns.append(f"{name}/**")
        else:
            named.append(file_of(f"{root}/{name}", name, info))
    branches = _branches(root, patterns)
    others = tuple(file for file in named if not any(branch.matches(file.name) for branch in branches))
    return Resolved(root, others, branches, is_pattern=True)


def _resolve_http(source: str) -> Resolved:
    """Resolve an HTTP URL. Brace ranges work, but globs do not: nothing can be listed, and ? starts the query."""
    address = files.without_query(source)
    root, query = address.partition("{")[0].rpartition("/")[0], source[len(address) :]

    def find(url: str) -> File:
        if (info := file_info(url + query)) is None:
            raise InputError(f"no such file or folder: {url}")
        return file_of(url + query, url[len(root) + 1 :], info)

    try:
        urls = sorted(set(braceexpand.braceexpand(address)))
    except ValueError as error:
        raise InputError(f"no such file or folder: {address}") from error
    return Resolved(root, tuple(files.threaded_map(find, urls)), is_pattern=len(urls) > 1)


def _branches(root: str, patterns: list[str]) -> tuple[Branch, ...]:
    """Group patterns by their literal prefix, so that patterns which could match the same file share a branch."""
    by_prefix: dict[str, list[str]] = {}
    for prefix, pattern in sorted((_WILDCARD.split(pattern)[0], pattern) for pattern in patterns):
        last = next(reversed(by_prefix), None)
        by_prefix.setdefault(last if last is not None and prefix.startswith(last) else prefix, []).append(pattern)
    return tuple(Branch(root, prefix, tuple(group)) for prefix, group in by_prefix.items())
