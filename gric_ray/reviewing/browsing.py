"""The routes that read. Each takes a filter in its query, and answers in JSON.

With `date`, or with `version`, a request is about that day or version of its `set`, even if history/ holds it by now.
"""

import functools
import os
from dataclasses import replace

import pyarrow as pa
from flask import Response, abort, request

from gric_ray.auditing.findings import KINDS
from gric_ray.detection.verdicts.changes import describe
from gric_ray.errors import InputError
from gric_ray.results.decisions import KEEP
from gric_ray.results.layout import AUDIT, ID, SCORES
from gric_ray.reviewing import paging
from gric_ray.reviewing.days import describe_days
from gric_ray.reviewing.filters import Filter, Key
from gric_ray.reviewing.labels import known_labels, match_label
from gric_ray.reviewing.neighbours import sections_beside
from gric_ray.reviewing.open_result import OpenResult
from gric_ray.reviewing.queries import Row
from gric_ray.reviewing.saving import MAX_AT_ONCE
from gric_ray.reviewing.session import ReviewSession
from gric_ray.reviewing.threshold import around_threshold, slider_stops
from gric_ray.reviewing.thumbnails import TRUSTED_PART

RECENT = 20
_SIDES = {"small": 320, "large": 1280}
_OFFERED_LABELS = 1000
_PATIENCE = 2.0  # seconds that the page waits for the learned order to be prepared


