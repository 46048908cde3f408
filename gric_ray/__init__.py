"""gric-ray finds the images that do not belong in a large collection. See docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

from gric_ray.errors import AbnormalError, GricRayError, InputError, StorageError, TooManyFailuresError
from gric_ray.settings import Settings
from gric_ray.version import __version__ as __version__

if TYPE_CHECKING:
    from gric_ray.api import Result, audit, embed, fit, run, score
    from gric_ray.detection.detector import Detector
    from gric_ray.detection.estimator import OutlierDetector
    from gric_ray.detection.verdicts.whole_set import Verdict
    from gric_ray.engine.dataset_fit import fit_dataset
    from gric_ray.engine.datasets import embed_dataset, score_dataset
    from gric_ray.jobs.export import export, export_pieces
    from gric_ray.jobs.search import search
    from gric_ray.jobs.select import select
    from gric_ray.jobs.split import split
    from gric_ray.models.scorer import Scorer
    from gric_ray.readers import history, report, review
    from gric_ray.results.clean import clean
    from gric_ray.serving.service import serve

__all__ = [
    "AbnormalError",
    "Detector",
    "GricRayError",
    "InputError",
    "OutlierDetector",
    "Result",
    "Scorer",
    "Settings",
    "StorageError",
    "TooManyFailuresError",
    "Verdict",
    "audit",
    "clean",
    "embed",
    "embed_dataset",
    "export",
    "export_pieces",
    "fit",
    "fit_dataset",
    "history",
    "report",
    "review",
    "run",
    "score",
    "score_dataset",
    "search",
    "select",
    "serve",
    "split",
]

# Imported on first use: `--help` and every Ray worker import this package, and few need Ray Data or scikit-learn.
_HOMES = {
    "api": ("Result", "audit", "embed", "fit", "run", "score"),
    "results.clean": ("clean",),
    "detection.detector": ("Detector",),
    "detection.estimator": ("OutlierDetector",),
    "jobs.export": ("export", "export_pieces"),
    "jobs.search": ("search",),
    "jobs.select": ("select",),
    "jobs.split": ("split",),
    "models.scorer": ("Scorer",),
    "readers": ("history", "report", "review"),
    "serving.service": ("serve",),
    "engine.datasets": ("embed_dataset", "score_dataset"),
    "engine.dataset_fit": ("fit_dataset",),
    "detection.verdicts.whole_set": ("Verdict",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gric_ray.{module}"), name)
    raise AttributeError(f"module 'gric_ray' has no attribute {name!r}")
