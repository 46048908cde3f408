"""Picks the worst suspects of each box fault for the report, and draws each on its image, zoomed in."""

import base64
import contextlib
import heapq
import io
from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc
from PIL import Image, ImageDraw

from gric_ray.auditing.boxes.findings import FAULTS, SUGGESTED_EDGES, Row, corners_in, reason_for
from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.errors import GricRayError
from gric_ray.io import tables
from gric_ray.reporting.pictures import pictures_of
from gric_ray.results.boxes.suspects import box_files, has_boxes, suspects_in
from gric_ray.results.folder import ResultFolder, ResultSet

_CARDS, _CARD_SIDE, _SOURCE_SIDE = 12, 200, 1024
_ZOOM_OUT, _MIN_WINDOW = 2.2, 0.12  # the window's side, against the suspect's and as a share of the image's
_GIVEN, _SUGGESTED, _OTHER = "#ff5a1f", "#12d67c", "#ffffff"


def gather_boxes(folder: ResultFolder) -> dict[str, Any] | None:
    """Return the variables of the boxes' template, or None if no set was audited with --boxes."""
    if not (results := list(filter(has_boxes, folder.result_sets))):
        return None
    worst: dict[str, list[Row]] = {fault: [] for fault in FAULTS}
    for name, url in ((one.name, url) for one in results for url in box_files(folder, one)):
        rows = [row | {"set": name, "url": url} for row in suspects_in(url).to_pylist()]
        for fault, cards in worst.items():
            own = [row | {"score": row.get(f"{fault}_score", 1)} for row in rows if fault in row["faults"]]
            worst[fault] = heapq.nlargest(_CARDS, cards + own, lambda row: row["score"])
    for result in results:
        _add_pictures(result, [card for cards in worst.values() for card in cards if card["set"] == result.name])
    parts = [
        {"fault": fault, "title": FAULTS[fault], "cards": [card | {"reason": reason_for(card)} for card in cards]}
        for fault, cards in worst.items()
    ]
    return {"counts": {result.name: folder.manifest.audits[result.name].boxes for result in results}, "parts": parts}


def _add_pictures(result: ResultSet, cards: Sequence[Row]) -> None:
    with contextlib.suppress(GricRayError, OSError):  # the report is still of use without the images
        items = result.images.locate({card["id"]: None for card in cards})
        for id_, jpeg in pictures_of(result.images, items, _SOURCE_SIDE):
            own = [card for card in cards if card["id"] == id_]
            rows = tables.read_table(own[0]["url"])
            given = rows.filter(pc.and_(pc.equal(rows["id"], id_), pc.is_valid(rows["box"]))).to_pylist()
            for card in own:
                drawn = zoomed(Image.open(io.BytesIO(jpeg)), card, given)
                card["picture"] = "data:image/jpeg;base64," + base64.b64encode(drawn).decode()


def zoomed(image: Image.Image, suspect: Row, given: Sequence[Row] = ()) -> bytes:
    """Return a JPEG of the part of an image around a suspect, with its box, the suggested one and the `given` ones."""
    own, suggested = corners_in(suspect), corners_in(suspect, SUGGESTED_EDGES)
    own, suggested = (own, suggested) if suspect["box"] else (None, own)
    left, top, right, bottom = _window(image.size, [own, suggested])
    scale = _CARD_SIDE / max(right - left, bottom - top)
    size = max(round((right - left) * scale), 1), max(round((bottom - top) * scale), 1)
    card = image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom))
    boxes = [*((corners_in(row), _OTHER, 1) for row in given), (own, _GIVEN, 3), (suggested, _SUGGESTED, 3)]
    for corners, colour, width in boxes:
        if corners:
            xs, ys = (
                sorted(min(max((share * side - start) * scale, -9), _CARD_SIDE + 9) for share in shares)
                for shares, side, start in ((corners[::2], image.width, left), (corners[1::2], image.height, top))
            )
            ImageDraw.Draw(card).rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=width)
    jpeg = io.BytesIO()
    card.save(jpeg, "JPEG", quality=80, subsampling=0)
    return jpeg.getvalue()


def _window(size: tuple[int, int], boxes: Sequence[Corners | None]) -> Corners:
    """Choose the pixels to show: a square around the boxes, as far as the image has room for one."""
    visible = list(filter(None, (LabelledBox(None, corners).visible for corners in boxes))) or [(0, 0, 1, 1)]
    spans = [
        (min(box[axis] for box in visible) * side, max(box[axis + 2] for box in visible) * side)
        for axis, side in enumerate(size)
    ]
    wanted = max(_ZOOM_OUT * max(stop - start for start, stop in spans), _MIN_WINDOW * max(size))
    width, height = (min(wanted, side) for side in size)
    left, top = (
        min(max((start + stop - length) / 2, 0), side - length)
        for (start, stop), length, side in zip(spans, (width, height), size, strict=True)
    )
    return left, top, min(left + width, size[0]), min(top + height, size[1])
