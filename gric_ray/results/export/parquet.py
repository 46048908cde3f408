"""`--format parquet`: tables with the `Image` and `ClassLabel` features of Hugging Face's `datasets`."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, Self

import pyarrow as pa
import pyarrow.parquet as pq

from gric_ray.results.export.destination import Destination
from gric_ray.results.export.samples import Loaded
from gric_ray.results.export.shuffling import Contents
from gric_ray.results.export.survey import Classes, Survey

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_GROUP_ROWS = 100  # as `datasets` writes images, so that a reader can fetch a few at a time


@dataclass(frozen=True)
class ParquetShards:
    suffix: ClassVar[str] = ".parquet"

    classes: Classes
    schema: pa.Schema
    own_columns: dict[str, str]  # the user's columns, each with its name in the copy
    has_several_sets: bool

    @classmethod
    def of(cls, survey: Survey, contents: Contents) -> Self:
        selection, classes = survey.selection, survey.classes
        types: dict[str, pa.DataType] = {"image": _IMAGE}
        features: dict[str, Any] = {"image": {"_type": "Image"}}
        if classes.names:
            types["label"], features["label"] = pa.int64(), {"names": list(classes.names), "_type": "ClassLabel"}
        if contents.masks:
            types["masks"], features["masks"] = pa.list_(_IMAGE), {"feature": {"_type": "Image"}, "_type": "Sequence"}
        types |= {"id": pa.string(), "set": pa.string()}
        own = {name: f"source_{name}" if name.lower() in types else name for name in selection.own_columns}
        types |= {new: selection.schema.field(name).type for name, new in own.items()}
        schema = pa.schema(types, {"huggingface": json.dumps({"info": {"features": features}})})
        return cls(classes, schema, own, len(selection.sets) > 1)

    def write(self, file: BinaryIO, samples: Sequence[Loaded]) -> None:
        small = [name for name in self.schema.names if name not in ("image", "masks")]
        options = {"use_dictionary": small, "write_statistics": small, "write_page_checksum": True}
        with pq.ParquetWriter(file, self.schema, **options) as writer:
            for start in range(0, len(samples), _GROUP_ROWS):
                rows = list(map(self._row, samples[start : start + _GROUP_ROWS]))
                writer.write_table(pa.Table.from_pylist(rows, self.schema))

    def finish(self, destination: Destination) -> None:
        """Write nothing more, since each shard names the classes."""

    def _row(self, loaded: Loaded) -> dict[str, Any]:
        sample, image, masks = loaded
        return {
            "image": _image(image, sample.name),
            "label": self.classes.number_of(sample.set, sample.label),
            "masks": [_image(data, mask.id) for data, mask in zip(masks, sample.masks, strict=True)],
            "id": f"{sample.set}/{sample.item.id}" if self.has_several_sets else sample.item.id,
            "set": sample.set,
        } | {new: sample.columns[name] for name, new in self.own_columns.items()}


def _image(data: bytes, name: str) -> dict[str, Any]:
    return {"bytes": data, "path": posixpath.basename(name)}
