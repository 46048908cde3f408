"""Pictures for the page. Only an image that a query of the result has returned can be asked for."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from gric_ray.data.sources.base import Item
from gric_ray.errors import BadImageError
from gric_ray.reporting.pictures import paths_of, thumbnail
from gric_ray.results.decisions import DECISIONS
from gric_ray.results.folder import ID, SCORES, Output
from gric_ray.results.images import Images
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import ResultQueries, Row
from gric_ray.reviewing.search import SimilaritySearch

TRUSTED_PART = "trusted"  # the images that the detector was fitted on, which may be in another folder
_REMEMBERED = 20_000

_Key = tuple[str, str, str]  # part, set, id


class Thumbnails:
    """The rows of a page are looked up together, when the first of their pictures is asked for."""

    def __init__(self, output: Output, queries: ResultQueries, search: SimilaritySearch) -> None:
        self._output, self._queries, self._search = output, queries, search
        self._lock, self._decoding = threading.Lock(), threading.Semaphore(2)
        self._known: OrderedDict[_Key, tuple[dict[str, str | None], dict[str, Item] | None]] = OrderedDict()
        self._images: dict[tuple[str, str], Images] = {}

    def expect(self, part: str, rows: Iterable[Row]) -> None:
        pages: dict[str, dict[str, str | None]] = {}
        with self._lock:
            for row in rows:
                (page := pages.setdefault(row["set"], {}))[row["id"]] = row["path"]
                self._known.setdefault((part, row["set"], row["id"]), (page, None))
                self._known.move_to_end((part, row["set"], row["id"]))
            while len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)

    def expect_trusted(self, ids: list[str]) -> list[Row]:
        output, record = self._search.trusted
        paths = paths_of(output.folder(SCORES, ID), record, ids)
        self.expect(TRUSTED_PART, rows := [{"set": ID, "id": id_, "path": paths[id_]} for id_ in ids])
        return rows

    def picture(self, part: str, name: str, id_: str, side: int) -> bytes | None:
        if (part, name, id_) not in self._known and name in self._queries.parts.get(part, {}):
            self.expect(part, self._queries.among(Filter(part, name), DECISIONS.empty_table(), [(name, id_)]))
        with self._lock:
            if (part, name, id_) not in self._known:
                return None
            images, (page, items) = self._images_of(part, name), self._known[part, name, id_]
            if items is None:
                items = images.locate(page)
                self._known |= {(part, name, one): (page, items) for one in page}
        if id_ not in items:
            return None
        with self._decoding:
            try:
                ((_, data),) = images.read([items[id_]])
                return thumbnail(data, side, images.levels) if isinstance(data, bytes) else None
            except BadImageError:
                return None

    def _images_of(self, part: str, name: str) -> Images:
        if (part, name) not in self._images:
            own = part != TRUSTED_PART
            output, record = (self._output, self._queries.parts[part][name]) if own else self._search.trusted
            self._images[part, name] = Images.of(output, name, record)
        return self._images[part, name]
