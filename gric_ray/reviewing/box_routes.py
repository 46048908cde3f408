"""The routes of the page in which boxes are reviewed."""

import io
import re
from dataclasses import fields
from typing import Any

from flask import Response, abort, request
from PIL import Image

from gric_ray.auditing.boxes.findings import ADD, CHANGE, FAULTS, PROPOSED, REMOVE, Row, corners_in
from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.errors import InputError
from gric_ray.reporting.boxes import zoomed
from gric_ray.results.boxes.decision_table import ACCEPT
from gric_ray.results.boxes.decisions import BOX_CHOICES, BoxDecision
from gric_ray.results.boxes.suspects import accepted, box_classes, decision_on
from gric_ray.results.layout import AUDIT
from gric_ray.reviewing.box_review import BoxReview, SuspectFilter
from gric_ray.reviewing.session import ReviewSession

_PAGE, _FULL_SIDE, _CARD_SOURCE_SIDE = 60, 2048, 768
_MAX_LABEL_LENGTH = 200
_DRAWN_KEY = re.compile(rf"{PROPOSED}[0-9a-z-]{{1,40}}")


class BoxRoutes:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    def overview(self) -> Row:
        """Describe the folder: its sets, classes and faults, and how far the review has come."""
        result = self._session.result()
        review = result.boxes
        classes = list(dict.fromkeys(name for one in review.results.values() for name in box_classes(one)))
        flagged = sum(record.audited - record.clean for record in result.folder.manifest.audits.values())
        about = {"name": result.folder.root.rpartition("/")[2], "version": self._session.version, "notes": result.notes}
        choices = {"sets": list(review.results), "classes": classes, "faults": list(FAULTS.items())}
        return about | choices | {"flagged_images": flagged, "progress": review.progress()}

    def suspects(self) -> Row:
        """Return a page of the suspects that the filters show, from the rank `start` on."""
        wanted = SuspectFilter(**{field.name: request.args.get(field.name, "") for field in fields(SuspectFilter)})
        return self._review().suspects(wanted, max(request.args.get("start", 0, int), 0), _PAGE)

    def image(self) -> Row:
        return {"boxes": self._review().boxes_of(request.args["set"], request.args["id"])}

    def picture(self) -> Response:
        """Return a JPEG of an image; or with a box's `key`, a small one that is zoomed to that box."""
        name, id_, key = request.args["set"], request.args["id"], request.args.get("key")
        row = next((row for row in self._review().rows_of(name, id_) if row["box_key"] == key), None)
        jpeg = self._session.result().thumbnails.picture(AUDIT, name, id_, _CARD_SOURCE_SIDE if row else _FULL_SIDE)
        if jpeg is None:
            abort(404, "The image's file is gone or has changed.")
        jpeg = zoomed(Image.open(io.BytesIO(jpeg)), row) if row else jpeg
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    def decisions(self) -> Row:
        """Store one image's decision: its `set`, `id`, a box's `key`, `decision`, and perhaps `label` and `corners`.

        The answer has the decision that this one replaces, which undoes it when it is sent back.
        """
        review, body = self._review(), request.get_json()
        if not (isinstance(body, dict) and all(isinstance(body.get(key), str) for key in ("set", "id", "key"))):
            raise InputError("Send a box's set, id and key, with a decision.")
        name, id_ = body["set"], body["id"]
        rows, standing = review.rows_of(name, id_), review.decisions_on(name, id_)
        row = next((row for row in rows if row["box_key"] == body["key"]), None)
        before = decision_on(row, standing) if row else standing.get(body["key"])
        new = _decision(body, row, [row["box_key"] for row in rows if row["box"]])
        # A decision from before the audit was repeated may have another key.
        review.store(review.results[name], [(id_, new._replace(box_key=before.box_key) if before else new)])
        undo = {key: getattr(before, key, None) for key in ("decision", "label", "corners")}
        return {"before": undo, "boxes": review.boxes_of(name, id_), "progress": review.progress()}

    def _review(self) -> BoxReview:
        if request.args.get("version") not in (None, self._session.version):
            abort(409, "A job has changed this folder since the page was opened. Reload the page.")
        return self._session.result().boxes


def _decision(body: Row, row: Row | None, among: list[str]) -> BoxDecision:
    """Check a posted decision. `row` is the box's findings, which a box that the reviewer drew does not have."""
    key, said, label, corners = (
        body["key"],
        body.get("decision"),
        _label(body.get("label")),
        _corners(body.get("corners")),
    )
    if row is None and not _DRAWN_KEY.fullmatch(key):
        raise InputError(f"{body['id']} has no such box.")
    is_given = bool(row and row["box"])
    if said == ACCEPT and row:
        return accepted(row, among)
    if said is not None and (said not in BOX_CHOICES or (said != REMOVE and (said == ADD) == is_given)):
        raise InputError("A given box is kept, changed or removed, and a new one is added or removed.")
    if (said == ADD and not (label and corners)) or (said == CHANGE and not (label or corners)):
        raise InputError("A new box needs a label and corners, and a change needs one of them.")
    if said in (ADD, CHANGE):
        return BoxDecision(key, said, label, corners, among)
    return BoxDecision(key, said, corners=corners_in(row) if row and not is_given else None)


def _label(given: Any) -> str | None:
    if given is None:
        return None
    if not (isinstance(given, str) and 0 < len(given.strip()) <= _MAX_LABEL_LENGTH and given.strip().isprintable()):
        raise InputError(f"A class's name is one line of 1 to {_MAX_LABEL_LENGTH} characters.")
    return given.strip()


def _corners(given: Any) -> Corners | None:
    if given is None:
        return None
    is_four = isinstance(given, list) and len(given) == 4 and all(isinstance(one, int | float) for one in given)
    if not (is_four and (visible := LabelledBox(None, tuple(given)).visible)):
        raise InputError("A box is its left, top, right and bottom, as shares of the image, and must lie in it.")
    return visible
