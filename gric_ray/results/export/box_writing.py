"""Spells a box as YOLO, COCO and Pascal VOC do, for a converted copy and for one in the source's own layout."""

from collections.abc import Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import yaml

from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.data.sources.annotations.voc import EDGES
from gric_ray.data.sources.folders import split_of


def share_text(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def yolo_cells(corners: Corners) -> list[str]:
    left, top, right, bottom = corners
    return list(map(share_text, ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)))


def data_yaml(folders: Mapping[str, str], names: Mapping[int, str], others: Mapping[str, Any] | None = None) -> bytes:
    """Write YOLO's description of a data set, from the folder of each split's images.

    Ultralytics refuses one without `train` and `val`, so a lone folder stands for both.
    """
    splits = {split_key(part): folder for part, folder in folders.items()}
    if len(splits) < len(folders):  # such as train2014 and train2017
        splits = dict(folders)
    elif len(folders) == 1:
        splits = dict.fromkeys(["train", "val"], next(iter(folders.values())))
    return dump_yaml(splits | dict(others or {}), names)


def split_key(part: str) -> str:
    return {"val": "val", "train": "train", "test": "test"}.get(split_of(part) or "", part or "train")


def dump_yaml(record: Mapping[str, Any], names: Mapping[int, str]) -> bytes:
    """Write a data.yaml with these class names, which stay text even for a class called "no"."""
    classes = {"names": dict(names)} | ({"nc": len(names)} if "nc" in record else {}) if names else {}
    return yaml.safe_dump({**record, **classes}, allow_unicode=True, sort_keys=False).encode()


def coco_shape(corners: Corners) -> dict[str, Any]:
    """Return the bbox and area of a box in pixels."""
    left, top, right, bottom = corners
    bbox = [round(value, 2) for value in (left, top, right - left, bottom - top)]
    return {"bbox": bbox, "area": round(bbox[2] * bbox[3], 2)}


def voc_root(name: str, size: tuple[int, int]) -> Element:
    root = Element("annotation")
    SubElement(root, "filename").text = name
    sides = SubElement(root, "size")
    for tag, value in zip(("width", "height", "depth"), (*size, 3), strict=True):
        SubElement(sides, tag).text = str(value)
    return root


def voc_edges(corners: Corners) -> dict[str, str]:
    """Return the first and last pixel of a box along each side. VOC counts them from 1."""
    left, top, right, bottom = map(round, corners)
    return dict(zip(EDGES, map(str, (left + 1, top + 1, right, bottom)), strict=True))


def voc_object(box: LabelledBox) -> Element:
    """Make an object from a box in pixels. A crowd becomes `difficult`, which VOC's evaluation ignores likewise."""
    assert box.corners
    one = Element("object")
    for tag, text in {
        "name": box.label,
        "pose": "Unspecified",
        "truncated": "0",
        "difficult": f"{box.is_crowd:d}",
    }.items():
        SubElement(one, tag).text = text
    edges = SubElement(one, "bndbox")
    for tag, text in voc_edges(box.corners).items():
        SubElement(edges, tag).text = text
    return one
