"""The folder that an export copies into. It is marked as incomplete until its last file is there."""

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from gric_ray.data.sources.walk import file_info
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.io.transfer import remove_empty_folders
from gric_ray.results.export.selection import Selection
from gric_ray.results.overwrite_guard import is_inside, require_outside_results

T = TypeVar("T")

INCOMPLETE = "INCOMPLETE.txt"

_ADVICE = "This copy is not complete. Repeat the `gric-ray` command with --copy-to to finish it."


@dataclass(frozen=True)
class Destination:
    """A new folder, or an unfinished copy that the export `resumes`. Each file appears whole or not at all."""

    root: str
    marker: bytes  # names the selection and the format, so that only the same ones continue the copy
    resumes: bool

    @classmethod
    def checked(cls, root: str, selection: Selection, digest: str) -> Self:
        """Refuse any folder but a new one, or an unfinished copy with this `digest`."""
        marker = f"{_ADVICE}\nSelection {digest}\n".encode()
        require_outside_results(root, selection.folder)
        for result in selection.sets:
            if is_inside(root, source := result.images.source.source):
                raise InputError(f"{root} lies inside {source}, where the copies would become part of the set")
        found, entries = files.read_if_present(f"{root}/{INCOMPLETE}"), files.sizes(root)
        if found not in (None, marker):
            raise InputError(
                f"{root} holds an unfinished copy of other images, or in another format; "
                "delete it, or choose another folder"
            )
        if not found and (any(not files.TEMPORARY.fullmatch(name) for name in entries) or os.path.isfile(root)):
            raise InputError(f"{root} is not empty; --copy-to writes only into a new folder")
        return cls(root, marker, bool(found or entries))

    @property
    def work(self) -> str:
        """A folder for files that are needed only until the copy is complete."""
        return self.url(".gric-ray-work")

    def url(self, *steps: str) -> str:
        return posixpath.join(self.root, *steps)

    def has(self, url: str) -> bool:
        """Tell whether an earlier attempt has written this file."""
        return self.resumes and file_info(url) is not None

    def lacking(self, things: Sequence[T], urls: Callable[[T], Iterable[str]]) -> list[T]:
        """Return those of `things` for which an earlier attempt has not written every file."""
        if not self.resumes:
            return list(things)
        are_there = files.map_requests(self.root, lambda thing: all(map(self.has, urls(thing))), things)
        return [thing for thing, is_there in zip(things, are_there, strict=True) if not is_there]

    def write_all(self, contents: Iterable[tuple[str, bytes]]) -> None:
        """Write many small files, given by URL. On a remote store the requests overlap."""

        def write(file: tuple[str, bytes]) -> None:
            files.write(*file)

        is_local = files.is_local(self.root)
        for _ in map(write, contents) if is_local else files.threaded_map(write, contents, lambda file: len(file[1])):
            pass

    def begin(self) -> None:
        files.write(self.url(INCOMPLETE), self.marker)

    def finish(self) -> None:
        """Remove the working files, and then the mark."""
        list(files.map_requests(self.root, files.remove, [f"{self.work}/{name}" for name in files.sizes(self.work)]))
        remove_empty_folders(self.work, up_to=self.root)
        # A worker that was killed leaves a temporary file behind, even in an attempt that succeeds.
        for folder, _, _ in os.walk(self.root) if files.is_local(self.root) else ():
            tables.remove_leftovers(folder)
        files.remove(self.url(INCOMPLETE))
