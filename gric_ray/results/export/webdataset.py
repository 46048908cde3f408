"""`--format webdataset`: tars in which each sample is an image, its class number in .cls, and its details in .json.

Readers expect every sample to have the same fields. So all images get one suffix, and an image with fewer masks than
others gets blank ones.
"""

import io
import json
import logging
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, Self

from PIL import Image

from gric_ray.data.decoding.formats import decodable_formats, is_image_by_name
from gric_ray.io import files
from gric_ray.results.export.destination import Destination
from gric_ray.results.export.samples import Loaded
from gric_ray.results.export.shuffling import Contents, key_of
from gric_ray.results.export.survey import Classes, Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WebDatasetShards:
    suffix: ClassVar[str] = ".tar"

    classes: Classes
    image_suffix: str
    mask_fields: Sequence[str]
    text_columns: frozenset[str]  # `datasets` infers types from five samples, and cannot from a missing value

    @classmethod
    def of(cls, survey: Survey, contents: Contents) -> Self:
        image, mask = _commonest(contents.suffixes), _commonest(contents.mask_suffixes)
        if len(contents.suffixes) > 1:
            log.warning(
                "The images have several formats. Their bytes are unchanged, but all are named %s in the tars, "
                "because readers expect the same fields in every sample.",
                image,
            )
        masks = [f".mask{f'_{n}' * bool(n)}{mask}" for n in range(contents.masks)]
        incomplete = frozenset(name for counts in survey.sets.values() for name in counts.incomplete_columns)
        return cls(survey.classes, image, masks, incomplete)

    def write(self, file: BinaryIO, samples: Sequence[Loaded]) -> None:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for loaded in samples:
                for field, data in self._fields(loaded):
                    member = tarfile.TarInfo(key_of(loaded.sample) + field)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))

    def finish(self, destination: Destination) -> None:
        """Name the classes, in one of the few files that `datasets` does not try to open as a tar."""
        if self.classes.names:
            info = {"features": {"cls": {"names": list(self.classes.names), "_type": "ClassLabel"}}}
            files.write(destination.url("dataset_info.json"), json.dumps(info, indent=2).encode())

    def _fields(self, loaded: Loaded) -> Iterator[tuple[str, bytes]]:
        sample, image, masks = loaded
        details: dict[str, Any] = {"set": sample.set, "id": sample.item.id}
        yield self.image_suffix, image
        for number, field in enumerate(self.mask_fields):
            yield field, masks[number] if number < len(masks) else _blank_mask(image)
            details["masks"] = len(masks)
        if self.classes.names:
            yield ".cls", b"%d" % self.classes.number_of(sample.set, sample.label)
            details["label"] = self.classes.name_of(sample.set, sample.label) or ""
        for name, value in sample.columns.items():
            details.setdefault(name, ("" if value is None else str(value)) if name in self.text_columns else value)
        yield ".json", json.dumps(details, default=str).encode()


def _commonest(suffixes: Counter[str]) -> str:
    known = (suffix for suffix in suffixes if is_image_by_name(f"x{suffix}") or suffix == ".npy")
    return max(sorted(known), key=suffixes.__getitem__, default=".png")


def _blank_mask(image: bytes) -> bytes:
    """Return a black PNG of the image's size, or of one pixel if Pillow cannot tell that."""
    try:
        size = Image.open(io.BytesIO(image), formats=decodable_formats()).size
    except (OSError, ValueError, Image.DecompressionBombError):
        size = (1, 1)
    Image.new("L", size).save(png := io.BytesIO(), "PNG")
    return png.getvalue()
