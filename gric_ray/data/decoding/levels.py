"""Maps images of high bit depth or with many bands to 8-bit RGB, with one intensity window for a whole set.

A window is the pair of values that become black and white. A span is the range of values in one image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from gric_ray.data.rows import Array
from gric_ray.errors import BadImageError, GricRayError, InputError

Span = tuple[float, float]

_SAMPLED_PIXELS = 1 << 18
_FILLED_PIXELS = 3
_USUAL_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)  # a window close to one of these ranges is snapped to it
_MISMATCH_HINT = "give both one --value-range and --bands, in a new --out"
_CLIPPED_FRACTION, _OUTLIER_FRACTION = 0.001, 0.05


class NoWindowError(GricRayError):
    """Raised at the first image of a kind that has no window yet.

    Its arguments are the message, the kind, and this image's own span.
    """

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Raster:
    """An image's raw (height, width, bands) values, as its file has them. Rasters of one `kind` share a window."""

    values: Array
    no_data: float | None = None
    unit: str = ""  # if given, it replaces the dtype in `kind`

    @property
    def kind(self) -> str:
        """The value type and band count in words, such as "uint16 in 4 bands". Windows are stored under it."""
        bands = self.values.shape[2]
        return (self.unit or self.values.dtype.name) + f" in {bands} bands" * (bands > 1)

    @property
    def needs_window(self) -> bool:
        return self.kind not in ("uint8", "uint8 in 3 bands")

    def select_bands(self, bands: Sequence[int]) -> list[Array]:
        """Select the one or three bands to show. `bands` count from 1, and default to the first."""
        count = self.values.shape[2]
        if count > 1 and max(bands, default=0) > count:
            raise BadImageError(f"too few bands: it has {count}, and --bands asks for {max(bands)}")
        numbers = bands if bands and count > 1 else (1, 2, 3) if count >= 3 else (1,)
        return [self.values[:, :, number - 1] for number in numbers]

    def has_data(self, values: Array) -> Array:
        """Return a mask of the pixels that hold data.

        Besides the file's own no-data value, the usual ones count as missing: NaN, −9999, and the ends of a type's
        range.
        """
        no_data_values = [] if self.no_data is None else [self.no_data]
        if values.dtype.kind == "f":
            return np.asarray(
                (np.abs(values) < np.float32(1e30)) & ~np.isin(values, np.array([*no_data_values, -9999], values.dtype))
            )
        return ~np.isin(
            values,
            no_data_values + [-9999, np.iinfo(values.dtype).min] * (values.dtype.kind == "i" and values.itemsize > 1),
        )

    def span(self, bands: Sequence[int]) -> Span | None:
        """Estimate the range of this image's values, without the extreme 0.1% at each end. None if it has no data."""
        if self.values.dtype == np.uint8:
            return 0, 255
        step = max(int((self.values[:, :, 0].size / _SAMPLED_PIXELS) ** 0.5), 1)
        values = np.concatenate([band[::step, ::step].ravel() for band in self.select_bands(bands)])
        if not len(values := values[self.has_data(values)]):
            return None
        low, high = np.quantile(values.astype(np.float64), [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION])
        return float(low), float(high)

    def to_image(self, span: Span, bands: Sequence[int]) -> Image.Image:
        """Convert to 8-bit RGB, with the ends of `span` as black and white.

        No-data pixels are black, except in thin gaps: those are filled, since a model would take them for lines.
        """
        planes, float_type = [], np.float64 if self.values.dtype.itemsize > 4 else np.float32
        for band in self.select_bands(bands):
            with np.errstate(all="ignore"):
                scaled: Array = band.astype(float_type)
                scaled -= span[0]
                scaled *= 255 / (span[1] - span[0] or 1)
            if not (valid := self.has_data(band)).all():
                scaled[~valid] = 0
                _fill_gaps(scaled, valid)
            planes.append(Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)))
        return Image.merge("RGB", (planes * 3)[:3])

    def nominal_span(self) -> Span:
        """Return the range to use when no window is recorded: 0 to the first usual white level that fits."""
        top = float(self.values[self.has_data(self.values)].max(initial=0))
        return 0, 65535 if self.values.dtype == np.uint16 else next((n for n in (1, 255, 65535) if top <= n), top)


