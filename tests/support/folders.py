"""Runs many small jobs quickly, and looks at a result folder as a user would."""

import contextlib
import csv
import os
import threading
import time
import types
from pathlib import Path
from unittest import mock

import pyarrow as pa
import ray

import gric_ray
from gric_ray.reviewing.routes import application
from gric_ray.reviewing.session import ReviewSession


class LocalActor:
    """Gives an object of this process the interface of a Ray actor."""

    def __init__(self, instance):
        self._instance = instance

    def __getattr__(self, name):
        method = getattr(self._instance, name)
        return types.SimpleNamespace(remote=lambda *arguments: ray.put(method(*arguments)))


@contextlib.contextmanager
def encoding_in_process():
    """Encode images and texts in this process, since each new worker takes seconds to import its libraries.

    The listing, decoding, model and storage are the real ones. tests/engine covers the Ray Data plan.
    """
    from gric_ray.engine.encode import attempts, chunks, model, plan, sink, source
    from gric_ray.engine.encode.actor import EncodingActor
    from gric_ray.engine.stages import altered_copies

    def sent(work):
        return ray.get(ray.put(work))  # it must survive the way to a worker

    def run_pass(work, listed_images, encoding, max_failures, lease):
        pool, tracker, started = encoding.pool(), attempts.AttemptTracker(), time.time()
        handle, stores = LocalActor(tracker), {task.target.name: task.target.store for task in work}
        start = sent(encoding.starter(pool, listed_images))
        actor, writer = (
            EncodingActor(start, encoding.decoder, None),
            sink.ShardSink(stores, max_failures, lease, handle, 1),
        )
        for row in source.chunks_of(work, source.Chunking(64, 64, 1), encoding.settings.max_bytes):
            writer.write([chunks.encode_chunk(handle, row, actor)], None)
        return plan.EncodingPass(tracker.totals(), pool, started, encoding.device)

    with (
        mock.patch.object(plan, "run_pass", run_pass),
        mock.patch.object(model, "run_on_worker", lambda work, **_: sent(work)()),
        mock.patch.object(altered_copies, "run_on_worker", lambda work, **_: sent(work)()),
    ):
        yield


def without_charts():
    from gric_ray.reporting import plots

    return mock.patch.multiple(
        plots, **dict.fromkeys(("histogram", "roc", "spectrum", "trend"), lambda *_, **__: "data:,")
    )


class Killed(BaseException):
    """Stands for the end of the process."""


@contextlib.contextmanager
def killed_after(writes, folder):
    """End the block when it is about to put one more file than `writes` into `folder`."""
    left, replace = [writes], os.replace

    def counting(source, target):
        if threading.current_thread() is threading.main_thread() and str(target).startswith(f"{folder}/"):
            left[0] -= 1
            if left[0] < 0:
                raise Killed
        replace(source, target)

    with mock.patch.object(os, "replace", counting), contextlib.suppress(Killed):
        yield


class Reviewer:
    """Calls the review's routes, as its page does."""

    def __init__(self, folder):
        self._client = application(ReviewSession(str(folder)), "token").test_client()

    def get(self, route, **query):
        answer = self._client.get(f"/api/{route}", query_string=query | {"token": "token"})
        assert answer.status_code == 200, answer.json
        return answer.json

    def decide(self, part, name, decisions):
        """`decisions` is by id: keep, remove, None, or else a new label."""
        rows = [
            {"set": name, "id": id_, "decision": said if said in ("keep", "remove", None) else "relabel", "label": said}
            for id_, said in decisions.items()
        ]
        answer = self._client.post("/api/decisions", query_string={"part": part, "token": "token"}, json=rows)
        assert answer.status_code == 200, answer.json

    def decided(self, part, name):
        rows = self.get("decided", part=part)["images"]
        return {row["id"]: row["label"] or row["decision"] for row in rows if row["set"] == name}

    def picture(self, part, name, id_):
        answer = self._client.get("/picture", query_string={"part": part, "set": name, "id": id_, "token": "token"})
        return answer.data if answer.status_code == 200 else None


def contents(folder):
    """{relative path: bytes} of every file under a folder."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def ids(table: pa.Table):
    return set(table["id"].to_pylist())


def kept(folder, name=None, **options):
    return ids(gric_ray.export(folder, sets=name and [name], kept=True, **options))


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
