"""Compares our ImageNet-1k results with those in the GRIC paper."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

# (AUROC, FPR95) in percent with CLIP-B/16, from Table 4 of the GRIC appendix.
PUBLISHED = {
    "gric": {
        "inaturalist": (98.81, 10.32),
        "sun": (97.59, 20.11),
        "places": (96.82, 24.37),
        "textures": (93.97, 26.51),
        "mean": (96.80, 20.32),
    },
    "mcm": {
        "inaturalist": (94.61, 30.91),
        "sun": (92.57, 37.59),
        "places": (89.77, 44.69),
        "textures": (86.11, 57.77),
        "mean": (90.77, 42.74),
    },
}


def beside_published(metrics: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tabulate our metrics on the paper's four OOD sets, with their mean, next to any published figures.

    `metrics` are rows of metrics.parquet.
    """
    rows = []
    for detector in dict.fromkeys(row["detector"] for row in metrics):
        ours = {r["set"]: (r["auroc"], r["fpr95"]) for r in metrics if r["detector"] == detector}
        ours = {name: figures for name, figures in ours.items() if name in PUBLISHED["gric"]}
        ours["mean"] = mean(auroc for auroc, _ in ours.values()), mean(fpr for _, fpr in ours.values())
        for name, (auroc, fpr95) in ours.items():
            rows.append({"detector": detector, "set": name, "auroc": auroc, "fpr95": fpr95})
            if paper := PUBLISHED.get(detector, {}).get(name):
                rows[-1] |= {"published CLIP-B/16 auroc": paper[0] / 100, "published fpr95": paper[1] / 100}
    return rows
