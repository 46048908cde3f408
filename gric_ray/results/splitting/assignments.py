"""The splits that images were given earlier, which a result folder keeps for each recipe.

Files are only ever added. Each has the images that one command assigned or moved, and an image's latest row stands.
"""

from collections.abc import Iterator

import pyarrow as pa

from gric_ray.data.rows import BATCH_ROWS
from gric_ray.errors import InputError
from gric_ray.io import tables

# `digest` is a hash of the image's bytes, by which a renamed file is known again. `round` counts the commands.
ASSIGNMENTS = pa.schema(
    dict.fromkeys(["source_key", "date", "id"], pa.string())
    | {"digest": pa.uint64(), "split": pa.string(), "round": pa.int32()}
)


def read_assignments(folder: str) -> Iterator[pa.Table]:
    """Yield the stored rows. A damaged file is an error, since going on could move images from train to test."""
    for url, size in tables.parts(folder).items():
        try:
            with tables.open_parquet(url, size) as file:
                for group in range(file.num_row_groups):
                    for batch in tables.read_batches(file, group, ASSIGNMENTS.names, 8 * BATCH_ROWS):
                        yield pa.table(batch).select(ASSIGNMENTS.names).cast(ASSIGNMENTS)
        except (*tables.DAMAGE_ERRORS, KeyError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"{url} is damaged; restore it, or move it away to assign its images anew") from error
