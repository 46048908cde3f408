"""On the path of every process that the tests start: opening an image with a telling name causes a fault."""

import os
import signal
import sys
import time


def _on_event(event, arguments):
    if event != "open" or not isinstance(path := arguments[0], str) or not path.endswith(".png"):
        return
    if "crash-once" in path and not os.path.exists(f"{path}.crashed.txt"):
        os.close(os.open(f"{path}.crashed.txt", os.O_CREAT))
        os.kill(os.getpid(), signal.SIGKILL)
    if "crash-always" in path:
        os.kill(os.getpid(), signal.SIGKILL)
    # Holds a job still, so that a test can strike in mid-job without racing it.
    while "gated" in path and os.path.exists(f"{os.path.dirname(path)}/gate.txt"):
        os.close(os.open(f"{os.path.dirname(path)}/waiting-{os.getpid()}.txt", os.O_CREAT))
        time.sleep(0.1)


sys.addaudithook(_on_event)
