"""Decides which images `--exclude` leaves out, by their paths or ids."""

import functools
import glob
import re
from collections.abc import Iterable

import braceexpand
from fsspec.utils import glob_translate

from gric_ray.errors import InputError
from gric_ray.io import files


def is_excluded(name: str, patterns: tuple[str, ...]) -> bool:
    """Tell whether a pattern matches a path's last steps, or a folder on it. With a leading /, it starts at the top."""
    return bool(patterns) and _regex(patterns).match(name.lstrip("/")) is not None


def patterns_under(root: str, patterns: Iterable[str]) -> tuple[str, ...]:
    """Return the patterns for ids that start from `root`. One typed as a path into `root` counts as that too."""
    found = []
    for pattern in patterns:
        found.append(pattern)
        if "/" in pattern.rstrip("/") and (path := files.normalise_path(pattern)).startswith(f"{root}/"):
            found.append(path[len(root) :])
    _regex(tuple(found))  # refuses a malformed one now, rather than on a worker
    return tuple(found)


@functools.lru_cache(64)
def _regex(patterns: tuple[str, ...]) -> re.Pattern[str]:
    forms = []
    for pattern in patterns:
        try:
            spellings = [*braceexpand.braceexpand(pattern), glob.escape(pattern)]  # a name may hold [ or { itself
            for one in spellings:
                whole = one.strip("/") if one.startswith("/") else "**/" + re.sub(r"^(\./|\*+/)+", "", one).rstrip("/")
                forms += [glob_translate(whole), glob_translate(f"{whole}/**")]
        except ValueError as error:
            raise InputError(
                f"--exclude {pattern}: braces must be balanced, and ** must stand alone between slashes"
            ) from error
    return re.compile("|".join(forms))
