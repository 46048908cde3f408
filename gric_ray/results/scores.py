"""Writes a set's files of scores, and derives their flags from the stored p-values."""

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FORMAT, FORMAT_KEY
from gric_ray.data.rows import Array
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule
from gric_ray.io import tables

GROUP = "stray_group"


def write_scores(url: str, table: pa.Table) -> None:
    tables.write_table(url, table.replace_schema_metadata({FORMAT_KEY: str(FORMAT)}))


def count_p_values(method: str, calibration: Array, url: str) -> tuple[PValueCounts, PValueCounts]:
    """Count one file's stored p-values, and those that its images would have without --adapt."""
    p, raw = (column.to_numpy() for column in tables.read_table(url, ["p_value", f"score_{method}"]).columns)
    return PValueCounts.of(p), PValueCounts.of(p_values(raw, calibration))


def derive_flags(rule: Rule, counts: PValueCounts | None, url: str) -> int:
    """Set `is_ood` in one file, and with the whole set's `counts` also `q_value`. Returns how many are flagged."""
    table = tables.read_table(url)
    if counts:
        derived = rule.applied(table, counts)
    else:
        flags = pc.less_equal(table["p_value"], rule.false_alarm_rate)
        derived = table.set_column(table.schema.get_field_index("is_ood"), "is_ood", flags)
    if not derived.equals(table):
        write_scores(url, derived)
    return int(pc.sum(derived["is_ood"], min_count=0).as_py())
