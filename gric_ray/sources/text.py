"""Lists and tables as people save them: any common separator, a title on top, blank rows, any letter case."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

import charset_normalizer

from gric_ray.errors import InputError
from gric_ray.storage import files

_HEADER_WITHIN = 20


def read_text(url: str) -> str:
    try:
        data = files.read(url)
    except OSError as error:
        raise InputError(f"cannot read {url}: {error.strerror or 'no such file'}") from error
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None or "\0" in str(text):
        raise InputError(f"{url} is not a text file; save it as CSV in UTF-8")
    return re.sub(r"(?m)^```\w*\s*$", "", str(text).removeprefix("\ufeff"))  # the fence of a pasted table


def lines(text: str) -> list[str]:
    """The entries of a one-a-line list, without the quotes and empty cells that a spreadsheet adds."""
    entries = (line.strip().strip(",;\t").strip() for line in io.StringIO(text, newline=None))
    unquoted = (e[1:-1].replace('""', '"').strip() if e[:1] == e[-1:] == '"' else e for e in entries)
    return [entry for entry in unquoted if entry and not entry.startswith(("# ", "sep="))]


def table(url: str, text: str, columns: Mapping[str, Sequence[str]], required: str) -> list[dict[str, str]] | None:
    """The rows under the first header with the `required` column, or None if there is no such header.

    `columns` maps each key of the rows to the headings that mean it, in order of preference.
    """
    top = [line for line in io.StringIO(text, newline=None).readlines(1 << 16) if line.strip(",;\t \n")]
    for line in top[:_HEADER_WITHIN]:
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            headings = [_heading(cell) for cell in header]
            known = {key: [name for name in names if name in headings] for key, names in columns.items()}
            if known[required]:
                if twice := [names[0] for names in known.values() if names and headings.count(names[0]) > 1]:
                    raise InputError(f"{url} has two columns called {twice[0]}")
                positions = {key: headings.index(names[0]) for key, names in known.items() if names}
                return _rows(url, text, line, separator, header, positions)
    return None


def _heading(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))


def _rows(
    url: str, text: str, header_line: str, separator: str, header: list[str], positions: dict[str, int]
) -> list[dict[str, str]]:
    stream = io.StringIO(text, newline=None)
    skipped = next(number for number, line in enumerate(stream, 1) if line == header_line)
    # Without the spaces after a closing quote, which strict parsing refuses along with a quote left open.
    tidy = (re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line) for line in stream)
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than headings; quote text that holds {separator!r}")
            if cells != header and any(cell.strip() for cell in cells):
                rows.append({key: cells[at].strip() if at < len(cells) else "" for key, at in positions.items()})
    except csv.Error as error:
        raise InputError(f"{url}, line {skipped + reader.line_num}: {error}") from error
    return rows
