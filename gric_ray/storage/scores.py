"""A set's files of scores."""

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.embeddings.columns import FORMAT, FORMAT_KEY
from gric_ray.files import tables


def write_scores(url: str, table: pa.Table) -> None:
    tables.write_table(url, table.replace_schema_metadata({FORMAT_KEY: str(FORMAT)}))


def flag_again(rate: float, url: str) -> int:
    """Derives `is_ood` from the stored p-values, and returns how many are flagged."""
    table = tables.read_table(url)
    flags = pc.less_equal(table["p_value"], rate)
    if not flags.equals(table["is_ood"]):
        write_scores(url, table.set_column(table.schema.get_field_index("is_ood"), "is_ood", flags))
    return int(pc.sum(flags, min_count=0).as_py())
