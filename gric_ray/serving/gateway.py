"""Answers the service's routes: POST /score, GET /status and GET /metrics."""

import asyncio
import re
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gric_ray.engine.serve.encoders import Encoders
from gric_ray.engine.serve.messages import Answer, failed_answer
from gric_ray.errors import BadImageError, GricRayError
from gric_ray.results.traffic.journal import Entry
from gric_ray.serving.access import require_access
from gric_ray.serving.detector_watch import DetectorWatch, ServedDetector
from gric_ray.serving.metrics import Metrics
from gric_ray.serving.notices import Notices
from gric_ray.serving.options import ServiceOptions
from gric_ray.serving.recorder import Recorder
from gric_ray.serving.uploads import Upload, read_uploads

ANSWER_SECONDS = 240

_METHODS = {"/score": "POST", "/status": "GET", "/metrics": "GET"}


class Gateway:
    """Admits requests, has the replicas score their images, and counts and logs each answer. It runs on one loop."""

    def __init__(self, options: ServiceOptions, encoders: Encoders) -> None:
        self._options, self._encoders = options, encoders
        self._notices, self._metrics = Notices(), Metrics()
        self._watch = DetectorWatch(options, encoders, self._notices)
        self._recorder: Recorder | None = None
        self._queued = 0  # images that were admitted and not yet answered; a body that is being read counts as one
        self._closed: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._watch.start()
        self._watching = asyncio.create_task(self._watch.run())
        if out := self._options.out:
            self._recorder = Recorder(out, self._notices)

    async def close(self) -> None:
        """Refuse new images, answer those that were admitted, and finish the log. It may be called again."""
        self._closed = self._closed or asyncio.create_task(self._close())
        await asyncio.shield(self._closed)

    def take_notes(self) -> list[str]:
        return self._notices.take_notes()

    async def answer(self, request: Request) -> Response:
        started, path = time.monotonic(), request.scope["path"]
        try:
            require_access(request, self._options.token_hash)
            response = await self._route(request, path)
        except HTTPException as refusal:
            response = JSONResponse({"error": refusal.detail}, refusal.status_code, refusal.headers)
        if path == "/score":
            self._metrics.count_request(response.status_code, time.monotonic() - started)
        return response

    async def _route(self, request: Request, path: str) -> Response:
        if path not in _METHODS:
            raise HTTPException(404, "the routes are " + ", ".join(f"{verb} {at}" for at, verb in _METHODS.items()))
        if request.method != _METHODS[path]:
            raise HTTPException(405, f"{path} takes {_METHODS[path]}", {"Allow": _METHODS[path]})
        if path == "/score":
            return JSONResponse(await self._score(request))
        if path == "/status":
            return JSONResponse(self._status())
        return Response(self._metrics.exposition(self._status()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _status(self) -> dict[str, Any]:
        detector, problems = self._watch.current, list(self._notices.problems.values())
        named = {"detector": detector.name, "false_alarm_rate": detector.false_alarm_rate}
        return named | detector.monitor.status() | {"queued": self._queued, "problems": problems}

    async def _score(self, request: Request) -> list[dict[str, Any]]:
        self._require_room(self._queued)
        self._queued += (counted := 1)
        try:
            uploads = await read_uploads(request, self._options.max_body_bytes)
            if len(uploads) > 1:  # other forms may have filled the queue while this one was read
                self._require_room(self._queued - counted)
                self._queued, counted = self._queued + len(uploads) - counted, len(uploads)
            detector = self._watch.current
            answers = await self._answers(detector, uploads)
            # Nothing is awaited from here on, so a request is either answered and logged, or neither.
            return [self._record(detector, *pair) for pair in zip(uploads, answers, strict=True)]
        finally:
            self._queued -= counted

    def _require_room(self, queued: int) -> None:
        if self._closed:
            raise _unavailable("the service is stopping")
        if self._recorder and self._recorder.is_full:
            raise _unavailable("the log cannot be written; see /status")
        if queued >= self._options.max_queue:
            raise _unavailable(f"overloaded: {queued} images are waiting (--max-queue {self._options.max_queue})")

    async def _answers(self, detector: ServedDetector, uploads: list[Upload]) -> list[Answer]:
        tasks = [asyncio.create_task(self._answer(detector, upload.data)) for upload in uploads]
        try:
            return await asyncio.wait_for(asyncio.gather(*tasks), ANSWER_SECONDS)
        except TimeoutError:
            raise _unavailable(f"no encoder answered within {ANSWER_SECONDS} s") from None
        except GricRayError as error:
            raise _unavailable(f"an encoder failed: {error}") from None
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, detector: ServedDetector, data: bytes) -> Answer:
        try:
            return await self._encoders.score(detector.shared, data)
        except BadImageError as error:
            return failed_answer(detector.prepared, str(error))

    def _record(self, detector: ServedDetector, upload: Upload, answer: Answer) -> dict[str, Any]:
        """Count and log one answer, and return its row."""
        now, test = datetime.now(UTC), detector.monitor.test
        id_, was_abnormal = _new_id(now, upload.name), test.is_abnormal
        detector.monitor.add(answer.row)
        if test.is_abnormal != was_abnormal:
            self._notices.note(f"{now:%F %T} UTC: the latest images are {'normal' if was_abnormal else 'ABNORMAL'}.")
        self._metrics.count_image(answer.row)
        if self._recorder:
            self._recorder.add(detector, Entry(id_, now, upload.name, answer.thumbnail, answer.row, answer.embedding))
        return {"id": id_, "name": upload.name} | answer.row | {"detector": detector.name}

    async def _close(self) -> None:
        self._watching.cancel()
        while self._queued:
            await asyncio.sleep(0.05)
        if self._recorder:
            await self._recorder.close()


def _new_id(now: datetime, name: str | None) -> str:
    """Make a unique id that a reviewer can recognise. Lists of paths show it, so it has no slash, space or quote."""
    return f"{now:%H%M%S}-{secrets.token_hex(6)}" + ("-" + re.sub(r"[^\w.-]", "_", name)[-60:] if name else "")


def _unavailable(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})
