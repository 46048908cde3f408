"""The server's routes. Each takes a filter in its query, and answers in JSON."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from gric_ray.auditing.findings import KINDS
from gric_ray.detection.verdicts.changes import describe
from gric_ray.errors import GricRayError, InputError, first_line
from gric_ray.results.decisions import CHOICES, KEEP, RELABEL
from gric_ray.results.layout import AUDIT, ID
from gric_ray.reviewing.access import guard
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import PAGE_ROWS, Row
from gric_ray.reviewing.session import BusyError, OpenResult, ReviewSession
from gric_ray.reviewing.thumbnails import TRUSTED_PART

MAX_AT_ONCE, RECENT = 50_000, 20
_NEIGHBOURS = 8
_SIDES = {"small": 320, "large": 1280}


def application(session: ReviewSession, token: str) -> Flask:
    app, routes = Flask(__name__, static_folder="page", static_url_path="/page"), _Routes(session)
    app.config["MAX_CONTENT_LENGTH"] = 32 << 20
    guard(app, token)
    app.add_url_rule("/", "page", lambda: app.send_static_file("index.html"))
    app.add_url_rule("/picture", view_func=routes.picture)
    for route in (
        routes.folder,
        routes.choices,
        routes.images,
        routes.progress,
        routes.beside,
        routes.keys,
        routes.threshold,
        routes.decided,
    ):
        app.add_url_rule(f"/api/{route.__name__}", view_func=route)
    app.add_url_rule("/api/decisions", view_func=routes.decide, methods=["POST"])
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    for kind, status in {BusyError: 503, InputError: 400, GricRayError: 500, OSError: 500, duckdb.Error: 500}.items():
        app.register_error_handler(kind, lambda error, status=status: ({"error": first_line(error)}, status))
    return app


class _Routes:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    def folder(self) -> Row:
        """Describe the folder: its sets, its kinds of finding, what is out of date, and how files have changed."""
        result = self._session.result()
        parts = [
            {
                "part": part,
                "sets": list(sets),
                "usual": result.queries.sets_of(part),
                "kinds": [
                    (key, kind.title)
                    for key, kind in KINDS.items()
                    if part == AUDIT and any(record.findings[key] for record in result.folder.manifest.audits.values())
                ],
            }
            for part, sets in result.queries.parts.items()
        ]
        # An audit comes first where the only scores are those of the fit.
        parts.sort(key=lambda entry: ID in entry["usual"] and entry["part"] != AUDIT)
        root, has_text, manifest = result.folder.root, result.search.has_text, result.folder.manifest
        return {
            "name": os.path.basename(root),
            "folder": root,
            "parts": parts,
            "has_text": has_text,
            "notes": result.notes,
            "changes": [
                {"set": name, "text": describe(record.verdict.changes), "is_latest": name in manifest.run.latest}
                for name, record in manifest.scored.items()
                if record.verdict and record.verdict.changes
            ],
        }

    def choices(self) -> Row:
        """Return the values that each filter can take."""
        asked, result, decided = self._request()
        queries = result.queries
        whole = Filter(asked.part, asked.set)
        own = queries.own_columns(asked.part, asked.set)
        found = {column: queries.choices(whole, decided, column) for column in ("label", "stray_group", *own)}
        suggested = queries.choices(whole, decided, "suggested_label" if asked.part == AUDIT else "predicted_label")
        every = sorted({*found["label"], *suggested, *pc.unique(decided["label"].drop_null()).to_pylist()})
        return {
            "labels": found["label"],
            "new_labels": every,
            "groups": found["stray_group"],
            "columns": [(c, found[c]) for c in own],
        }

    def images(self) -> Row:
        """Return a page of images, and where the next starts. A similarity search comes in one page."""
        (asked, result, decided), args = self._request(), request.args
        if args.get("text") or args.get("like"):
            search, text = result.search, args.get("text")
            vector = search.of_text(text) if text else search.vector(asked.part, args["like_set"], args["like"])
            rows = result.queries.among(asked, decided, search.nearest(asked.part, asked.set, vector))
            return {"images": self._served(asked, rows), "next": None}
        after = (args.get("rank", 0.0, float), args["tie"]) if "tie" in args else None
        rows = result.queries.page(asked, decided, after)
        following = {"rank": repr(rows[-1]["rank"]), "tie": rows[-1]["tie"]} if len(rows) == PAGE_ROWS else None
        return {"images": self._served(asked, rows), "next": following}

    def progress(self) -> Row:
        """Count the flagged and the decided images, and how many of the latest flags were right."""
        asked, result, decided = self._request()
        queries = result.queries
        whole = replace(asked, decision="", kind=asked.kind if asked.kind in KINDS else "flagged")
        flags = [row["decision"] != KEEP for row in queries.progress(whole, decided) if row["flagged"]]
        return {
            "images": queries.counts(asked, decided)["images"],
            "flagged": queries.counts(whole, decided)["flagged"],
            "decided": len(flags),
            "recent": len(flags[-RECENT:]),
            "right": sum(flags[-RECENT:]),
        }

    def beside(self) -> Row:
        """Return an image's copies; or else its nearest trusted images, or in an audit its nearest clean ones."""
        asked, result, decided = self._request()
        key, whole = (asked.set, request.args["id"]), Filter(asked.part)
        rows = result.queries.among(Filter(asked.part, asked.set), decided, [key])
        if not rows:
            abort(404, "This folder has no such image.")
        if group := rows[0].get("duplicate_group"):
            copies = result.queries.page(replace(whole, kind="duplicate", group=group), decided, None)
            others = [row for row in copies if (row["set"], row["id"]) != key]
            return {"title": "Its copies", "part": asked.part, "images": self._served(whole, others)}
        vector = result.search.vector(asked.part, *key)
        if asked.part != AUDIT:
            with contextlib.suppress(GricRayError):  # the trusted images are not at hand
                ids = [i for i in result.search.nearest_trusted(vector, _NEIGHBOURS + 1) if (ID, i) != key]
                trusted = result.thumbnails.expect_trusted(ids[:_NEIGHBOURS])
                return {"title": "Nearest trusted images", "part": TRUSTED_PART, "images": trusted}
        near = [other for other in result.search.nearest(asked.part, "", vector, 10 * _NEIGHBOURS) if other != key]
        clean = result.queries.among(replace(whole, kind="clean"), decided, near)[:_NEIGHBOURS]
        return {
            "title": "Nearest images that are not flagged",
            "part": asked.part,
            "images": self._served(whole, clean),
        }

    def keys(self) -> Row:
        """Return every image that the filter lets through, to decide on at once."""
        asked, result, decided = self._request()
        rows = result.queries.keys(asked, decided, MAX_AT_ONCE + 1, request.args.get("least", None, float))
        if len(rows) > MAX_AT_ONCE:
            raise InputError(f"That is more than {MAX_AT_ONCE:,} images; narrow the filter.")
        return {"images": rows}

    def threshold(self) -> Row:
        """Return the stops of the threshold slider; or with `least`, the images on each side of that score."""
        asked, result, decided = self._request()
        queries = result.queries
        kind = "stray" if asked.part == AUDIT and asked.kind not in KINDS else asked.kind
        asked = replace(asked, kind=kind, ignores_flag=True)
        if (score := request.args.get("least", None, float)) is None:
            return queries.stops(asked, decided)
        found = queries.around(asked, decided, score)
        return found | {side: self._served(asked, found[side]) for side in ("above", "below")}

    def picture(self) -> Response:
        args = request.args
        side = _SIDES.get(args.get("size", ""), _SIDES["small"])
        jpeg = self._session.result().thumbnails.picture(args["part"], args["set"], args["id"], side)
        if jpeg is None:
            abort(404, "There is no picture of this image.")
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=300"})

    def decided(self) -> Row:
        """List the decided images of the `part` that is asked for, or else of all."""
        result, part = self._session.result(), request.args.get("part")
        rows = (row for one in ([part] if part else result.folder.results) for row in result.decided(one).to_pylist())
        return {"images": list({(row["set"], row["id"]): row for row in rows}.values())}

    def decide(self) -> Row:
        """Store a list of set, id, decision and label. Returns the decisions before, which is how to undo it."""
        part, rows, result = request.args.get("part", ""), _checked(request.get_json()), self._session.result()
        decided = result.decided(part)
        for name in {row["set"] for row in rows}:
            keys = [(name, row["id"]) for row in rows if row["set"] == name]
            if len(result.queries.among(Filter.of({"part": part, "set": name or "?"}), decided, keys)) < len(keys):
                raise InputError(f"The set {name} has no such image.")
        before = _with_decisions([{"set": row["set"], "id": row["id"]} for row in rows], decided)
        result.decide(part, rows)
        return {"before": [{key.removeprefix("new_"): value for key, value in row.items()} for row in before]}

    def _request(self) -> tuple[Filter, OpenResult, pa.Table]:
        """Return the request's filter, the result, and the decided images of the part that it asks about."""
        asked, result = Filter.of(request.args), self._session.result()
        return asked, result, result.decided(asked.part)

    def _served(self, asked: Filter, rows: list[Row]) -> list[Row]:
        result = self._session.result()
        result.thumbnails.expect(asked.part, rows)
        return _with_decisions(rows, result.decided(asked.part))


