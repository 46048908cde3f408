"""`gric-ray review`: serves a page on 127.0.0.1 in which a person goes through a result and decides on its images."""

import contextlib
import logging
import os
import secrets
import threading
from typing import Any, Self, cast

from waitress import wasyncore
from waitress.server import create_server

from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.reviewing.routes import application
from gric_ray.reviewing.session import ReviewSession


class Review:
    """A server that runs until it is closed. `url` opens the page, and holds the token that every request needs."""

    def __init__(self, folder: str | os.PathLike[str], port: int) -> None:
        if not 0 <= port < 2**16:
            raise InputError(f"--port must be from 0 to 65535, not {port}")
        self._session, token = ReviewSession(files.normalise_path(folder)), secrets.token_urlsafe(24)
        self._sockets: dict[int, Any] = {}
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a screen of thumbnails always queues
        try:
            server = create_server(
                application(self._session, token), self._sockets, host="127.0.0.1", port=port, threads=6
            )
        except OSError as error:
            self._session.close()
            raise InputError(f"cannot listen on port {port}: {error.strerror}; choose another --port") from error
        self._server = cast(Any, server)
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}/?token={token}"
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until the server is closed."""
        self._thread.join()

    def close(self) -> None:
        self._server.task_dispatcher.shutdown()
        # If a request wakes the loop first, it closes the trigger before this call has written to it.
        with contextlib.suppress(OSError):
            self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._sockets))
        self._thread.join()
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
