"""Starts `gric-ray serve` in a subprocess, and calls it with as little CPU time as a Python client can."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading

import psutil


class Service:
    def __init__(self, process, port):
        self.process, self._port, self._local = process, port, threading.local()

    def post(self, data):
        """Return the status and the body. Each thread keeps its connection."""
        if not hasattr(self._local, "connection"):
            self._local.connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            self._local.connection.request("POST", "/score", data)
        except (BrokenPipeError, ConnectionResetError):  # it was idle for too long
            del self._local.connection
            return self.post(data)
        response = self._local.connection.getresponse()
        return response.status, json.loads(response.read())

    def row(self, data):
        status, rows = self.post(data)
        assert status == 200, rows
        return rows[0]

    def processes(self, name=""):
        """Return the service's processes whose title has `name` in it."""
        found = []
        for member in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                found += [member] * (name in " ".join(member.cmdline()))
        return found


@contextlib.contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "gric_ray", "serve", str(folder), "--port", "0", *map(str, flags)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Service(process, int(re.search(r":(\d+);", process.stdout.readline())[1]))
        finally:
            process.terminate()
            process.communicate()
