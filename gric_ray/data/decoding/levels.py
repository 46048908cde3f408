"""From deep values and many bands to 8-bit RGB, by one window for a whole set."""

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
_USUAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # a window that nearly fills such a range is that range
_CURE = "give both one --value-range and --bands, in a new --out"
_CLIPPED, _ODD_IMAGES = 0.001, 0.05


class NoWindowError(GricRayError):
    """The first image of its kind. After the message come the kind and this image's own span."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Raster:
    """(height, width, bands) values as a file has them. Rasters of one `kind` share a window."""

    values: Array
    no_data: float | None = None
    unit: str = ""  # in place of the values' type

    @property
    def kind(self) -> str:
        bands = self.values.shape[2]
        return (self.unit or self.values.dtype.name) + f" in {bands} bands" * (bands > 1)

    @property
    def needs_window(self) -> bool:
        return self.kind not in ("uint8", "uint8 in 3 bands")

    def chosen(self, bands: Sequence[int]) -> list[Array]:
        """One band or three. `bands` count from 1; by default they are the first."""
        count = self.values.shape[2]
        if count > 1 and max(bands, default=0) > count:
            raise BadImageError(f"too few bands: it has {count}, and --bands asks for {max(bands)}")
        numbers = bands if bands and count > 1 else (1, 2, 3) if count >= 3 else (1,)
        return [self.values[:, :, number - 1] for number in numbers]

    def has_data(self, values: Array) -> Array:
        """Besides the file's own mark, the usual ones count: NaN, −9999, and the ends of a type's range."""
        marks = [] if self.no_data is None else [self.no_data]
        if values.dtype.kind == "f":
            return np.asarray(
                (np.abs(values) < np.float32(1e30)) & ~np.isin(values, np.array([*marks, -9999], values.dtype))
            )
        return ~np.isin(
            values, marks + [-9999, np.iinfo(values.dtype).min] * (values.dtype.kind == "i" and values.itemsize > 1)
        )

    def span(self, bands: Sequence[int]) -> Span | None:
        if self.values.dtype == np.uint8:
            return 0, 255
        step = max(int((self.values[:, :, 0].size / _SAMPLED_PIXELS) ** 0.5), 1)
        values = np.concatenate([band[::step, ::step].ravel() for band in self.chosen(bands)])
        if not len(values := values[self.has_data(values)]):
            return None
        low, high = np.quantile(values.astype(np.float64), [_CLIPPED, 1 - _CLIPPED])
        return float(low), float(high)

    def picture(self, span: Span, bands: Sequence[int]) -> Image.Image:
        """Pixels with no data are black, but for thin gaps, which a model would take for lines."""
        planes, exact = [], np.float64 if self.values.dtype.itemsize > 4 else np.float32
        for band in self.chosen(bands):
            with np.errstate(all="ignore"):
                scaled: Array = band.astype(exact)
                scaled -= span[0]
                scaled *= 255 / (span[1] - span[0] or 1)
            if not (known := self.has_data(band)).all():
                scaled[~known] = 0
                _fill_gaps(scaled, known)
            planes.append(Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)))
        return Image.merge("RGB", (planes * 3)[:3])

    def nominal_span(self) -> Span:
        """Where no window is kept: from 0 to the usual white level that fits."""
        top = float(self.values[self.has_data(self.values)].max(initial=0))
        return 0, 65535 if self.values.dtype == np.uint16 else next((n for n in (1, 255, 65535) if top <= n), top)


def _fill_gaps(values: Array, known: Array) -> None:
    """In place, from the pixels beside them."""
    for _ in range(_FILLED_PIXELS):
        for v, k in (
            (values, known),
            (values[::-1], known[::-1]),
            (values.T, known.T),
            (values.T[::-1], known.T[::-1]),
        ):
            np.copyto(v[:-1], v[1:], where=k[1:] & ~k[:-1])
            k[:-1] |= k[1:]


@dataclass(frozen=True)
class Levels:
    """It is recorded with embeddings and detectors. Those that have none map each deep image by its type's range."""

    windows: tuple[tuple[str, float, float], ...] = ()  # kind, black, white
    bands: tuple[int, ...] = ()
    given: Span | None = None  # for every new kind, in place of a measured window

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(
            tuple(map(tuple, record["windows"])), tuple(record["bands"]), record["given"] and tuple(record["given"])
        )

    @property
    def spans(self) -> dict[str, Span]:
        return {kind: (low, high) for kind, low, high in self.windows}

    def with_window(self, kind: str, spans: Sequence[Span]) -> Self:
        """From the spans of a sample of images. The few most extreme ones do not move it."""
        lows, highs = zip(*spans or [(0, 1)], strict=True)
        window = np.quantile(lows, _ODD_IMAGES, method="higher"), np.quantile(highs, 1 - _ODD_IMAGES, method="lower")
        if len(spans) < 5:
            window = min(lows), max(highs)
        fitting = (top for top in _USUAL_WHITES if 0 <= window[0] <= 0.15 * top and 0.85 * top <= window[1] <= top)
        window = next(((0, top) for top in fitting), window)
        low, high = self.given if self.given and not kind.startswith("uint8") else window
        return replace(self, windows=tuple(sorted({*self.windows, (kind, float(low), float(high))})))

    def describe(self, kind: str) -> str:
        count = int(kind.split()[-2]) if kind.endswith("bands") else 1
        bands = ", ".join(map(str, self.bands or (1, 2, 3)[: 3 if count >= 3 else 1]))
        low, high = self.spans[kind]
        return f"{kind}: {f'of bands {bands}, ' * (count > 1)}{low:.6g} is black and {high:.6g} white"


def joined(a: Levels | None, b: Levels | None, what: str) -> Levels | None:
    """What agrees with both. Levels with no window have met no image that they could differ on."""
    if a is None or b is None:
        if (other := a or b) and (other.windows or other.given or other.bands):
            raise InputError(f"{what}: one side maps deep images by a window, and the older one by their type's range")
        return None
    for ours, theirs in ((a, b), (b, a)):
        for kind, span in ours.spans.items():
            asked = theirs.spans.get(kind) or (theirs.given if not kind.startswith("uint8") else None) or span
            has_bands = kind.endswith("bands") and (theirs.bands or kind in theirs.spans)
            if asked != span or (has_bands and theirs.bands != ours.bands):
                raise InputError(f"{what}: the two map images differently ({ours.describe(kind)}); {_CURE}")
    return Levels(tuple(sorted({*a.windows, *b.windows})), a.bands or b.bands, a.given or b.given)
