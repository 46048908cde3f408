"""What the driver needs to know about a model. It is cached, so a later run imports neither torch nor transformers."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy

from gric_ray.encoders.cache import cached
from gric_ray.encoders.checkpoints import Checkpoint, fetch
from gric_ray.encoders.spec import EncoderSpec, Preprocessing
from gric_ray.errors import GricRayError, InputError, first_line
from gric_ray.fitting.knowledge import Head

_LAYOUT = 1


@dataclass(frozen=True)
class Traits:
    """An image-text model has a `logit_scale`; a classifier has a `head` and its `labels`."""

    preprocessing: Preprocessing
    dimensions: int
    logit_scale: float | None = None
    head: Head | None = None
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Description:
    spec: EncoderSpec
    traits: Traits
    weight_bytes: int


def describe(model: str, revision: str | None = None) -> Description:
    checkpoint = fetch(model, revision)
    folder = cached("descriptions", (_LAYOUT, checkpoint.version), lambda to: _write_traits(checkpoint, to))
    record, head = json.loads((folder / "traits.json").read_text()), folder / "head.safetensors"
    traits = Traits(
        Preprocessing.from_json(record["preprocessing"]),
        record["dimensions"],
        record["logit_scale"],
        Head(**safetensors.numpy.load_file(head)) if head.exists() else None,
        tuple(record["labels"]),
    )
    spec = EncoderSpec(
        model=checkpoint.model,
        revision=checkpoint.revision,
        fingerprint=checkpoint.fingerprint,
        has_text=traits.logit_scale is not None,
        dimensions=traits.dimensions,
        preprocessing=traits.preprocessing,
    )
    return Description(spec, traits, sum(path.stat().st_size for path in checkpoint.weights))


def _write_traits(checkpoint: Checkpoint, folder: Path) -> None:
    from gric_ray.encoders.families import family_of

    try:
        record = asdict(family_of(checkpoint.folder).traits())
    except GricRayError:
        raise
    except Exception as error:  # a bad checkpoint fails anywhere inside the library that reads it
        raise InputError(f"cannot load the model {checkpoint.model}: {first_line(error)}") from error
    if head := record.pop("head"):
        safetensors.numpy.save_file(head, folder / "head.safetensors")
    (folder / "traits.json").write_text(json.dumps(record))


def checkpoint_of(spec: EncoderSpec) -> Checkpoint:
    """On a worker: its own copy of the model, which must be the driver's."""
    checkpoint = fetch(spec.model, spec.revision)
    if checkpoint.fingerprint != spec.fingerprint:
        raise InputError(f"the weights in {spec.model} are no longer those of {spec}")
    return checkpoint
