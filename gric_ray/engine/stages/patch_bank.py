"""Fits the detectors that work on patch features, such as `patch_knn`, on a sample of the trusted images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.rows import Array
from gric_ray.data.sources.base import Item, to_items
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.detection.detector import Detector
from gric_ray.detection.fitting.held_out import HeldOut
from gric_ray.detection.methods.base import PatchMethod
from gric_ray.engine.cluster.resources import cpu_count
from gric_ray.engine.cluster.tasks import map_on_workers, run_on_worker
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.targets import EncodeTarget
from gric_ray.errors import GricRayError
from gric_ray.models.encoder import Encoder

_MIN_IMAGES_PER_TASK = 32


def with_patch_banks(detector: Detector, trusted: HeldOut, target: EncodeTarget, encoding: EncodingConfig) -> Detector:
    """Replace each patch method's placeholder with a fit on the trusted images' patches."""
    fitted = {
        name: _fit(type(method), trusted, target, encoding)
        for name, method in detector.methods.items()
        if isinstance(method, PatchMethod)
    }
    return replace(detector, methods=detector.methods | fitted) if fitted else detector


def _fit(method: type[PatchMethod], trusted: HeldOut, target: EncodeTarget, encoding: EncodingConfig) -> PatchMethod:
    folds = dict(zip(trusted.ids[: method.max_images], trusted.folds, strict=False))
    read = partial(_patches, Encoder(spec=encoding.spec), replace(encoding.decoder, leave_jpegs=False), target.kind)
    tasks = min(cpu_count(), -(-len(folds) // _MIN_IMAGES_PER_TASK))

    def fill() -> PatchMethod:
        items = [item for rows in target.listings.search(folds) for item in to_items(rows)]
        found = {
            id_: p
            for some in map_on_workers(read, (items[at::tasks] for at in range(tasks)))
            for id_, p in some.items()
        }
        if missing := folds.keys() - found.keys():
            raise GricRayError(f"{method.name} needs the trusted image {min(missing)} again, and cannot read it")
        return method.of(np.array([found.pop(id_) for id_ in folds]), np.array(list(folds.values())))

    return run_on_worker(fill)


def _patches(encoder: Encoder, decoder: Decoder, kind: str, items: Sequence[Item]) -> dict[str, Array]:
    from gric_ray.models.patch_runtime import PatchEncoder

    patches, readable = PatchEncoder(encoder), [item for item in items if not item.problem]
    contents = zip(readable, SOURCES[kind].read(readable), strict=True)
    found = {
        item.id: patches([decoder(data)])[0].astype(np.float16) for item, data in contents if isinstance(data, bytes)
    }
    return {id_: grid.reshape(-1, grid.shape[2]) for id_, grid in found.items()}