def _with_decisions(rows: list[Row], decided: pa.Table) -> list[Row]:
    some = decided.filter(pc.is_in(decided["id"], pa.array([row["id"] for row in rows], pa.string())))
    said = {(d["set"], d["id"]): d for d in some.select(["set", "id", "decision", "label"]).to_pylist()}
    found = (said.get((row["set"], row["id"]), {}) for row in rows)
    return [
        row | {"decision": d.get("decision"), "new_label": d.get("label")} for row, d in zip(rows, found, strict=True)
    ]


def _checked(body: Any) -> list[Row]:
    if not isinstance(body, list) or not 0 < len(body) <= MAX_AT_ONCE:
        raise InputError(f"Send from 1 to {MAX_AT_ONCE:,} decisions at once.")
    rows = {}
    for row in body:
        if not (isinstance(row, dict) and all(_is_text(row.get(key)) for key in ("set", "id"))):
            raise InputError("A decision needs a set and an id.")
        decision, label = row.get("decision", ""), row.get("label", "")
        if decision not in (*CHOICES, None) or (decision == RELABEL and not _is_text(label)):
            raise InputError("A decision is keep, remove, or relabel with a label.")
        rows[row["set"], row["id"]] = {"decision": decision, "label": label.strip() if decision == RELABEL else None}
    return [{"set": name, "id": id_} | said for (name, id_), said in rows.items()]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.encode(errors="replace").decode() == value
