"""A set's files of scores."""

import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.data.embeddings.columns import FORMAT, FORMAT_KEY
from gric_ray.data.rows import Array
from gric_ray.detection.fitting.calibration import p_values
from gric_ray.detection.verdicts.false_discovery import PValueCounts, Rule
from gric_ray.io import tables
from gric_ray.results.folder import Output

GROUP = "stray_group"


def scores_url(output: Output, name: str, partition: int) -> str:
    return tables.part_url(output.folder("scores", name), [partition])


def write_scores(url: str, table: pa.Table) -> None:
    tables.write_table(url, table.replace_schema_metadata({FORMAT_KEY: str(FORMAT)}))


def tally_scores(verdict: str, calibration: Array, url: str) -> tuple[PValueCounts, PValueCounts]:
    """Of the stored p-values, and of those that the images have each on their own, which --adapt leaves as they are."""
    p, raw = (column.to_numpy() for column in tables.read_table(url, ["p_value", f"score_{verdict}"]).columns)
    return PValueCounts.of(p), PValueCounts.of(p_values(raw, calibration))


def flag_again(rule: Rule, tally: PValueCounts | None, url: str) -> int:
    """Derives `is_ood` from the stored p-values, and with a `tally` also `q_value`. Returns how many are flagged."""
    table = tables.read_table(url)
    if tally:
        derived = rule.applied(table, tally)
    else:
        flags = pc.less_equal(table["p_value"], rule.false_alarm_rate)
        derived = table.set_column(table.schema.get_field_index("is_ood"), "is_ood", flags)
    if not derived.equals(table):
        write_scores(url, derived)
    return int(pc.sum(derived["is_ood"], min_count=0).as_py())
