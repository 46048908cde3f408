"""Makes small audits to export, and reads exports as their users do."""

import io
import os
import types
from dataclasses import dataclass, fields, replace
from unittest import mock

import pyarrow as pa
from PIL import Image

import gric_ray
from gric_ray.results.export.selection import Selection
from tests.support import data, folders


def photo(seed, kind="PNG"):
    return data.encoded(data.scene(seed, size=(96, 72)), kind)


def mask(seed):
    return data.encoded(Image.new("L", (96, 72), seed))


def audited(root, settings, sets, decide=lambda id_: "keep", **changes):
    """Audit some sets. `decide` maps an id to keep, remove or a new label, which overrules the findings."""
    result = gric_ray.audit(sets, out=root / "out", settings=replace(settings, **changes))
    rows = []
    for name in result.run["audits"]:
        for id_ in folders.kept(result.folder, name) | folders.ids(gric_ray.export(result.folder, sets=[name])):
            said = decide(id_) or "keep"
            choice = (said, "") if said in ("keep", "remove") else ("relabel", said)
            rows.append({"set": name, "id": id_, "decision": choice[0], "label": choice[1]})
    table = folders.write_csv(root / "decisions.csv", rows)

    def copy(format, to=None, **options):
        to = to or root / f"as-{format}"
        gric_ray.export(result.folder, copy_to=to, format=format, **{"decisions": table} | options)
        return to

    def split(*names):
        selection = Selection.of(result.folder, names, True, None, None, None, table)
        values = {field.name: getattr(selection, field.name) for field in fields(selection)}
        return _ByLastDigit(**values | {"schema": selection.schema.append(pa.field("split", pa.string()))})

    return types.SimpleNamespace(result=result, copy=copy, split=split)


@dataclass(frozen=True)
class _ByLastDigit(Selection):
    """Puts the images whose names end in 0 into val, and the others into train."""

    def _as_exported(self, result, table, said):
        splits = ["val" if id_.rpartition(".")[0].endswith("0") else "train" for id_ in table["id"].to_pylist()]
        return super()._as_exported(result, table.append_column("split", pa.array(splits, pa.string())), said)


def load_dataset(builder, folder, **options):
    """Read a folder with Hugging Face's `datasets`, offline."""
    with mock.patch.dict(os.environ, HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0"):
        import datasets  # it reads the variables once, here

    assert datasets.config.HF_HUB_OFFLINE
    return datasets.load_dataset(builder, data_dir=str(folder), cache_dir=f"{folder}-cache", **options)


def pixels(image):
    """Return what identifies a picture, given as a Pillow image or as a file's bytes."""
    return (Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).convert("RGB").tobytes()


def labels_by_pixels(dataset, column="image"):
    names = getattr(dataset.features["label"], "names", None)
    return {pixels(row[column]): names[row["label"]] if names else row["label"] for row in dataset}
