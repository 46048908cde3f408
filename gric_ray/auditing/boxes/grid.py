"""Relates boxes to an image's square grid of patches. A map has one value for each patch, row by row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gric_ray.auditing.boxes.geometry import centres_of, sizes_of
from gric_ray.data.rows import Array

_CENTRE_SPREAD = 0.25  # the standard deviation of a box's centre map, as a share of the box's side


@dataclass(frozen=True)
class Grid:
    side: int

    @cached_property
    def centres(self) -> Array:
        """The (patches, 2) x and y of each patch's centre."""
        return np.stack(np.meshgrid(self._steps, self._steps), axis=-1).reshape(-1, 2)

    def area_of(self, boxes: Array) -> Array:
        """Measure boxes in patches."""
        return np.asarray(sizes_of(boxes).prod(axis=1) * self.side**2)

    def coverage(self, boxes: Array) -> Array:
        """Map, for each box, the share of each patch that it covers."""
        return _outer(self._overlaps(boxes[:, 1], boxes[:, 3]), self._overlaps(boxes[:, 0], boxes[:, 2]))

    def centreness(self, boxes: Array) -> Array:
        """Map, for each box, a Gaussian that is 1 at its centre."""
        spreads = _CENTRE_SPREAD * np.maximum(sizes_of(boxes), 1 / self.side)
        across, down = np.exp(-0.5 * ((centres_of(boxes).T[:, :, None] - self._steps) / spreads.T[:, :, None]) ** 2)
        return _outer(down.astype(np.float32), across.astype(np.float32))

    def inner_weights(self, boxes: Array, power: float = 0.5) -> Array:
        """Weigh each box's patches, more so near its centre, where other objects intrude least. Rows add up to 1."""
        weights = self.coverage(boxes) * self.centreness(boxes) ** power
        return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-12))

    def bins(self, boxes: Array, count: int, zoom_out: float) -> tuple[Array, Array]:
        """Cut a window around each box into count × count bins, as RoIAlign does.

        Returns the (boxes, count, side) weights of the grid's rows and of its columns, which `pool` applies.
        """
        windows = zoom_out * np.maximum(sizes_of(boxes), 0.5 / self.side).T[:, :, None]
        edges = centres_of(boxes).T[:, :, None] + windows * np.linspace(-0.5, 0.5, count + 1)
        across, down = self._overlaps(edges[..., :-1], edges[..., 1:]) / (windows[..., None] * self.side / count)
        return down.astype(np.float32), across.astype(np.float32)

    def pool(self, maps: Array, bins: tuple[Array, Array]) -> Array:
        """Average (patches, channels) maps, or one such for each box, in each bin. Outside the image they are 0."""
        (down, across), channels = bins, maps.shape[-1]
        rows = down @ maps.reshape(*maps.shape[:-2], self.side, self.side * channels)
        return np.asarray(across[:, None] @ rows.reshape(*down.shape, channels))

    @cached_property
    def _steps(self) -> Array:
        return (np.arange(self.side) + 0.5) / self.side

    def _overlaps(self, starts: Array, stops: Array) -> Array:
        edges = np.arange(self.side + 1)
        inside = np.minimum(stops[..., None] * self.side, edges[1:]) - np.maximum(
            starts[..., None] * self.side, edges[:-1]
        )
        return np.asarray(np.maximum(inside, 0), np.float32)


def _outer(down: Array, across: Array) -> Array:
    return np.asarray((down[:, :, None] * across[:, None]).reshape(len(down), down.shape[1] ** 2))
