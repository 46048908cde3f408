"""The record of how embeddings were made. It is stored with them and with every detector."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from gric_ray.data.decoding.levels import Levels
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.io.serialisation import added_field

# The two int8 quantisation recipes differ from each other as much as from fp32, so the record says which was used.
FIRST_RECIPE, NATIVE_INT8 = 1, 2


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """Everything that decides which embedding an image gets.

    `fingerprint` hashes the weights, so a model is the same model under any name or in any folder.
    """

    model: str
    revision: str | None
    fingerprint: str
    has_text: bool
    dimensions: int
    preprocessing: Preprocessing
    precision: str = "fp32"
    levels: Levels | None = added_field(None)
    recipe: int = added_field(FIRST_RECIPE)
    float_layers: tuple[str, ...] = added_field(())  # those that are too inexact in int8, such as "3.mlp"
    decoding: str | None = added_field(None)  # "exact" or "fast"; None where it was not recorded
    for_boxes: bool = added_field(False)  # whether `preprocessing` is that of --boxes, and not the model's own

    def to_json(self) -> dict[str, Any]:
        left_out = (("recipe", FIRST_RECIPE), ("float_layers", ()), ("decoding", None), ("for_boxes", False))
        return {key: value for key, value in asdict(self).items() if (key, value) not in left_out}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        fields: dict[str, Any] = record | {"preprocessing": Preprocessing.from_json(record["preprocessing"])}
        fields["levels"] = record.get("levels") and Levels.from_json(record["levels"])
        fields["float_layers"] = tuple(record.get("float_layers", ()))
        return cls(**fields)

    @property
    def identity(self) -> tuple[object, ...]:
        """What must be equal for embeddings to share a set."""
        return self.fingerprint, self.preprocessing, self.precision, self.recipe, *self.float_layers

    def is_model_of(self, other: "EncoderSpec") -> bool:
        return (self.fingerprint, self.preprocessing) == (other.fingerprint, other.preprocessing)

    def __str__(self) -> str:
        recipe = f" by recipe {self.recipe}" * (self.recipe != FIRST_RECIPE)
        boxes = f", for --boxes at {self.preprocessing.crop[0]} pixels" * self.for_boxes
        return f"{self.model} ({self.precision}{recipe}{boxes}, weights {self.fingerprint[:8]})"
