"""Draws the report's charts, as SVG data URLs."""

import base64
import io
from typing import TYPE_CHECKING

import numpy as np

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.mask import Mask
from gric_ray.results.records import DayRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TRUSTED, _CHECKED, _INK = "#2f6fb0", "#d9622b", "#30343a"


def _axes(x: str, y: str) -> "Axes":
    from matplotlib.figure import Figure  # slow to import, and workers import this package

    axes = Figure(figsize=(5.2, 2.9), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _data_url(axes: "Axes") -> str:
    import matplotlib

    axes.legend(frameon=False, fontsize="small")
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "gric-ray"}):
        axes.get_figure(root=True).savefig(svg, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def histogram(scores: Array, calibration: Array, threshold: float) -> str:
    axes = _axes("score (higher is more outlying)", "share of images")
    low = min(np.quantile(scores, 0.001), calibration[0])
    high = max(np.quantile(scores, 0.999), calibration[-1], low + 1e-9 * max(abs(low), 1))
    edges = np.linspace(low, high, 41)
    for values, label, colour in ((calibration, "calibration images", _TRUSTED), (scores, "this set", _CHECKED)):
        shares = np.histogram(np.clip(values, low, high), edges)[0] / len(values)
        axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour, label=label)
    if np.isfinite(threshold):
        axes.axvline(threshold, color=_INK, linestyle="--", linewidth=1, label="threshold")
    return _data_url(axes)


def roc(curves: dict[str, tuple[Array, Array]]) -> str:
    """Plot ROC curves. `curves` has, by detector, the scores of the ID test set and of the checked set."""
    axes = _axes("share of the ID test set flagged", "share of this set flagged")
    for name, (inliers, outliers) in curves.items():
        both = np.concatenate([inliers, outliers])
        cuts = np.append(np.quantile(both, np.linspace(0, 1, 400), method="lower"), np.inf)
        shares = [1 - np.searchsorted(np.sort(scores), cuts) / len(scores) for scores in (inliers, outliers)]
        axes.plot(*shares, linewidth=1.5, label=name)
    axes.plot([0, 1], [0, 1], color="#b9bec6", linewidth=1, linestyle=":")
    return _data_url(axes)


def trend(days: list[DayRecord]) -> str:
    """Plot the flagged share and the estimated share of strays of `days`, which are in order of date."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    axes = _axes("", "% of the day's images")
    dates, abnormal = np.array([day.date for day in days], "datetime64[D]"), [bool(day.abnormal) for day in days]
    flagged = np.array([100 * day.flagged / day.scored for day in days])
    strays = np.array([100 * (day.strays_estimate or 0) / day.scored for day in days])
    axes.plot(dates, flagged, color=_TRUSTED, marker=".", linewidth=1, label="flagged")
    axes.plot(dates[abnormal], strays[abnormal], "o", color=_CHECKED, label="strays, on abnormal days")
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=1, maxticks=7))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    axes.set_ylim(bottom=0)
    return _data_url(axes)


def spectrum(mask: Mask) -> str:
    axes = _axes("principal component", "share of variance")
    shares = np.maximum(mask.spectrum[: max(100, 3 * mask.k)], 1e-6)
    axes.semilogy(np.arange(1, len(shares) + 1), shares, color=_TRUSTED, label="correlation eigenvalues")
    axes.axvline(mask.k, color=_INK, linestyle="--", linewidth=1, label=f"k = {mask.k}")
    return _data_url(axes)
