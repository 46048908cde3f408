"""What a service's ingress and its encoder replicas send each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array


@dataclass(frozen=True)
class SharedDetector:
    """A detector in Ray's object store. It goes with every image, and a replica fetches it when it first meets it."""

    reference: ray.ObjectRef

    @property
    def key(self) -> str:
        return self.reference.hex()


class Prepared(NamedTuple):
    """How a replica will score with a detector."""

    encoder: EncoderSpec
    schema: pa.Schema  # of an answer's row
    notes: list[str]


class Answer(NamedTuple):
    """What a replica found for one image."""

    row: dict[str, Any]  # the columns of `Scorer.score`
    embedding: Array  # zeros if the image failed
    thumbnail: bytes | None = None


def failed_answer(prepared: Prepared, reason: str) -> Answer:
    """Return the answer for an image on which no replica could give one."""
    row = dict.fromkeys(prepared.schema.names) | {"error": reason}
    return Answer(row, np.zeros(prepared.encoder.dimensions, np.float32))
