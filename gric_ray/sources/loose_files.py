"""Images that are files of their own, in a folder or named by a list."""

import os
from collections.abc import Iterable, Iterator, Sequence

from gric_ray import files
from gric_ray.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.errors import BadImageError
from gric_ray.sources.base import Index, Item, Source, read_bytes, to_table
from gric_ray.sources.walk import File


class LooseFiles(Source):
    name = "files"

    def read(self, items: Sequence[Item]) -> Iterator[bytes | BadImageError]:
        def read(item: Item) -> bytes | BadImageError:
            return read_bytes(item.url, 0, item.size)

        if all(b"://" not in item.url for item in items):
            return map(read, items)
        return files.in_flight(read, items, lambda item: item.size)


def images_among(found: Sequence[File]) -> list[File]:
    """A name decides where it can; a file whose name says nothing is judged by its first bytes."""

    def starts_like_an_image(file: File) -> bool:
        head = read_bytes(os.fsencode(file.url), 0, min(SIGNATURE_BYTES, file.size))
        return bool(file.problem) or isinstance(head, BadImageError) or has_image_signature(head)

    verdicts = [is_image_by_name(file.name) for file in found]
    unclear = [file for file, verdict in zip(found, verdicts, strict=True) if verdict is None]
    is_local = all(files.is_local(file.url) for file in unclear)
    sniffed = map(starts_like_an_image, unclear) if is_local else files.in_flight(starts_like_an_image, unclear)
    return [f for f, verdict in zip(found, verdicts, strict=True) if (next(sniffed) if verdict is None else verdict)]


def top_folder(name: str) -> str | None:
    return name.partition("/")[0] if "/" in name else None


def index_of(images: Sequence[File], labels: Iterable[str | None]) -> Index:
    pairs = zip(images, labels, strict=True)
    return Index(to_table(Item.of(file, file.name, label, 0, file.size, file.problem) for file, label in pairs))


def path_of(root: str, id_: str, *, listed: bool) -> str:
    """Where an image lies. Only a list may give a path whole."""
    return files.locate(id_) if listed and ("://" in id_ or os.path.isabs(id_)) else f"{root}/{id_}"