class BrowsingRoutes:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    def folder(self) -> Row:
        """Describe the folder: its sets, its kinds of finding, what is out of date, and how files have changed."""
        version, result = self._session.version, self._session.result()
        parts = [
            {
                "part": part,
                "sets": list(sets),
                "dates": [record.date for record in sets.values()],
                "usual": result.queries.sets_of(part),
                "kinds": [
                    (key, kind.title)
                    for key, kind in KINDS.items()
                    if part == AUDIT
                    and any(audit.findings.get(key) for audit in result.folder.manifest.audits.values())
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
            "version": version,
            "parts": parts,
            "has_text": has_text,
            "notes": result.notes,
            "changes": [
                {"set": name, "text": describe(record.verdict.changes), "is_latest": name in manifest.run.latest}
                for name, record in manifest.scored.items()
                if record.verdict and record.verdict.changes
            ],
        }

    def days(self) -> Row:
        folder = self._session.result().folder
        return describe_days(folder, self._session.history() if folder.manifest.days else [])

    def choices(self) -> Row:
        """Return the values that each filter can take."""
        asked, result, _ = self._request()
        own = result.queries.own_columns(asked.part, asked.set)
        found = {column: result.queries.choices(asked.whole, column) for column in ("label", "stray_group", *own)}
        return {
            "labels": found["label"],
            "new_labels": known_labels(result, asked.part, _OFFERED_LABELS),
            "groups": found["stray_group"],
            "columns": [(c, found[c]) for c in own],
        }

    def label(self) -> Row:
        """Match a `typed` label to the classes that there are."""
        asked, result, _ = self._request()
        typed = request.args["typed"].strip()
        return match_label(typed, known_labels(result, asked.part)) | {"typed": typed}

    def images(self) -> Row:
        """Return a page of images, with `next`: what to add to the query for the following page.

        A page that posts the images it has already gets the next best of all others instead. That stays right while
        decisions change the order. Without it, a similarity search comes in one long page.
        """
        (asked, result, decided), args, is_posted = self._request(), request.args, request.method == "POST"
        asked = replace(asked, without=_posted_keys()) if is_posted else asked
        if args.get("order", "") not in ("", "score", "learned"):
            raise InputError(f"The order is score or learned, not {args['order']!r}.")
        if text := args.get("text"):
            page = paging.like_text(result, asked, decided, text, is_paged=is_posted)
        elif args.get("like"):
            holder = self._session.holding(asked.part, args["like_set"], args.get("like_date", args.get("date")))
            vector = holder.search.vector(asked.part, args["like_set"], args["like"])
            page = paging.like_vector(result, asked, decided, vector, is_paged=is_posted)
        else:
            after = (args.get("rank", 0.0, float), args["tie"]) if "tie" in args else None
            with_copies = replace(asked, adds_copies=asked.by_group and is_posted)
            fixed = functools.partial(paging.by_score, result, with_copies, decided, after)
            offset, patience = max(args.get("offset", 0, int), 0), _PATIENCE if is_posted else None
            is_learned = args.get("order") == "learned" and not after
            page = paging.learned(result, asked, decided, offset, fixed, patience) if is_learned else fixed()
        return page._asdict() | {"images": result.served(asked.part, page.images)}

    def rows(self) -> Row:
        """Return the posted images in the same order, so that a page can show again what it showed before."""
        asked, result, _ = self._request()
        rows = result.queries.among(asked, _posted_keys())
        return {"images": result.served(asked.part, rows)}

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

    def unseen(self) -> Row:
        """Estimate how many strays the sets' undecided images hold. It is null until there are enough decisions."""
        asked, result, decided = self._request()
        order = result.learned_order(asked.part, asked.set)
        return {"unseen": None if order.wait_until_ready(_PATIENCE) else order.unseen(decided)}

    def beside(self) -> Row:
        """Return an image's copies and its nearest neighbours as `sections`, and the first of these by itself."""
        asked, result, _ = self._request()
        rows = result.queries.among(asked, [(asked.set, request.args["id"])])
        if not rows:
            abort(404, "This folder has no such image.")
        sections = sections_beside(result, asked.part, rows[0])
        return sections[0] | {"sections": sections}

    def keys(self) -> Row:
        """Return every image that the filter lets through, to decide on at once."""
        asked, result, decided = self._request()
        rows = result.queries.keys(asked, decided, MAX_AT_ONCE + 1)
        if len(rows) > MAX_AT_ONCE:
            raise InputError(f"That is more than {MAX_AT_ONCE:,} images; narrow the filter.")
        return {"images": result.described(asked.part, rows)}

    def threshold(self) -> Row:
        """Return the stops of the threshold slider; or with `least`, the images on each side of that score."""
        asked, result, decided = self._request()
        if asked.least is None:
            return slider_stops(result.queries, asked, decided)
        found = around_threshold(result.queries, asked, decided)
        return found | {side: result.served(asked.part, found[side]) for side in ("above", "below")}

    def picture(self) -> Response:
        """Return a JPEG. A trusted image's date and version are those of the scored set that it is shown `beside`."""
        args = request.args
        part = SCORES if args["part"] == TRUSTED_PART else args["part"]
        result = self._session.holding(part, args.get("beside", args["set"]), args.get("date"), args.get("version"))
        side = _SIDES.get(args.get("size", ""), _SIDES["small"])
        if (jpeg := result.thumbnails.picture(args["part"], args["set"], args["id"], side)) is None:
            abort(404, "There is no picture of this image.")
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=300"})

    def decided(self) -> Row:
        """List the decided images of the `part` that is asked for, or else of all."""
        part = request.args.get("part")
        result = self._result(part or SCORES)
        rows = (row for one in ([part] if part else result.folder.results) for row in result.decided(one).to_pylist())
        return {"images": list({(row["set"], row["id"]): row for row in rows}.values())}

    def _result(self, part: str) -> OpenResult:
        args = request.args
        return self._session.holding(part, args.get("set", ""), args.get("date"), args.get("version"))

    def _request(self) -> tuple[Filter, OpenResult, pa.Table]:
        """Return the request's filter, the result, and the decided images of the part that it asks about."""
        asked = Filter.of(request.args)
        result = self._result(asked.part)
        return asked, result, result.decided(asked.part)


def _posted_keys() -> tuple[Key, ...]:
    match request.get_json():
        case list(keys) if all(isinstance(key, list) and list(map(type, key)) == [str, str] for key in keys):
            return tuple((name, id_) for name, id_ in keys)
    raise InputError("Send a list of images, each as its set and its id.")
