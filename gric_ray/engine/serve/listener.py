"""Serves HTTP from inside the ingress, so that a local service does without Ray Serve's proxy.

On one machine that proxy shares the cores with the model, and it doubles what a request costs besides the model.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from gric_ray.io.web import listening_socket

Address = tuple[str, int]  # a host and a port
Handler = Callable[[Request], Awaitable[Response]]

_KEEP_ALIVE_SECONDS = 90  # as in Ray Serve's proxy


def listen(address: Address, handler: Handler) -> asyncio.Task[None]:
    """Answer requests on the running loop until the returned task is cancelled. Raises OSError if it cannot listen."""
    listening = listening_socket(*address)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a body waits 40 ms behind its headers
    config = uvicorn.Config(
        partial(_answer, handler),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    return asyncio.create_task(uvicorn.Server(config).serve([listening]))


async def _answer(handler: Handler, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer one request. As in the proxy, a client that hangs up cancels it, and its images leave the queue."""
    body: asyncio.Queue[Message] = asyncio.Queue(1)
    answering = asyncio.ensure_future(handler(Request(scope, body.get)))

    async def pass_on_body() -> None:
        while (message := await receive())["type"] != "http.disconnect":
            await body.put(message)
        answering.cancel()

    reading = asyncio.create_task(pass_on_body())
    await asyncio.wait([answering])
    reading.cancel()
    if not answering.cancelled():
        await answering.result()(scope, receive, send)
