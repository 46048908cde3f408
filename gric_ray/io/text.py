"""Reads text lists and CSV tables as people save them: any common separator, a title on top, blank rows, any case."""

import codecs
import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import charset_normalizer

from gric_ray.errors import InputError
from gric_ray.io import files

_HEADER_SEARCH_LINES = 20
_BLOCK_BYTES = 1 << 20
# Matches a block up to a character boundary in both UTF-8 and UTF-16. A cut character would rule its encoding out.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:..)*[\0-\x7f]{2}")
_CODE_FENCE = re.compile(r"```\w*\s*")  # around a table pasted from Markdown


@dataclass(frozen=True)
class Text:
    """The lines of a text file. Each iteration streams the file again, so it may be of any size."""

    url: str
    size: int
    encoding: str

    @classmethod
    def at(cls, url: str) -> Self:
        """Open a text file, detecting whether it is UTF-8, UTF-16 or Windows-1252.

        charset_normalizer cannot stream, so it is given only the first block that is not plain ASCII. A UTF-8 byte
        order mark bypasses it, because it takes our own exports for another encoding if a file name in them is not
        valid UTF-8.
        """
        try:
            size = os.path.getsize(url) if files.is_local(url) else files.request(url, lambda fs, path: fs.size(path))
            with files.open_file(url, size, read_ahead=_BLOCK_BYTES) as file:
                blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
                sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        except OSError as error:
            raise InputError(f"cannot read {url}: {error.strerror or 'no such file'}") from error
        if sample.startswith(codecs.BOM_UTF8):  # as in our exports, whose file names may be invalid UTF-8
            return cls(url, size, "utf_8_sig")
        if len(sample) == _BLOCK_BYTES and (whole := _WHOLE_CHARACTERS.match(sample)):
            sample = whole[0]
        matches = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
        # Its ranking suits prose: it puts Windows-1252 above UTF-8 for a list of Chinese file names.
        best = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
        if best is None or "\0" in str(best):
            raise InputError(f"{url} is not a text file; save it as CSV in UTF-8")
        return cls(url, size, best.encoding)

    def __iter__(self) -> Iterator[str]:
        errors = "surrogateescape" if self.encoding == "utf_8_sig" else "strict"
        with io.TextIOWrapper(
            files.open_file(self.url, self.size, read_ahead=_BLOCK_BYTES), self.encoding, errors
        ) as stream:
            try:
                for line in stream:
                    line = line.removeprefix("\ufeff")
                    yield "\n" if line.startswith("```") and _CODE_FENCE.fullmatch(line) else line
            except UnicodeError as error:
                raise InputError(f"{self.url} mixes text encodings; save it as CSV in UTF-8") from error


class Header(NamedTuple):
    """The header of a table. `positions` says where the columns that were asked for are among its `cells`."""

    line: str
    separator: str
    cells: list[str]
    positions: dict[str, int]


def lines(text: Text) -> Iterator[str]:
    """Yield the entries of a list with one per line, without the quotes and empty cells that a spreadsheet adds."""
    entries = (line.strip().strip(",;\t").strip() for line in text)
    unquoted = (e[1:-1].replace('""', '"').strip() if e[:1] == e[-1:] == '"' else e for e in entries)
    return (entry for entry in unquoted if entry and not entry.startswith(("# ", "sep=")))


def table(
    text: Text, columns: Mapping[str, Sequence[str]], required: str, rest: str | None = None
) -> Iterator[dict[str, str]] | None:
    """Parse the rows under the first header that has the `required` column. Returns None if no header has it.

    `columns` maps each key of the output rows to the headings that stand for it, in order of preference. If `rest` is
    given, each row also has all its cells except the required one under that key, as JSON.
    """
    if (header := find_header(text, columns, required)) is None:
        return None
    positions = header.positions
    others = {name.strip(): at for at, name in enumerate(header.cells) if name and at != positions[required]}
    return (
        {key: cells[at] for key, at in positions.items()}
        | ({rest: json.dumps({name: cells[at] for name, at in others.items()})} if rest else {})
        for cells in rows_under(text, header)
    )


def find_header(text: Text, columns: Mapping[str, Sequence[str]], required: str) -> Header | None:
    """Find the header that `table` reads."""
    for line in itertools.islice((line for line in text if line.strip(",;\t \n")), _HEADER_SEARCH_LINES):
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            headings = [heading(cell) for cell in cells]
            known = {key: [name for name in names if name in headings] for key, names in columns.items()}
            if known[required]:
                if repeated := [names[0] for names in known.values() if names and headings.count(names[0]) > 1]:
                    raise InputError(f"{text.url} has two columns called {repeated[0]}")
                positions = {key: headings.index(names[0]) for key, names in known.items() if names}
                return Header(line, separator, cells, positions)
    return None


def heading(cell: str) -> str:
    """Normalise a column heading to lower-case letters and digits, so that "File Path" matches "filepath"."""
    return "".join(filter(str.isalnum, cell.lower()))


def rows_under(text: Text, found: Header) -> Iterator[list[str]]:
    """Yield the stripped cells of each row below the header, skipping blank rows and repeats of the header."""
    stream, (header_line, separator, header, _) = iter(text), found
    skipped = next(number for number, line in enumerate(stream, 1) if line == header_line)
    # Strict parsing catches a quote left open, but also refuses spaces after a closing quote, so those are removed.
    tidy = (re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line) for line in stream)
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than headings; quote text that holds {separator!r}")
            if cells != header and any(cell.strip() for cell in cells):
                yield [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
    except csv.Error as error:
        raise InputError(f"{text.url}, line {skipped + reader.line_num}: {error}") from error
