"""Child processes that are always ended, by their ids."""

import contextlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import psutil

GRIC_RAY = [sys.executable, "-m", "gric_ray"]
OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def can_mount():
    """Whether a command under OWN_MOUNTS can mount a disk that only it sees."""
    trial = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
    return bool(shutil.which("unshare")) and subprocess.run(trial, capture_output=True).returncode == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def kill_family(process):
    members = family(process) if process.poll() is None else []
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextlib.contextmanager
def started(command, **options):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([str(word) for word in command], **quiet | options) as process:
        try:
            yield process
        finally:
            kill_family(process)


def finished(command, **options):
    """Exit code, standard output and standard error."""
    with started(command, **options) as process:
        out, err = process.communicate(timeout=600)
        return process.returncode, out, err
