"""On the path of every process that the tests start: opening an image with a telling name causes a fault."""

import os
import signal
import sys
import time


def _spoil_next_decoding(fault):
    pillow = sys.modules["PIL.Image"]
    original = pillow.open

    def once(*_, **__):
        pillow.open = original
        fault()

    pillow.open = once


def _on_event(event, arguments):
    if event != "open" or not isinstance(path := arguments[0], str) or not path.endswith(".png"):
        return
    if "crash-once" in path and not os.path.exists(f"{path}.crashed.txt"):
        os.close(os.open(f"{path}.crashed.txt", os.O_CREAT))
        os.kill(os.getpid(), signal.SIGKILL)
    if "crash-always" in path:
        os.kill(os.getpid(), signal.SIGKILL)
    if path.endswith("-hangs.png"):
        _spoil_next_decoding(lambda: time.sleep(3600))
    if "short-of-memory" in path and not os.path.exists(f"{path}.short.txt"):
        os.close(os.open(f"{path}.short.txt", os.O_CREAT))
        _spoil_next_decoding(lambda: bytes(1 << 60))
    # Holds a job still, so that a test can strike in mid-job without racing it.
    while "gated" in path and os.path.exists(f"{os.path.dirname(path)}/gate.txt"):
        os.close(os.open(f"{os.path.dirname(path)}/waiting-{os.getpid()}.txt", os.O_CREAT))
        time.sleep(0.1)


sys.addaudithook(_on_event)
