"""Encodes again the images whose patch features are gone, as when a user has deleted patches/ to save space."""

import itertools
from collections.abc import Iterable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.embeddings.columns import FINGERPRINT
from gric_ray.data.embeddings.patches import PATCHES_COLUMN, pointers_into, write_patches
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.data.sources.walk import stat_file
from gric_ray.engine.cluster.tasks import map_on_workers
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.stages.boxes.pieces import PATCH_FILE_SIZE, Piece
from gric_ray.errors import GricRayError
from gric_ray.io import tables
from gric_ray.models.box_runtime import BoxRuntime
from gric_ray.models.encoder import Encoder


def restore_patches(pieces: Iterable[Piece], encoding: EncodingConfig) -> None:
    """Give every image of these pieces a file of patch features, on CPUs. A later job finds those files again."""
    list(map_on_workers(partial(_restore, Encoder(spec=encoding.spec), encoding.decoder), pieces))


def _restore(encoder: Encoder, decoder: Decoder, piece: Piece) -> None:
    rows = piece.read()
    is_lost = pc.is_null(rows[PATCH_FILE_SIZE])
    lost = rows.filter(is_lost)
    key = [encoder.spec.identity, *lost[FINGERPRINT].to_pylist()]
    url = tables.part_url(piece.layout.patches, key)
    if stat_file(url, "").problem:
        runtime, items, packed = BoxRuntime(encoder), to_items(lost), []
        for item, data in zip(items, LooseFiles().read(items), strict=True):
            if not isinstance(data, bytes):
                raise GricRayError(f"{item.id} must be encoded again, and cannot be read: {data}")
            packed.append(runtime.split(runtime([decoder.on_cpu(data)])[0])[1])
        write_patches(piece.layout.patches, key, pa.array(packed, pa.large_binary()))
    sizes = itertools.repeat(stat_file(url, "").size, len(lost))
    for name, values in {PATCHES_COLUMN: pointers_into(url, len(lost)), PATCH_FILE_SIZE: list(sizes)}.items():
        column = pc.replace_with_mask(rows[name].combine_chunks(), is_lost.combine_chunks(), pa.array(values))
        rows = rows.set_column(rows.column_names.index(name), name, column)
    tables.write_table(piece.url(), rows)
