"""A plain tower around its blocks, which another library runs."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.rows import Array
from gric_ray.models.native.layers import Transformer

Blocks = Callable[[Array], Array]  # (n, tokens, width) in and out; only the pooled token comes out, if there is one

_POOLED_AT_ONCE = 16


class Ends:
    """The stem and the pool, in fp32 whatever the blocks run in."""

    def __init__(self, tower: Transformer, blocks: Blocks) -> None:
        self._shape, self._blocks = tower.shape, blocks
        self._stem, self._pool = copy.deepcopy((tower.stem, tower.pool))  # which lets go of the mapped checkpoint
        # NumPy's threads would spin after each small product, on the cores of the blocks.
        self._threads = ThreadpoolController().select(internal_api="openblas")

    def __call__(self, batches: Iterable[Array]) -> Array:
        with self._threads.limit(limits=1):
            outputs = (tokens for batch in batches for tokens in self._blocks(self._stem(batch, self._shape)))
            gathered = np.stack([self._pool.gather(tokens, self._shape) for tokens in outputs])
            # Always as many rows, so that BLAS takes one path, and no embedding depends on how many came with it.
            groups = np.resize(gathered, (-(-len(gathered) // _POOLED_AT_ONCE), _POOLED_AT_ONCE, *gathered.shape[1:]))
            return np.concatenate([self._pool.finish(group, self._shape) for group in groups])[: len(gathered)]


class Patches:
    """An image as the rows that a stem takes."""

    def __init__(self, tower: Transformer, preprocessing: Preprocessing) -> None:
        assert tower.stem.projection is not None
        self._side = math.isqrt(tower.stem.projection.shape[1] // 3)
        self._grid = [length // self._side for length in preprocessing.crop]
        self._leading = len(tower.stem.positions) - math.prod(self._grid)
        self._mean, self._std = np.tile(np.array([preprocessing.mean, preprocessing.std], np.float32), self._side**2)

    def __call__(self, image: Array) -> Array:
        (rows, columns), side = self._grid, self._side
        grid = image[: rows * side, : columns * side].reshape(rows, side, columns, 3 * side)
        patches = np.zeros((1, self._leading + rows * columns, 3 * side**2), np.float32)
        pixels = np.subtract(
            grid.swapaxes(1, 2).reshape(rows * columns, -1), self._mean, out=patches[0, self._leading :]
        )
        pixels /= self._std
        return patches


class NativeRuntime:
    """One image at a time: that stays in a core's cache, and no image's embedding depends on its neighbours."""

    batch_size = _POOLED_AT_ONCE

    def __init__(self, ends: Ends, patches: Patches) -> None:
        self._ends, self._patches = ends, patches

    def __call__(self, images: Sequence[Array]) -> Array:
        return self._ends(map(self._patches, images))
