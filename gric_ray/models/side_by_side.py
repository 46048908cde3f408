"""Runs a model on a CPU so that a lone image is quick, and a batch is efficient too.

All cores on one image give the lowest latency, but a core for each image embeds 10% to 25% more of them a second.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from gric_ray.data.decoding.resize import trial_image
from gric_ray.data.rows import Array
from gric_ray.models.encoder import Encoder, Runtime


def start_for_requests(encoder: Encoder) -> Runtime:
    """Load a model for images that come sometimes alone and sometimes in batches."""
    return encoder.start() if encoder.on_gpu or encoder.threads == 1 else SideBySide(encoder)


class SideBySide:
    """Holds the model twice: once to run on all the encoder's threads, and once for each thread to run on its own."""

    def __init__(self, encoder: Encoder) -> None:
        # A thread keeps the torch thread count that was set when it first ran a model. So each copy has threads of
        # its own, which run it once now.
        trial = [trial_image(encoder.spec.preprocessing)]
        self._shared_thread, *self._own_threads = (ThreadPoolExecutor(1) for _ in range(1 + encoder.threads))
        self._on_all_cores = self._shared_thread.submit(encoder.start).result()
        self._shared_thread.submit(self._on_all_cores, trial).result()
        self._on_one_core = self._own_threads[0].submit(replace(encoder, threads=1).start).result()
        self.batch_size = self._on_one_core.batch_size * encoder.threads
        self(trial * encoder.threads)

    def __call__(self, images: Sequence[Array]) -> Array:
        """Give each core an equal share of the images, and then all cores those that are left over."""
        each, left_over = divmod(len(images), len(self._own_threads))
        shares = [
            thread.submit(self._on_one_core, images[number * each : (number + 1) * each])
            for number, thread in enumerate(self._own_threads if each else ())
        ]
        vectors = [share.result() for share in shares]
        if left_over:
            vectors.append(self._shared_thread.submit(self._on_all_cores, images[-left_over:]).result())
        return np.concatenate(vectors)
