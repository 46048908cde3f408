"""Measures how much 50 ms of latency per request slows the reading of small files from S3.

It starts a local MinIO (`minio` must be on the PATH) behind a proxy that adds the delay.
"""

import argparse
import asyncio
import os
import secrets
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks import inputs, measure


class Relay:
    """A TCP proxy that delays each GET and HEAD request by `delay` seconds."""

    def __init__(self, store_port):
        self.delay, self._store_port = 0.0, store_port
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = listener.getsockname()[1]
        threading.Thread(target=asyncio.run, args=[self._serve(listener)], daemon=True).start()

    async def _serve(self, listener):
        await (await asyncio.start_server(self._connect, sock=listener, backlog=512)).serve_forever()

    async def _connect(self, from_client, to_client):
        from_store, to_store = await asyncio.open_connection("127.0.0.1", self._store_port)
        await asyncio.gather(
            self._copy(from_client, to_store), self._copy(from_store, to_client), return_exceptions=True
        )

    async def _copy(self, reader, writer):
        while data := await reader.read(1 << 18):
            if data.startswith((b"GET /", b"HEAD /")):
                await asyncio.sleep(self.delay)
            writer.write(data)
        writer.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    relay, secret = Relay(port), secrets.token_hex(16)
    os.environ |= {"MINIO_ROOT_USER": "benchmark", "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off"}
    os.environ |= {"AWS_ACCESS_KEY_ID": "benchmark", "AWS_SECRET_ACCESS_KEY": secret, "MINIO_BROWSER": "off"}
    os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}", "AWS_EC2_METADATA_DISABLED": "true"}
    import s3fs

    with tempfile.TemporaryDirectory() as scratch:
        command = ["minio", "server", f"{scratch}/store", "--address", f"127.0.0.1:{port}", "--certs-dir", scratch]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as store:
            try:
                model = inputs.random_siglip(Path(scratch, "model"), near_free=True)
                objects = {f"bucket/{n:07}.jpg": data for n, data in enumerate(inputs.jpegs(arguments.images))}
                time.sleep(2)
                fs = s3fs.S3FileSystem()
                fs.mkdir("bucket")
                fs.pipe(objects, batch_size=8)
                measure.ours(model, "s3://bucket/0000000.jpg")
                rates = {0.0: [], 0.05: []}
                for relay.delay in [*rates] * arguments.rounds:
                    rates[relay.delay].append(measure.ours(model, "s3://bucket").rate)
                    print(f"{1000 * relay.delay:.0f} ms: {rates[relay.delay][-1]:.0f} images/s", flush=True)
            finally:
                store.kill()
    costs = 1 - np.divide(rates[0.05], rates[0.0])
    print(f"{inputs.hardware()}: 50 ms costs {np.median(costs):.0%} ({costs.min():.0%} to {costs.max():.0%})")


if __name__ == "__main__":
    main()
