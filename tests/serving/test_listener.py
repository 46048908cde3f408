"""The HTTP server that a local service's ingress runs in the place of Ray Serve's proxy."""

import asyncio
import contextlib
import socket

import pytest
from starlette.responses import Response

from gric_ray.engine.serve.listener import listen
from tests.support import processes, services

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def listening(handler):
    server = listen(address := ("127.0.0.1", processes.free_port()), handler)
    yield address
    server.cancel()


async def test_a_large_body_arrives_whole_and_a_refusal_need_not_read_it():
    async def handler(request):
        return Response(await request.body()) if request.url.path == "/score" else Response("no", 413)

    def call(client, body=bytes(range(256)) * 40_000):
        refused = client.request("POST", "/other", data=body)
        return refused.status_code, client.post(body).content == body

    with listening(handler) as (host, port):
        assert await asyncio.to_thread(call, services.Client(f"http://{host}:{port}")) == (413, True)


@pytest.mark.parametrize("sent", [b"ha", b"half"], ids=["while it uploads", "while it waits"])
async def test_a_client_that_hangs_up_cancels_its_request(sent):
    started, ended = asyncio.Event(), asyncio.Future()

    async def handler(request):
        started.set()
        try:
            await request.body()
            await asyncio.Future()
        except BaseException as error:
            ended.set_result(type(error))
            raise

    with listening(handler) as address:
        with socket.create_connection(address) as client:
            client.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\n" + sent)
            await asyncio.wait_for(started.wait(), 60)
        assert await asyncio.wait_for(ended, 60) is asyncio.CancelledError


async def test_a_port_that_is_taken_is_an_error_at_once():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="already in use"):
        listen(taken.getsockname(), None)
