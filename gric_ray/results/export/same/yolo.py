"""Adapts a YOLO data set's label files and its class names to a copy."""

import codecs
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import yaml

from gric_ray.data.boxes import Corners
from gric_ray.data.sources.annotations.yolo import YAML, Line, Yolo, decoded
from gric_ray.data.sources.walk import file_info
from gric_ray.io import files
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.box_writing import data_yaml, dump_yaml, share_text, yolo_cells
from gric_ray.results.export.same.source import refuse

_SPLIT_KEYS = ("train", "val", "test")
_LOCATION_KEYS = ("path", "download")


@dataclass(frozen=True)
class YoloEditor:
    """Edits the files of one data set. `names` are its own and any new ones; `sample` is one of its lines."""

    yolo: Yolo
    names: Mapping[int, str]
    sample: Line | None

    @classmethod
    def of(cls, yolo: Yolo, labels: Iterable[str], sample: Line | None) -> Self:
        """Give a number to each of `labels` that is a new class."""
        new = sorted(label for label in set(labels) - set(yolo.names.values()) if not label.isdecimal())
        if new and not yolo.names:
            refuse(f"a box was given the class {new[0]!r}, but the source has no file that names its class numbers")
        return cls(yolo, {**yolo.names, **dict(enumerate(new, max(yolo.names, default=-1) + 1))}, sample)

    def edited(self, data: bytes, edits: BoxEdits) -> bytes:
        """Apply edits to a label file. Every other line keeps its bytes."""
        text, kept, at, sample = decoded(data), [], 0, self.sample
        newline = "\r\n" if "\r\n" in text else "\n"
        for written in text.splitlines(keepends=True):
            if (line := self.yolo.parse(written)) is None or (at := at + 1) - 1 not in edits.changed:
                kept.append(written)
            elif new := edits.changed[at - 1]:
                number = line.cells[0] if new.label is None else self._number(new.label)
                kept.append(" ".join([number, *self._moved(line, new.corners)]) + newline)
            sample = line if line and line.corners else sample
        if edits.added and kept and not kept[-1].endswith(("\n", "\r")):
            kept.append(newline)
        added = ([self._number(box.label or ""), *self._new(box.corners, sample)] for box in edits.added if box.corners)
        kept += (" ".join(cells) + newline for cells in added)
        return codecs.BOM_UTF8 * data.startswith(codecs.BOM_UTF8) + "".join(kept).encode()

    def relocated_names(self, root: str) -> bytes:
        """Return the file of class names. A data.yaml leads to the copy's images, however it led to the source's."""
        url = str(self.yolo.url)
        if not url.lower().endswith(YAML):
            lines = "".join(f"{name}\n" for name in self.names.values())
            return files.read(url) if self.names == self.yolo.names else lines.encode()
        original, folder = self._record(), posixpath.dirname(url)
        start = posixpath.normpath(posixpath.join(folder, str(original.get("path") or "")))

        def relative(path: Any) -> Any:
            if isinstance(path, list):
                return list(map(relative, path))
            if not (isinstance(path, str) and files.is_local(root)):
                return path
            full = posixpath.normpath(posixpath.join(start, path))
            return posixpath.relpath(full, folder) if full.startswith(f"{root}/") and file_info(full) else path

        # Without `path`, a trainer starts from the file's own folder.
        record = {key: relative(value) if key in _SPLIT_KEYS else value for key, value in original.items()}
        record = {key: value for key, value in record.items() if key not in _LOCATION_KEYS}
        return files.read(url) if (record, self.names) == (original, self.yolo.names) else dump_yaml(record, self.names)

    def yaml_of_parts(self, parts: Iterable[str]) -> bytes:
        """Return a data.yaml for a copy with a folder for each split."""
        others = {key: value for key, value in self._record().items() if key not in (*_SPLIT_KEYS, *_LOCATION_KEYS)}
        return data_yaml({part: part or "." for part in parts}, self.names, others)

    def _record(self) -> dict[str, Any]:
        url = self.yolo.url
        return dict(yaml.safe_load(files.read(url))) if url and url.lower().endswith(YAML) else {}

    def _number(self, label: str) -> str:
        return next((str(number) for number, name in self.names.items() if name == label), label)

    def _moved(self, line: Line, corners: Corners | None) -> Sequence[str]:
        """Return a line's coordinates. A polygon has no box but its own bounds, so it is stretched to the new ones."""
        if corners is None:
            return line.cells[1:]
        if not line.corners:
            return self._new(corners, self.sample)
        if not line.is_polygon:
            return [*yolo_cells(corners), *line.cells[5:]]
        old, new = np.reshape(line.corners, (2, 2)), np.reshape(corners, (2, 2))
        points = np.reshape([float(cell.replace(",", ".")) for cell in line.cells[1:]], (-1, 2))
        stretched = new[0] + (points - old[0]) / np.maximum(old[1] - old[0], 1e-9) * (new[1] - new[0])
        return list(map(share_text, stretched.ravel().tolist()))

    def _new(self, corners: Corners, like: Line | None) -> list[str]:
        """Spell a new box as the other lines are, since trainers refuse a mixture: as a polygon, or with keypoints."""
        left, top, right, bottom = corners
        if like and like.is_polygon:
            return list(map(share_text, (left, top, right, top, right, bottom, left, bottom)))
        return yolo_cells(corners) + ["0"] * (self.yolo.keypoint_values or (len(like.cells) - 5 if like else 0))
