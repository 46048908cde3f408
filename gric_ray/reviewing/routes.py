"""Builds the server's application from its routes. Most are in `browsing.py` and `box_routes.py`."""

import duckdb
from flask import Flask, request
from werkzeug.exceptions import HTTPException

from gric_ray.errors import GricRayError, InputError, first_line
from gric_ray.reviewing.access import guard
from gric_ray.reviewing.box_routes import BoxRoutes
from gric_ray.reviewing.browsing import BrowsingRoutes
from gric_ray.reviewing.queries import Row
from gric_ray.reviewing.saving import Image, described, parse_decisions
from gric_ray.reviewing.session import BusyError, ReviewSession
from gric_ray.reviewing.steps import Step, Steps

_READING = ("folder", "days", "choices", "label", "progress", "unseen", "beside", "keys", "threshold", "decided")


def application(session: ReviewSession, token: str) -> Flask:
    app = Flask(__name__, static_folder="page", static_url_path="/page")
    browsing, deciding = BrowsingRoutes(session), _DecidingRoutes(session)
    app.config["MAX_CONTENT_LENGTH"] = 64 << 20
    guard(app, token)
    app.add_url_rule("/", "page", lambda: app.send_static_file("boxes.html" if session.has_boxes else "index.html"))
    app.add_url_rule("/images", "images_page", lambda: app.send_static_file("index.html"))
    boxes = BoxRoutes(session)
    app.add_url_rule("/boxes/picture", "box_picture", boxes.picture)
    for route in (boxes.overview, boxes.suspects, boxes.image):
        app.add_url_rule(f"/api/boxes/{route.__name__}", f"box_{route.__name__}", route)
    app.add_url_rule("/api/boxes/decisions", "box_decisions", boxes.decisions, methods=["POST"])
    app.add_url_rule("/picture", view_func=browsing.picture)
    app.add_url_rule("/api/images", view_func=browsing.images, methods=["GET", "POST"])
    for name in _READING:
        app.add_url_rule(f"/api/{name}", view_func=getattr(browsing, name))
    for route in (browsing.rows, deciding.decisions, deciding.steps, deciding.state):
        app.add_url_rule(f"/api/{route.__name__}", view_func=route, methods=["POST"])
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    for kind, status in {BusyError: 503, InputError: 400, GricRayError: 500, OSError: 500, duckdb.Error: 500}.items():
        app.register_error_handler(kind, lambda error, status=status: ({"error": first_line(error)}, status))
    return app


class _DecidingRoutes:
    def __init__(self, session: ReviewSession) -> None:
        self._session, self._steps = session, Steps(session)

    def decisions(self) -> Row:
        """Store a list of set, id, decision and label, exactly as given. Returns the decisions that they replace."""
        shared = {key: request.args.get(key, "") for key in ("part", "date")}
        before = self._steps.decide(parse_decisions(request.get_json(), **shared))
        return {"before": [{"set": image.set, "id": image.id} | old._asdict() for image, old in before.items()]}

    def steps(self) -> Row:
        """Carry out a list of the steps of one `tab`, and say what each did."""
        tab, body = request.args["tab"], request.get_json()
        if not (isinstance(body, list) and body):
            raise InputError("Send a list of steps.")
        return {"steps": self._steps.carry_out(tab, list(map(Step.of, body))), "can_undo": self._steps.can_undo(tab)}

    def state(self) -> Row:
        """Tell a `tab` what others may have changed: the posted images' decisions, and the folder's version."""
        if not isinstance(body := request.get_json(), list):
            raise InputError("Send a list of images.")
        version, images = self._session.version, []
        if request.args.get("version") == version:  # otherwise those images may be gone
            images = described(self._session, map(Image.of, body))
        return {"version": version, "images": images, "can_undo": self._steps.can_undo(request.args["tab"])}
