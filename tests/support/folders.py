"""Runs many small jobs quickly, and looks at a result folder as a user would."""

import contextlib
import csv
import os
import threading
import types
from pathlib import Path
from unittest import mock

import pyarrow as pa

import gric_ray
from gric_ray.reviewing.routes import application
from gric_ray.reviewing.session import ReviewSession


@contextlib.contextmanager
def quick_jobs():
    """Encode in this process, and draw no charts. The listing, decoding, model and storage are the real ones."""
    from gric_ray.engine.encode import attempts, chunks, plan, sink, source
    from gric_ray.engine.encode.actor import EncodingActor
    from gric_ray.reporting import plots

    def run_pass(work, known, encoding, tolerated, lease):
        pool, totals = encoding.pool(), attempts.Totals()
        actor = EncodingActor(encoding.starter(pool, known), encoding.decoder, None)
        rows = source.chunks_of(work, source.Chunking(64, 64, 1), encoding.settings.max_bytes)
        writer = sink.ShardSink({task.target.name: task.target.store for task in work}, tolerated, lease, tracker, 1)
        for row in rows:
            writer.write([chunks.encode_chunk(tracker, row, actor)], None)
        return types.SimpleNamespace(totals=totals, summary=lambda images: {})

    with contextlib.ExitStack() as stack:
        tracker = stack.enter_context(attempts.running_tracker())
        stack.enter_context(mock.patch.object(plan, "run_pass", run_pass))
        stack.enter_context(mock.patch.object(attempts.worker_warnings, "start_capture"))
        for chart in ("histogram", "roc", "spectrum", "trend"):
            stack.enter_context(mock.patch.object(plots, chart, return_value="data:,"))
        yield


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
