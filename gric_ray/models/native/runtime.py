"""Runs a native tower: its stem, then its blocks in ONNX Runtime or PyTorch, and then its pool."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.rows import Array
from gric_ray.models.cpu import numpy_threads
from gric_ray.models.native.layers import Transformer

# Each batch is (n, tokens, width), in and out. Only the pooled token comes out, if there is one.
Blocks = Callable[[Sequence[Array]], list[Array]]

_IMAGES_PER_CALL = 16
_BATCHES_TOGETHER = 8


class TowerRunner:
    """Maps batches of stem inputs to embeddings. The pool runs in fp32, as does the stem unless another is given."""

    def __init__(self, tower: Transformer, blocks: Blocks, stem: Callable[[Array], Array] | None = None) -> None:
        self._shape, self._blocks = tower.shape, blocks
        # Copies let the mapped checkpoint be freed.
        self._stem, self._pool = (
            stem or partial(copy.deepcopy(tower.stem), shape=tower.shape),
            copy.deepcopy(tower.pool),
        )
        # NumPy's BLAS threads would spin after each small product, taking cores from the blocks.
        self._threads = numpy_threads()

    def __call__(self, batches: Iterable[Array]) -> Array:
        with self._threads.limit(limits=1):
            stems = map(self._stem, batches)
            groups = iter(lambda: list(itertools.islice(stems, _BATCHES_TOGETHER)), [])
            outputs = (tokens for group in groups for batch in self._blocks(group) for tokens in batch)
            # One at a time: on AVX2, BLAS rounds a row differently depending on its place in a batch.
            return np.stack([self._pool(tokens, self._shape) for tokens in outputs])


class Patchifier:
    """Cuts an image into the normalised, flattened patches that a stem takes."""

    def __init__(self, tower: Transformer, preprocessing: Preprocessing) -> None:
        assert tower.stem.projection is not None
        self._side = math.isqrt(tower.stem.projection.shape[1] // 3)
        self.grid = [length // self._side for length in preprocessing.crop]
        self._leading = len(tower.stem.positions) - math.prod(self.grid)
        self._mean, self._std = np.tile(np.array([preprocessing.mean, preprocessing.std], np.float32), self._side**2)

    def __call__(self, image: Array) -> Array:
        (rows, columns), side = self.grid, self._side
        grid = image[: rows * side, : columns * side].reshape(rows, side, columns, 3 * side)
        patches = np.zeros((1, self._leading + rows * columns, 3 * side**2), np.float32)
        pixels = np.subtract(
            grid.swapaxes(1, 2).reshape(rows * columns, -1), self._mean, out=patches[0, self._leading :]
        )
        pixels /= self._std
        return patches


class NativeRuntime:
    """Embeds images with a native tower.

    The tower gets each image as a batch of its own, so that no embedding depends on the images around it.
    """

    batch_size = _IMAGES_PER_CALL

    def __init__(self, runner: TowerRunner, patchify: Patchifier) -> None:
        self._runner, self._patchify = runner, patchify
        self.grid = patchify.grid  # the rows and columns of patches

    def __call__(self, images: Sequence[Array]) -> Array:
        return self._runner(map(self._patchify, images))
