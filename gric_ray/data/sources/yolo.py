"""Reads YOLO annotations: one text file per image, whose path has labels/ in place of images/."""

import re

import yaml

from gric_ray.data.sources.annotations import Row
from gric_ray.errors import InputError, first_line
from gric_ray.io import files, text

NAME_LISTS = ("classes.txt", "obj.names")


def read_names(url: str) -> dict[int, str]:
    """Read class names from data.yaml, or from one name per line. Other YAML files give none."""
    if url.endswith(NAME_LISTS):
        return dict(enumerate(text.lines(text.Text.at(url))))
    try:
        record = yaml.load(files.read(url), yaml.BaseLoader)  # keeps values as text, even a class called "no"
        names = record.get("names", ()) if isinstance(record, dict) else ()
        return {int(n): str(name) for n, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"cannot read the class names in {url}: {first_line(error)}") from error


def read_boxes(image_url: str, names: dict[int, str]) -> list[Row]:
    """Read an image's boxes, taking a polygon's bounding box. Raises ValueError on a line that is neither."""
    url = re.sub(r"(?s)(.*)/images/", r"\1/labels/", image_url).rpartition(".")[0] + ".txt"
    rows = []
    for line in filter(None, map(str.split, (files.read_if_present(url) or b"").decode("utf-8-sig").splitlines())):
        number, values = int(float(line[0])), [float(value) for value in line[1:]]
        if len(values) >= 6 and len(values) % 2 == 0:
            box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        else:
            x, y, width, height = values[:4]
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        rows.append({"label": names.get(number, str(number)), "box": box})
    return rows