def _fill_gaps(values: Array, valid: Array) -> None:
    """Fill no-data pixels in place from their neighbours, up to `_FILLED_PIXELS` deep."""
    for _ in range(_FILLED_PIXELS):
        for v, k in (
            (values, valid),
            (values[::-1], valid[::-1]),
            (values.T, valid.T),
            (values.T[::-1], valid.T[::-1]),
        ):
            np.copyto(v[:-1], v[1:], where=k[1:] & ~k[:-1])
            k[:-1] |= k[1:]


@dataclass(frozen=True)
class Levels:
    """The intensity windows and bands with which high-bit-depth images are converted to 8 bits.

    Embeddings and detectors record their levels. Those that record none map each image by the range of its dtype.
    """

    windows: tuple[tuple[str, float, float], ...] = ()  # kind, black, white
    bands: tuple[int, ...] = ()
    given: Span | None = None  # --value-range: used for every new kind instead of a measured window

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(
            tuple(map(tuple, record["windows"])), tuple(record["bands"]), record["given"] and tuple(record["given"])
        )

    @property
    def spans(self) -> dict[str, Span]:
        return {kind: (low, high) for kind, low, high in self.windows}

    def with_window(self, kind: str, spans: Sequence[Span]) -> Self:
        """Add a window for `kind`, from the spans of a sample of images. The most extreme images are ignored."""
        lows, highs = zip(*spans or [(0, 1)], strict=True)
        window = (
            np.quantile(lows, _OUTLIER_FRACTION, method="higher"),
            np.quantile(highs, 1 - _OUTLIER_FRACTION, method="lower"),
        )
        if len(spans) < 5:
            window = min(lows), max(highs)
        fitting = (
            top for top in _USUAL_WHITE_LEVELS if 0 <= window[0] <= 0.15 * top and 0.85 * top <= window[1] <= top
        )
        window = next(((0, top) for top in fitting), window)
        low, high = self.given if self.given and not kind.startswith("uint8") else window
        return replace(self, windows=tuple(sorted({*self.windows, (kind, float(low), float(high))})))

    def describe(self, kind: str) -> str:
        """Describe the window of one kind of image, for a message."""
        count = int(kind.split()[-2]) if kind.endswith("bands") else 1
        bands = ", ".join(map(str, self.bands or (1, 2, 3)[: 3 if count >= 3 else 1]))
        low, high = self.spans[kind]
        return f"{kind}: {f'of bands {bands}, ' * (count > 1)}{low:.6g} is black and {high:.6g} white"


def merge_levels(a: Levels | None, b: Levels | None, what: str) -> Levels | None:
    """Merge two `Levels`, or raise an error that starts with `what` if they would map some image differently.

    Levels without a window have not met an image that needs one, so they conflict with nothing.
    """
    if a is None or b is None:
        if (other := a or b) and (other.windows or other.given or other.bands):
            raise InputError(
                f"{what}: one maps high-bit-depth images by a window, and the older one by their dtype's range"
            )
        return None
    for ours, theirs in ((a, b), (b, a)):
        for kind, span in ours.spans.items():
            asked = theirs.spans.get(kind) or (theirs.given if not kind.startswith("uint8") else None) or span
            has_bands = kind.endswith("bands") and (theirs.bands or kind in theirs.spans)
            if asked != span or (has_bands and theirs.bands != ours.bands):
                raise InputError(f"{what}: the two map images differently ({ours.describe(kind)}); {_MISMATCH_HINT}")
    return Levels(tuple(sorted({*a.windows, *b.windows})), a.bands or b.bands, a.given or b.given)
