"""Reads YOLO and Darknet annotations: a text file for each image, with a line for each box, polygon or pose."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import yaml

from gric_ray.data.boxes import Corners, LabelledBox, bounds_of
from gric_ray.data.sources.annotations.records import Entry, number_in
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, text

YAML = (".yaml", ".yml")

_NAMES_KEY = re.compile(rb"\bnames['\"]?\s*:")
_NAME_LIST = re.compile(r"(?i)(classes|labels|class_?names|names)\.txt|.*\.(names|labels)")


class Line(NamedTuple):
    """One object. `cells` are the line's words, so that a rewrite can leave most of them as they are."""

    class_number: int
    corners: Corners | None
    is_polygon: bool
    cells: list[str]


@dataclass(frozen=True)
class Yolo:
    """How a data set's label files are read: its class names, the file that has them, and its size of a pose."""

    names: Mapping[int, str] = field(default_factory=dict)
    url: str | None = None
    keypoint_values: int | None = None

    @classmethod
    def at(cls, url: str) -> "Yolo | None":
        """Read a data.yaml, or a list with a name on each line. Returns None for YAML that names no classes."""
        if not url.lower().endswith(YAML):
            return cls(names, url) if (names := dict(enumerate(text.lines(text.Text.at(url))))) else None
        if not _NAMES_KEY.search((data := files.read(url)).replace(b"\0", b"")):  # other YAML need not even parse
            return None
        try:
            record = yaml.load(data, yaml.BaseLoader)  # keeps values as text, even a class called "no"
            listed = record.get("names") if isinstance(record, dict) else None
            if not listed or isinstance(listed, str):
                return None
            numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
            points, values = map(int, record.get("kpt_shape") or (0, 0))
            return cls({int(number): str(name) for number, name in numbered}, url, points * values or None)
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise InputError(f"cannot read the class names in {url}: {first_line(error)}") from error

    def read(self, url: str, data: bytes) -> Entry:
        """Read a label file. Raises ValueError on a line that is no object."""
        lines = filter(None, map(self.parse, decoded(data).splitlines()))
        boxes = [LabelledBox(self.names.get(line.class_number, str(line.class_number)), line.corners) for line in lines]
        return Entry(url, boxes, in_pixels=False)

    def parse(self, line: str) -> Line | None:
        """Read one line, or return None if it is blank or a comment. A class number alone was never drawn."""
        content = line.partition("#")[0]
        # Commas are decimal ones if spaces already part the values.
        cells = [cell.strip(",") for cell in re.findall(r"[^\s;]+", content)]
        cells = list(filter(None, cells)) if len(cells) >= 5 else re.findall(r"[^\s;,]+", content)
        if not cells:
            return None
        try:
            number, *values = map(number_in, cells)
            if not values:
                return Line(int(number), None, False, cells)
            if len(values) >= 6 and len(values) % 2 == 0 and not self._is_pose(values[4:]):
                return Line(int(number), bounds_of(values), True, cells)
            x, y, width, height = values[:4]
        except ValueError:
            raise ValueError(f"{line.strip()[:40]!r} is not a class number and a box") from None
        return Line(int(number), (x - width / 2, y - height / 2, x + width / 2, y + height / 2), False, cells)

    def _is_pose(self, rest: list[float]) -> bool:
        """Tell keypoints from a polygon's points. Without kpt_shape, they are known by their visibility flags."""
        if self.keypoint_values:
            return len(rest) == self.keypoint_values
        flags = set(rest[2::3])
        return len(rest) % 3 == 0 and flags <= {0, 1, 2} and (2 in flags or not any(rest))


def may_name_classes(name: str) -> bool:
    return name.lower().endswith(YAML) or _NAME_LIST.fullmatch(name) is not None


def decoded(data: bytes) -> str:
    return data.decode("utf-8-sig")
