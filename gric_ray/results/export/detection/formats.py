"""Says where each detection format keeps an image, and writes its boxes as that format has them."""

import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, ClassVar, NamedTuple
from xml.etree import ElementTree

from gric_ray.data.boxes import Canvas, LabelledBox
from gric_ray.data.sources.side_files import stem_of
from gric_ray.io import files
from gric_ray.results.export import box_writing
from gric_ray.results.export.destination import Destination


class Written(NamedTuple):
    """An image in the copy. Its `boxes` are all drawn and labelled, as shares of its upright `size`."""

    part: str
    name: str
    size: tuple[int, int]
    boxes: Sequence[LabelledBox]


@dataclass(frozen=True)
class DetectionFormat(ABC):
    """`numbers` has each class's number, from 0."""

    numbers: Mapping[str, int]

    image_folder: ClassVar[str]
    holds_crowds: ClassVar[bool] = True

    def label_file(self, image: Written) -> tuple[str, bytes] | None:
        """Return the name and contents of an image's own file of boxes, if the format has such."""
        return None

    @abstractmethod
    def finish(self, destination: Destination, images: Iterable[Written]) -> None:
        """Write the files that describe the whole copy."""


class Yolo(DetectionFormat):
    image_folder, holds_crowds = "images/", False

    def label_file(self, image: Written) -> tuple[str, bytes]:
        rows = ((self.numbers[box.label or ""], box.corners) for box in image.boxes)
        lines = (
            " ".join([str(number), *box_writing.yolo_cells(corners)]) + "\n" for number, corners in rows if corners
        )
        return f"labels/{stem_of(image.name)}.txt", "".join(lines).encode()

    def finish(self, destination: Destination, images: Iterable[Written]) -> None:
        folders = {part: f"{part}/images".lstrip("/") for part in sorted({image.part for image in images})}
        files.write(destination.url("data.yaml"), box_writing.data_yaml(folders, dict(enumerate(self.numbers))))


class Voc(DetectionFormat):
    image_folder = "JPEGImages/"

    def label_file(self, image: Written) -> tuple[str, bytes]:
        root, canvas = box_writing.voc_root(image.name, image.size), Canvas(*image.size)
        root.extend(
            box_writing.voc_object(b._replace(corners=b.corners and canvas.from_shares(b.corners))) for b in image.boxes
        )
        ElementTree.indent(root)
        return f"Annotations/{stem_of(image.name)}.xml", ElementTree.tostring(root, "utf-8") + b"\n"

    def finish(self, destination: Destination, images: Iterable[Written]) -> None:
        with ExitStack() as stack:
            lists: dict[str, IO[bytes]] = {}
            for image in images:
                if image.part not in lists:
                    url = destination.url(image.part, "ImageSets/Main", f"{image.part or 'train'}.txt")
                    lists[image.part] = stack.enter_context(files.writing(url))
                lists[image.part].write(f"{stem_of(image.name)}\n".encode())


class Coco(DetectionFormat):
    image_folder = ""

    def finish(self, destination: Destination, images: Iterable[Written]) -> None:
        """Gather each part's two lists on disk, since there may be millions of boxes. Ids are unique across parts."""
        with ExitStack() as stack:
            lists: dict[str, list[IO[bytes]]] = {}
            count = 0
            for number, image in enumerate(images, 1):
                if image.part not in lists:
                    lists[image.part] = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
                (of_images, of_boxes), (width, height) = lists[image.part], image.size
                _append(of_images, {"id": number, "file_name": image.name, "width": width, "height": height})
                for box in (box for box in image.boxes if box.corners):
                    ids = {
                        "id": (count := count + 1),
                        "image_id": number,
                        "category_id": self.numbers[box.label or ""] + 1,
                    }
                    shape = box_writing.coco_shape(Canvas(width, height).from_shares(box.corners or (0, 0, 0, 0)))
                    _append(of_boxes, ids | shape | {"iscrowd": int(box.is_crowd), "segmentation": []})
            for part, some in lists.items():
                self._write(destination.url(part, "annotations.json"), *some)

    def _write(self, url: str, images: IO[bytes], boxes: IO[bytes]) -> None:
        categories = [{"id": number + 1, "name": name, "supercategory": ""} for name, number in self.numbers.items()]
        with files.writing(url) as file:
            file.write(json.dumps({"info": {}, "licenses": [], "categories": categories}).removesuffix("}").encode())
            for key, items in {"images": images, "annotations": boxes}.items():
                file.write(f', "{key}": ['.encode())
                items.seek(0)
                shutil.copyfileobj(items, file)
                file.write(b"]")
            file.write(b"}\n")


def _append(items: IO[bytes], item: object) -> None:
    items.write(b",\n" * bool(items.tell()) + json.dumps(item).encode())


DETECTION_FORMATS: dict[str, type[DetectionFormat]] = {"yolo": Yolo, "coco": Coco, "voc": Voc}
