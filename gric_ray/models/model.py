"""Describes a model for the driver. The description is cached, so later runs import neither torch nor transformers."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.fitting.priors import Head
from gric_ray.errors import GricRayError, InputError, first_line
from gric_ray.models.cache import cached
from gric_ray.models.checkpoints import Checkpoint, fetch

_CACHE_VERSION = 2


@dataclass(frozen=True)
class Model:
    """What the driver knows about a model without loading it.

    An image-text model has a `logit_scale`, a classifier has a `head` and its `labels`, and a plain encoder has
    neither.
    """

    spec: EncoderSpec
    weight_bytes: int
    logit_scale: float | None
    head: Head | None
    labels: tuple[str, ...]
    has_patches: bool


def describe(name: str, revision: str | None = None) -> Model:
    """Fetch a model by hub name, folder or URL, and return its description."""
    checkpoint = fetch(name, revision)
    folder = cached("descriptions", (_CACHE_VERSION, checkpoint.version), lambda to: _write_properties(checkpoint, to))
    record, head = json.loads((folder / "traits.json").read_text()), folder / "head.safetensors"
    spec = EncoderSpec(
        model=checkpoint.model,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint,
        has_text=record["logit_scale"] is not None,
        dimensions=record["dimensions"],
        preprocessing=Preprocessing.from_json(record["preprocessing"]),
    )
    return Model(
        spec,
        sum(path.stat().st_size for path in checkpoint.weights),
        record["logit_scale"],
        Head(**safetensors.numpy.load_file(head)) if head.exists() else None,
        tuple(record["labels"]),
        record["has_patches"],
    )


def _write_properties(checkpoint: Checkpoint, folder: Path) -> None:
    from gric_ray.models.families import family_of

    try:
        record = asdict(family_of(checkpoint.folder).properties())
    except GricRayError:
        raise
    except Exception as error:  # a bad checkpoint fails anywhere inside the library that reads it
        raise InputError(f"cannot load the model {checkpoint.model}: {first_line(error)}") from error
    if head := record.pop("head"):
        safetensors.numpy.save_file(head, folder / "head.safetensors")
    (folder / "traits.json").write_text(json.dumps(record))
