"""Starts `gric-ray serve`, calls it, and reads its log."""

import contextlib
import os
import re
import signal
import threading

import psutil
import requests

from gric_ray.io import tables
from gric_ray.results.folder import ResultFolder
from tests.support import processes


class Client:
    """Calls a service, with a connection for each thread."""

    def __init__(self, url, token=None):
        self.url, self._local = url, threading.local()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def request(self, method, route, headers=(), **options):
        if not hasattr(self._local, "session"):
            self._local.session = requests.Session()
            self._local.session.trust_env = False
        headers = self._headers | dict(headers)
        return self._local.session.request(method, self.url + route, headers=headers, timeout=280, **options)

    def post(self, data=None, **options):
        return self.request("POST", "/score", data=data, **options)

    def status(self):
        return self.request("GET", "/status").json()


@contextlib.contextmanager
def serving(folder, *flags, token=None, **options):
    """Yield the command's process, and a client once it answers."""
    command = [*processes.GRIC_RAY, "serve", folder, "--port", "0", *flags]
    with processes.started(command, process_group=0, **options) as process:
        line = process.stdout.readline()
        address = re.search(r"http://[\d.:]+", line)
        assert address, (line, process.communicate())
        yield process, Client(address[0], token)


def stop(process):
    """Stop it as `kill %1` does. Returns its exit code, and the rest of its output and of its messages."""
    os.killpg(process.pid, signal.SIGTERM)
    out, err = process.communicate(timeout=240)
    return process.returncode, out, err


def replicas(process, deployment):
    return titled(process, f"ServeReplica:gric-ray:{deployment}")


def titled(process, words):
    """Return the service's processes that have these words in their title."""
    found = []
    for member in processes.family(process):
        with contextlib.suppress(psutil.Error):
            found += [member] * (words in " ".join(member.cmdline()))
    return found


def logged(out):
    """Return the id, score and detector of each row in a folder and its history, sorted. A failure has only an id."""
    folder, rows = ResultFolder.finished(out), []
    for one in (folder, *folder.history()):
        for table in (table for result in one.result_sets for table in result.tables(["id", "ood_score"])):
            rows += [(row["id"], row["ood_score"], one.manifest.detector) for row in table.to_pylist()]
    for name in folder.manifest.listed:
        for table in tables.read_parts(folder.layout.of_set("errors", name)):
            rows += [(id_, None, None) for id_ in table["id"].to_pylist()]
    return sorted(rows, key=lambda row: row[0])


def as_logged(answers):
    rows = [(row["id"], row["ood_score"], None if row["error"] else row["detector"]) for row in answers]
    return sorted(rows, key=lambda row: row[0])
