"""Reads images that are separate files, in a folder or named by a list."""

import os
from collections.abc import Iterable, Iterator, Sequence

from gric_ray.data.decoding.decode import Region
from gric_ray.data.decoding.formats import SIGNATURE_BYTES, has_image_signature, is_image_by_name
from gric_ray.data.sources.base import Index, Item, Source, read_bytes, to_table
from gric_ray.data.sources.walk import File
from gric_ray.errors import BadImageError
from gric_ray.io import files, numpy_files

_EMBEDDING_SIZES = (128, 256, 384, 512, 768, 1024, 1152, 1280, 1536, 2048)


class LooseFiles(Source):
    name = "files"

    def read(self, items: Sequence[Item]) -> Iterator[bytes | BadImageError]:
        def read(item: Item) -> bytes | BadImageError:
            data = read_bytes(item.url, 0, item.size)
            if isinstance(data, bytes) and (box := item.box):
                data = Region(data)
                data.box = box
            return data

        if all(b"://" not in item.url for item in items):
            return map(read, items)
        return files.threaded_map(read, items, lambda item: item.size)


def select_images(found: Sequence[File]) -> list[File]:
    """Select the image files, by name where that is enough, and otherwise by their first bytes."""

    def starts_like_an_image(file: File) -> bool:
        head = read_bytes(os.fsencode(file.url), 0, min(SIGNATURE_BYTES, file.size))
        return bool(file.problem) or isinstance(head, BadImageError) or has_image_signature(head)

    verdicts = [is_image_by_name(file.name) for file in found]
    unclear = [file for file, verdict in zip(found, verdicts, strict=True) if verdict is None]
    is_local = all(files.is_local(file.url) for file in unclear)
    sniffed = map(starts_like_an_image, unclear) if is_local else files.threaded_map(starts_like_an_image, unclear)
    images = [f for f, verdict in zip(found, verdicts, strict=True) if (next(sniffed) if verdict is None else verdict)]
    # Arrays count only where there are no other images; beside images, they are masks or features.
    arrays = [file for file in found if file.name.lower().endswith(".npy")]
    return images or (arrays if arrays and _holds_one_image(arrays[0], len(arrays)) else [])


def _holds_one_image(file: File, count: int) -> bool:
    """Guess whether a .npy file, one of `count`, holds a single image.

    Several roughly square 2-D arrays whose width is no usual embedding size count as images, such as a thermal
    camera's.
    """
    try:
        with files.open_file(file.url, file.size) as stream:
            shape, _, dtype = numpy_files.header_of(stream)
    except (ValueError, OSError):
        return False
    return numpy_files.is_one_image(shape, dtype) or (
        len(shape) == 2 and count > 1 and shape[1] not in _EMBEDDING_SIZES and 2 * min(shape) >= max(shape)
    )


def index_of(images: Sequence[File], labels: Iterable[str | None]) -> Index:
    """Build the index of some image files with the given labels."""
    pairs = zip(images, labels, strict=True)
    return Index(to_table(Item.of(file, file.name, label, 0, file.size, file.problem) for file, label in pairs))


def path_of(root: str, id_: str, *, listed: bool) -> str:
    """Return the path or URL of an image from its id. Only in a file list may an id be an absolute path or a URL."""
    return files.normalise_path(id_) if listed and ("://" in id_ or os.path.isabs(id_)) else f"{root}/{id_}"
