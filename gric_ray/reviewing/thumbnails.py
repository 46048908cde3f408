"""Serves the page's pictures. Only an image that is in the result can be asked for."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from gric_ray.data.sources.base import Item
from gric_ray.reporting.pictures import paths_of, pictures_of
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import ID
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import ResultQueries, Row
from gric_ray.reviewing.search import SimilaritySearch

TRUSTED_PART = "trusted"  # the images that the detector was fitted on, which may be in another folder
_REMEMBERED = 20_000

_Key = tuple[str, str, str]  # part, set, id


class Thumbnails:
    """Finds and shrinks images. Those of one page are located together, when the first of them is asked for."""

    def __init__(self, folder: ResultFolder, queries: ResultQueries, search: SimilaritySearch) -> None:
        self._results, self._queries, self._search = folder.results, queries, search
        self._lock, self._decoding = threading.Lock(), threading.Semaphore(2)
        self._known: OrderedDict[_Key, tuple[dict[str, str | None], dict[str, Item] | None]] = OrderedDict()

    def expect(self, part: str, rows: Iterable[Row]) -> None:
        """Remember a page of rows whose pictures the browser is about to ask for."""
        pages: dict[str, dict[str, str | None]] = {}
        with self._lock:
            for row in rows:
                (page := pages.setdefault(row["set"], {}))[row["id"]] = row["path"]
                self._known.setdefault((part, row["set"], row["id"]), (page, None))
                self._known.move_to_end((part, row["set"], row["id"]))
            while len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)

    def expect_trusted(self, ids: list[str]) -> list[Row]:
        """Do the same for trusted images, and return their rows."""
        paths = paths_of(self._search.trusted[1], ids)
        self.expect(TRUSTED_PART, rows := [{"set": ID, "id": id_, "path": paths[id_]} for id_ in ids])
        return rows

    def has_served(self, part: str, name: str, id_: str) -> bool:
        """Whether a recent page had this image, which proves that it exists without a query."""
        return (part, name, id_) in self._known

    def picture(self, part: str, name: str, id_: str, side: int) -> bytes | None:
        """Return a JPEG of one image, or None if there is no picture of it."""
        if (part, name, id_) not in self._known and name in self._results.get(part, {}):
            self.expect(part, self._queries.among(Filter(part, name), [(name, id_)]))
        with self._lock:
            if (part, name, id_) not in self._known:
                return None
            images = (self._search.trusted[1] if part == TRUSTED_PART else self._results[part][name]).images
            page, items = self._known[part, name, id_]
            if items is None:
                items = images.locate(page)
                self._known |= {(part, name, one): (page, items) for one in page}
        with self._decoding:
            return dict(pictures_of(images, {id_: items.get(id_)}, side)).get(id_)
